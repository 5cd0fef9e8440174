"""The task's text (the language instruction), as token ids at the start of the prompt."""

import difflib
from collections.abc import Iterable, Set
from dataclasses import dataclass, replace

from tokenloom.core.errors import InputError
from tokenloom.sources.robot.episodes import Episode
from tokenloom.text.fit import fit_bpe
from tokenloom.text.tokenizer import JsonTokenizer

_LISTED = 5


@dataclass(frozen=True)
class TaskVocabulary:
    """The tasks that a policy has been trained on, and how it is told which one to do."""

    tokenizer: JsonTokenizer | None
    """None if all episodes have the same task, whose text then tells the policy nothing."""
    texts: tuple[str, ...] | None
    """None for a policy that was stored without them."""
    untold: str | None = None
    """The task that was last learned without its text, before or by fine-tuning. Its prompt stays empty."""

    @classmethod
    def fit(cls, tasks: Set[str]) -> "TaskVocabulary":
        # Each text is given twice, so that even a word that occurs once can become a token.
        return cls(fit_bpe(2 * sorted(tasks), 1024) if len(tasks) > 1 else None, tuple(sorted(tasks)))

    def widened(self, tasks: Set[str]) -> "TaskVocabulary":
        """The vocabulary after fine-tuning on `tasks`. A tokenizer is kept, since it can spell any text in bytes."""
        if set(self.texts or ()) == tasks:
            return self
        if self.tokenizer:
            return replace(self, texts=self.texts and tuple(sorted({*self.texts, *tasks})))
        texts = tuple(sorted({*(self.texts or ()), *tasks}))
        if len(tasks) == 1:
            return TaskVocabulary(None, texts, min(tasks))
        return TaskVocabulary(self.fit(tasks).tokenizer, texts, self.untold or (self.texts[0] if self.texts else None))

    @property
    def size(self) -> int:
        return self.tokenizer.vocab_size if self.tokenizer else 0

    def ids(self, task: str | None, first_id: int) -> list[int]:
        """The ids of the task's text, in a model whose id `first_id` is the tokenizer's id 0."""
        if self.tokenizer and task is None:
            known = f" Its tasks are {self.listed()}." if self.texts else ""
            raise InputError(
                'This policy has learned several tasks. Name one: reset(task="..."), or --task, '
                f"which is --rollout.task in training.{known}"
            )
        if not self.tokenizer or not task or task == self.untold:
            return []
        return [first_id + token for token in self.tokenizer.encode(task)]

    def listed(self) -> str:
        """The first few texts, for a message."""
        texts = self.texts or ()
        more = f" and {len(texts) - _LISTED:,} more" if len(texts) > _LISTED else ""
        return ", ".join(f"{text!r:.200}" for text in texts[:_LISTED]) + more

    def describe_unseen(self, task: str) -> str:
        """The text of a task that was not trained on, with the known one that was most likely meant.

        It is compared with every known text, which is too slow for a control loop.
        """
        nearest = difflib.get_close_matches(task[:200], self.texts or (), n=1, cutoff=0)
        return f"{task!r:.200}" + (f" (the nearest that it knows is {nearest[0]!r:.200})" if nearest else "")

    def is_unseen(self, task: str) -> bool:
        if self.texts is not None:
            return task not in self.texts and bool(task or self.tokenizer)
        # Without the texts, a word that was never seen shows as one that is not a single token.
        if not self.tokenizer or self.tokenizer.vocab_size >= 1024:
            return False
        return len(self.tokenizer.encode(task)) > len(self.tokenizer.backend.pre_tokenizer.pre_tokenize_str(task))


def tasks_of(episodes: Iterable[Episode]) -> list[str]:
    """The texts of all frames' tasks, each once, in the order in which they first occur."""
    return list(dict.fromkeys(task for episode in episodes for task in episode.frame_tasks or [episode.task]))
