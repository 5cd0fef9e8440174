"""Pretraining: next-token prediction on plain text."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np

from tokenloom.checkpoint.locate import Origin
from tokenloom.checkpoint.trainer_state import DataIdentity
from tokenloom.core.errors import require
from tokenloom.core.settings import fill
from tokenloom.data.examples import Datasets, Example, examples_fingerprint
from tokenloom.data.preview import Preview
from tokenloom.data.store import SPLITS, Split
from tokenloom.data.text.dataset import TextDataset, preview_documents
from tokenloom.data.text.writer import TextWriter
from tokenloom.tasks.base import Defaults, Evaluation, perplexity
from tokenloom.tasks.language_model import LanguageModelTask
from tokenloom.text.tokenizer import Tokenizer, encode_prompt, opening_ids, unknown_id

if TYPE_CHECKING:
    import torch

    from tokenloom.inference.load import Artifact
    from tokenloom.inference.text.generator import TextGenerator

log = logging.getLogger(__name__)

_PROMPT_TOKENS = 8


class Pretraining(LanguageModelTask):
    """The default task: it takes the data that no other task recognizes."""

    packing = "windows"
    defaults = Defaults(tunes=True, fuses=True)
    metric_formats = {**LanguageModelTask.metric_formats, "val_bits_per_byte": "{:.3f} bits per byte"}

    def inherit(self, origin: Origin | None, continues: bool) -> Self:
        """A new BPE splits text as Qwen does. Ollama splits so for every Qwen3 network, whatever its file says."""
        task, config = super().inherit(origin, continues), self.config
        fits_bpe = task.tokenizer is None and config.tokenizer.kind in (None, "bpe") and not self.overrides.datasets
        if not fits_bpe or config.train.recipe == "classic":
            return task
        return replace(task, config=replace(task.config, tokenizer=fill(config.tokenizer, split="qwen")))

    def store_writer(self, origin: Origin | None) -> TextWriter:
        named = any(each.prompt_column or each.answer_column for each in self.config.data.sources)
        require(not named, "Prompt and answer columns are for chats, and data.kind is text.")
        return TextWriter(self.config.data, self.tokenizer or self.config.tokenizer, self.overrides.documents)

    def datasets(self, context_length: int) -> Datasets:
        require(
            self.training_tokens > context_length,
            f"There is too little text: {self.training_tokens:,} training tokens, for a context of "
            f"{context_length:,}. Add text, or lower --model.context.",
        )
        return Datasets(*(TextDataset(self.store, split, context_length, self.config.data.packing) for split in SPLITS))

    def preview(self, split: Split) -> Preview:
        return preview_documents(self.store, split)

    def describe(self, datasets: Datasets) -> Iterator[str]:
        store = self.store
        tokenizer = self.config.tokenizer.path or self.config.tokenizer.kind or "your own"
        yield (
            f"Data:    {self.training_tokens:,} training tokens in {store.count('train', 'documents'):,} "
            f"document(s), {store.count('validation', 'tokens'):,} held out; "
            f"{tokenizer} tokenizer of {store.vocab_size:,} tokens"
        )
        if unknown := sum(store.count(split, "unknown") for split in SPLITS):
            log.warning(f"{unknown:,} characters are outside the tokenizer's vocabulary, and count as unknown.")
        store.log_notes(self.config.data.source_names or ["documents"])

    def derived_metrics(self, val_loss: float) -> dict[str, float]:
        return {"val_bits_per_byte": self._bits_per_byte(val_loss, "validation")}

    def generate_samples(self, generator: TextGenerator, datasets: Datasets) -> list[dict[str, str]]:
        config, tokenizer = self.config.samples, generator.tokenizer
        prompts = config.prompts or [_opening_text(example, tokenizer) for example in self.draw_examples(datasets)]
        ids = [encode_prompt(tokenizer, prompt) for prompt in prompts]
        texts = generator.complete(generator.generations(ids, config.tokens, config.temperature, seed=0))
        return [{"prompt": prompt, "text": text} for prompt, text in zip(prompts, texts, strict=True)]

    def score(self, loaded: Artifact, tokenizer: Tokenizer, device: torch.device, split: Split) -> Evaluation:
        from tokenloom.tasks.objectives import summed_loss

        context_length = loaded.settings.context
        tokens = self._scored_tokens(split)
        assert context_length
        examples = TextDataset(self.store, split, context_length, self.config.data.packing)
        loss = summed_loss(loaded.model, examples, context_length, device) / tokens
        unknown = self.store.count(split, "unknown")
        return Evaluation(loss, perplexity(loss), self._bits_per_byte(loss, split), tokens, unknown)

    def _bits_per_byte(self, loss: float, split: Split) -> float:
        """Unlike the loss of a token, the bits of a UTF-8 byte can be compared across tokenizers."""
        return loss / math.log(2) * self._scored_tokens(split) / self.store.count(split, "bytes")

    def _scored_tokens(self, split: Split) -> int:
        return self.store.count(split, "tokens") - self.store.count(split, "documents") * len(self.store.opening)


class OwnExamples(Pretraining):
    """Next-token prediction on the data sets that the user passed to `train`. There is no token store."""

    defaults = Defaults(fuses=True)  # The examples need not be text.

    def write_store(self, origin: Origin | None, accept: object = None) -> None:
        pass

    def with_store_choices(self) -> Self:
        return self

    @property
    def vocab_size(self) -> int | None:
        return self.tokenizer.vocab_size if self.tokenizer else None

    @property
    def training_tokens(self) -> int:
        return 0

    def data_identity(self) -> DataIdentity:
        examples = self.datasets().train
        return DataIdentity(examples_fingerprint(examples), f"{len(examples):,} examples")

    def datasets(self, context_length: int = 0) -> Datasets:
        assert self.overrides.datasets
        return self.overrides.datasets

    def describe(self, datasets: Datasets) -> Iterator[str]:
        yield f"Data:    {len(datasets.train):,} examples, {len(datasets.validation):,} held out"

    def derived_metrics(self, val_loss: float) -> dict[str, float]:
        return {}


def _opening_text(example: Example, tokenizer: Tokenizer) -> str:
    """The first few tokens of an example, or of a document if one begins in it."""
    ids = np.asarray(example.ids).tolist()
    if tokenizer.eot_id in ids[:-1]:
        ids = ids[ids.index(tokenizer.eot_id) + 1 :]
    unspelled = (tokenizer.eot_id, unknown_id(tokenizer), *opening_ids(tokenizer))
    text = [token for token in ids[:_PROMPT_TOKENS] if token not in unspelled]
    return tokenizer.decode(text).strip("\N{REPLACEMENT CHARACTER}")
