"""What pretraining, SFT and DPO share: a text tokenizer, and a model that loads as a `TextModel`."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tokenloom.checkpoint.locate import Located, Origin
from tokenloom.core.errors import InputError, require
from tokenloom.core.seeds import derive_seed
from tokenloom.data.examples import Datasets, Example, as_example
from tokenloom.data.store import Split
from tokenloom.tasks.base import Evaluation, Replica, Task
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.files import open_tokenizer, read_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer, check_eot

if TYPE_CHECKING:
    import torch

    from tokenloom.inference.load import Artifact
    from tokenloom.inference.text.generator import TextGenerator
    from tokenloom.inference.text.model import TextModel


class LanguageModelTask(Task):
    def inherit(self, origin: Origin | None) -> Self:
        """Weights keep the tokenizer that they were trained with. With no tokenizer at all, one will be fitted."""
        settings, tokenizer = self.config.tokenizer, self.overrides.tokenizer
        stored = origin.tokenizer() if origin else None
        if tokenizer is not None:
            check_eot(tokenizer)
        elif settings.path and (stored is None or Path(settings.path).expanduser().exists()):
            tokenizer = open_tokenizer(settings.path, settings.eot_token)
        if origin and stored:
            differs = isinstance(tokenizer, JsonTokenizer) and tokenizer.fingerprint != stored.fingerprint
            require(
                settings.kind in (None, stored.kind) and not differs,
                f"The tokenizer differs from the {stored.kind} tokenizer in {origin.path}, so its ids would mean "
                "other text to those weights. Use that one, or start afresh in a new --out.",
            )
        return replace(self, tokenizer=tokenizer or stored)

    def with_store_choices(self) -> Self:
        config, record = super().with_store_choices().config, self.store.tokenizer
        if record and not config.tokenizer.path:
            config = replace(config, tokenizer=TokenizerConfig(record.kind, config.tokenizer.vocab_size))
        return replace(self, config=config, tokenizer=self.tokenizer or read_tokenizer(self.folder, record))

    def validation_extras(self, replica: Replica, datasets: Datasets) -> dict[str, Any]:
        """Generate from the same prompts with the same seed each time, so that only the model differs."""
        from tokenloom.inference.text.generator import TextGenerator
        from tokenloom.models.network import evaluating

        if replica.collectives.rank or self.tokenizer is None or not self.config.samples.tokens:
            return {}
        generator = TextGenerator(replica.model, self.tokenizer, replica.resolved.batching.context, fast=False)
        try:
            with evaluating(replica.model):
                samples = self.generate_samples(generator, datasets)
        except InputError:  # The logits of a run that has diverged cannot be sampled.
            return {}
        return {"samples": samples} if samples else {}

    @abstractmethod
    def generate_samples(self, generator: TextGenerator, datasets: Datasets) -> list[dict[str, str]]:
        """Each sample is a "prompt" and its "text"."""

    def draw_examples(self, datasets: Datasets) -> list[Example]:
        """The examples that the samples take their prompts from. They are held-out ones, if there are any."""
        examples = datasets.validation if len(datasets.validation) else datasets.train
        places = (derive_seed("prompt", number) % len(examples) for number in range(self.config.samples.count))
        return [as_example(examples[place]) for place in places]

    @classmethod
    def load(cls, found: Located, device: torch.device, int8: bool = False, **options: Any) -> TextModel:
        from tokenloom.inference.load import load_network
        from tokenloom.inference.text.model import TextModel
        from tokenloom.models.int8 import quantize_int8

        loaded = load_network(found, device, **options)
        if loaded.tokenizer is None:
            raise InputError(f"{found.weights} holds no tokenizer. From Python, pass tokenizer=, or use load_artifact.")
        if int8:
            quantize_int8(loaded.model)
        return TextModel(loaded.model.eval(), loaded.tokenizer, loaded.settings.context)

    def evaluate(self, found: Located, device: torch.device, split: Split) -> Evaluation:
        from tokenloom.inference.load import load_network

        loaded = load_network(found, device)
        if loaded.tokenizer is None:
            raise InputError(f"{found.weights} comes with no tokenizer, so it cannot be evaluated on text.")
        loaded.model.eval()
        replace(self, tokenizer=loaded.tokenizer).open_for_evaluation(found.folder)
        return self.score(loaded, loaded.tokenizer, device, split)

    @abstractmethod
    def score(self, loaded: Artifact, tokenizer: Tokenizer, device: torch.device, split: Split) -> Evaluation: ...
