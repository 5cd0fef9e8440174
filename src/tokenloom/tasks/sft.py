"""Supervised fine-tuning (SFT) on chats and instructions. The loss mask covers the assistant's turns alone."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from tokenloom.checkpoint.locate import Origin
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.data.chat.dataset import ChatDataset, preview_sequences
from tokenloom.data.chat.writer import ChatWriter
from tokenloom.data.config import SourceConfig
from tokenloom.data.examples import Datasets, as_example
from tokenloom.data.preview import Preview
from tokenloom.data.store import Split
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.chats import chat_kind
from tokenloom.sources.text.files import find_files, without_descriptions
from tokenloom.tasks.base import Defaults, Evaluation, ExampleLengths, perplexity
from tokenloom.tasks.language_model import LanguageModelTask
from tokenloom.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from tokenloom.inference.load import Artifact
    from tokenloom.inference.text.generator import TextGenerator

log = logging.getLogger(__name__)

_MAX_DEFAULT_CONTEXT = 2048
_TEXT_PROMPT_TOKENS = 8  # A sample of plain text among the chats goes on from this many tokens.


class SFT(LanguageModelTask):
    kind: ClassVar[str] = "chat"
    records: ClassVar[str] = "conversations"
    packing = "documents"
    renders_template = True
    defaults = Defaults(fine_tuning_epochs=2)

    @classmethod
    def recognizes(cls, config: TrainConfig) -> bool:
        """The first source that holds more than plain text decides between chats and preference pairs."""
        return next(filter(None, map(_kind_of, config.data.sources)), None) == cls.kind

    def inherit(self, origin: Origin | None, continues: bool) -> Self:
        require(
            continues or self.config.data.packing != "windows",  # Older runs stored it, and never packed chats.
            "Chats are not packed into windows, which would let one attend to another. They are bucketed by length, "
            "so there is little padding to save. Leave data.packing out, or set it to documents.",
        )
        return super().inherit(origin, continues)

    def store_writer(self, origin: Origin | None) -> ChatWriter:
        return ChatWriter(self.kind, self.config.data, self.tokenizer or self.config.tokenizer)

    def example_lengths(self) -> ExampleLengths:
        model = self.config.model
        datasets = self.datasets(model.context or min(model.max_context or _MAX_DEFAULT_CONTEXT, _MAX_DEFAULT_CONTEXT))
        return ExampleLengths.of(datasets.train.lengths, datasets.validation.lengths)

    def datasets(self, context_length: int) -> Datasets[ChatDataset]:
        train = ChatDataset(self.store, "train", context_length)
        require(
            len(train),
            f"No conversation has an assistant's turn to score within {context_length:,} tokens (model.context).",
        )
        return Datasets(train, ChatDataset(self.store, "validation", context_length))

    def preview(self, split: Split) -> Preview:
        return preview_sequences(self.store, split, self.config.model.context)

    def describe(self, datasets: Datasets[ChatDataset]) -> Iterator[str]:
        train, held = datasets.train, datasets.validation
        yield f"Data:    {len(train):,} {self.records}, {len(held):,} held out; only the assistant's turns are scored"
        if cut := train.truncated + held.truncated:
            log.warning(f"{cut:,} {self.records} are too long, and are cut to model.context, {train.context:,} tokens.")
        if dropped := train.dropped + held.dropped:
            log.warning(f"{dropped:,} {self.records} have nothing to score within model.context, and are left out.")
        self.store.log_notes(self.config.data.source_names)

    def generate_samples(self, generator: TextGenerator, datasets: Datasets) -> list[dict[str, str]]:
        """Answer the given prompts as a user's turns, or else held-out conversations up to their first answer."""
        config, samples = self.config.samples, []
        prompts = [generator.chat_prompt([{"role": "user", "content": text}]) for text in config.prompts]
        if not prompts:
            for example in self.draw_examples(datasets):
                length = int(np.argmax(np.asarray(example.scored))) or _TEXT_PROMPT_TOKENS
                prompts.append(np.asarray(example.ids)[:length].tolist())
        for ids in prompts:
            reply = generator.replies([ids], max_tokens=config.tokens, temperature=config.temperature, seed=0)
            samples.append({"prompt": generator.tokenizer.decode(ids), "text": generator.complete(reply)[0]})
        return samples

    def score(self, loaded: Artifact, tokenizer: Tokenizer, device: torch.device, split: Split) -> Evaluation:
        """Of a preference pair, the chosen side is scored."""
        from tokenloom.tasks.objectives import summed_loss

        chats = ChatDataset(self.store, split, loaded.settings.positions)
        examples = [as_example(chats[index]) for index in np.argsort(chats.lengths).tolist()]
        tokens = sum(int(np.sum(np.asarray(each.scored)[1:])) for each in examples)
        require(tokens, "No conversation has an assistant's turn to score within the model's context.")
        loss = summed_loss(loaded.model, examples, int(chats.lengths.max()), device) / tokens
        replies = (np.asarray(each.ids)[1:][np.asarray(each.scored)[1:]].tolist() for each in examples)
        texts = (tokenizer.decode([token for token in ids if token != tokenizer.eot_id]) for ids in replies)
        size = max(1, sum(len(text.encode()) for text in texts))
        return Evaluation(loss, perplexity(loss), loss / math.log(2) * tokens / size, tokens, 0)


def _kind_of(source: SourceConfig) -> str | None:
    """Whether a source holds chats or preference pairs, by the columns that are named or else by its first records."""
    if source.rejected_column:
        return "preference"
    if source.column:
        return None
    found = chat_kind(without_descriptions(find_files(source.path, Notes(), source.file_choice)), source.encoding)
    return "chat" if source.answer_column or (source.prompt_column and not found) else found
