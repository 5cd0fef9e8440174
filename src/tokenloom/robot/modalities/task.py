"""The task's text (the language instruction), as token ids at the start of the prompt."""

from collections.abc import Set

from tokenloom.core.errors import InputError
from tokenloom.text.fit import fit_bpe
from tokenloom.text.tokenizer import JsonTokenizer


def fit_task_tokenizer(tasks: Set[str]) -> JsonTokenizer | None:
    """A small BPE tokenizer, or None if all episodes have the same task, whose text then tells the policy nothing."""
    # Each text is given twice, so that even a word that occurs once can become a token.
    return fit_bpe(2 * sorted(tasks), 1024) if len(tasks) > 1 else None


def task_ids(tokenizer: JsonTokenizer | None, task: str | None, first_id: int) -> list[int]:
    """The ids of the task's text, in a model whose id `first_id` is the tokenizer's id 0."""
    if tokenizer and task is None:
        raise InputError('This policy has learned several tasks. Name one: reset(task="..."), or --task.')
    return [first_id + token for token in tokenizer.encode(task)] if tokenizer and task else []
