"""What pretraining, SFT and DPO share: a text tokenizer, and a model that loads as a `TextModel`."""

from __future__ import annotations

import contextlib
import logging
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from tokenloom.checkpoint.locate import Located, Origin
from tokenloom.checkpoint.pretrained import Pretrained
from tokenloom.checkpoint.rules import QUESTION_ACCURACY
from tokenloom.core.errors import InputError, require
from tokenloom.core.seeds import derive_seed
from tokenloom.core.settings import fill
from tokenloom.data.examples import Datasets, Example, as_example
from tokenloom.data.shared import stores_of
from tokenloom.data.store import Split, Store
from tokenloom.sources.text.questions import Question
from tokenloom.storage.run_folder import is_store
from tokenloom.tasks.base import Evaluation, Replica, Task
from tokenloom.tasks.questions import accuracies, check_questions, encode_files, read_files
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.customize import customize
from tokenloom.text.files import open_tokenizer, read_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer, check_eot

if TYPE_CHECKING:
    import torch
    from torch import nn

    from tokenloom.inference.load import Artifact
    from tokenloom.inference.text.generator import TextGenerator
    from tokenloom.inference.text.model import TextModel

log = logging.getLogger(__name__)


class LanguageModelTask(Task):
    sections = ("questions",)
    own_settings: ClassVar[tuple[str, ...]] = ("samples",)
    load_options = ("dtype",)
    scores = (QUESTION_ACCURACY,)
    packing: ClassVar[str]
    """The default of `data.packing`."""
    renders_template: ClassVar[bool] = False
    """Whether the chat template shapes the tokens in the store."""

    def inherit(self, origin: Origin | None, continues: bool) -> Self:
        tokenizer = self._open_tokenizer(origin, continues)
        config = self.config
        settings = config.tokenizer
        check_questions(config)
        if self.shared:
            tokenizer = self._shared_tokenizer(tokenizer)
        if isinstance(tokenizer, JsonTokenizer):
            if continues and not Path(str(settings.chat_template)).is_file():
                settings = replace(settings, chat_template=None)  # The checkpoint holds the template.
            tokenizer = customize(tokenizer, settings, bool(config.data.add_bos))
        elif tokenizer is not None:
            is_set = settings.special_tokens or settings.parse_special_tokens or settings.chat_template
            require(not is_set, "Special tokens and chat templates need a tokenizer.json, not an object of your own.")
        if settings.special_tokens and origin and tokenizer and config.model.vocab_size:
            vocab_size = max(config.model.vocab_size, tokenizer.vocab_size)
            config = replace(config, model=replace(config.model, vocab_size=vocab_size))
        return replace(self, config=config, tokenizer=tokenizer)

    def _open_tokenizer(self, origin: Origin | None, continues: bool) -> Tokenizer | None:
        """Weights keep the tokenizer that they were trained with. With no tokenizer at all, one will be fitted."""
        settings, tokenizer = self.config.tokenizer, self.overrides.tokenizer
        stored = origin.tokenizer() if origin else None
        if tokenizer is not None:
            check_eot(tokenizer)
        elif settings.path and (stored is None or Path(settings.path).expanduser().exists()):
            tokenizer = _open_named(settings.path, settings.eot_token)
        if isinstance(origin, Pretrained) and not (stored or tokenizer or settings.kind or self.overrides.datasets):
            raise InputError(
                f"{origin.name} has no tokenizer.json, and a new tokenizer's ids would mean nothing to its weights. "
                "Name its own as --tokenizer.path, or write that file with AutoTokenizer's save_pretrained."
            )
        if origin and stored:
            is_same = not isinstance(tokenizer, JsonTokenizer) or tokenizer.fingerprint == stored.fingerprint
            if continues and isinstance(tokenizer, JsonTokenizer) and tokenizer.agrees_with(stored):
                tokenizer, is_same = stored, True  # It has the tokens and the template that the run began with.
            require(
                settings.kind in (None, stored.kind) and is_same,
                f"The tokenizer differs from the {stored.kind} tokenizer in {origin.path}, so its ids would mean "
                "other text to those weights. Use that one, or start afresh in a new --out.",
            )
        return tokenizer or stored

    def _shared_tokenizer(self, own: Tokenizer | None) -> Tokenizer:
        """That of the shared store, which may have added tokens to `own`. Plain text leaves `own` its template."""
        self.verify_store()
        stored = read_tokenizer(self.store.folder, self.store.tokenizer)
        if stored is None or not isinstance(own, JsonTokenizer):
            require(
                stored and not own, "A shared token store has a tokenizer.json, and takes no tokenizer of your own."
            )
            return cast(Tokenizer, stored)
        if own.vocab_size > stored.vocab_size or not own.agrees_with(stored):
            return own  # `check_shared` refuses it.
        if self.renders_template and own.conventions.template not in (None, stored.conventions.template):
            log.warning("The store's chats are formatted with another chat template, which replaces the model's own.")
        return stored if self.renders_template or own.vocab_size < stored.vocab_size else own

    def check_shared(self, origin: Origin | None) -> None:
        owner = origin.path if origin else "this run"
        for store in stores_of(self.store):
            own, stored = self.tokenizer, store.tokenizer
            if not (isinstance(own, JsonTokenizer) and stored and own.fingerprint == stored.fingerprint):
                raise InputError(
                    f"The token store {store.folder} has another tokenizer than {owner}, so its ids would mean other "
                    "text. If that was trained on this store, the store has changed since: prepare it again from the "
                    "first files. Otherwise, prepare the data with the same --init or --tokenizer.path."
                )
            require(
                not self.renders_template or own.conventions.template == stored.conventions.template,
                f"The chats in {store.folder} were formatted with another chat template than this run's. Leave the "
                "template's settings out, or prepare the data with them.",
            )

    @property
    def added_tokens(self) -> tuple[int, ...]:
        if not isinstance(self.tokenizer, JsonTokenizer):
            return ()
        ids = map(self.tokenizer.backend.token_to_id, self.config.tokenizer.special_tokens)
        return tuple(sorted({token for token in ids if token is not None}))

    def with_store_choices(self) -> Self:
        config = super().with_store_choices().config
        record = self.store.tokenizer
        if record and not config.tokenizer.path:
            config = replace(config, tokenizer=replace(config.tokenizer, kind=record.kind))
        config = replace(config, data=fill(config.data, packing=self.packing))
        return replace(self, config=config, tokenizer=self.tokenizer or read_tokenizer(self.store.folder, record))

    def empty_network(self, device: torch.device) -> nn.Module:
        import torch

        from tokenloom.models.build import empty_model

        dtype = getattr(torch, self.config.train.base_dtype or "float32")
        return empty_model(self.config.model, device, dtype, frozen=bool(self.config.lora.rank))

    def check_validation(self, replica: Replica) -> None:
        if self.config.questions.path:
            quiet = replica.collectives.rank > 0
            encode_files(self._generator(replica), self._questions, self.renders_template, quiet)

    def validation_extras(self, replica: Replica, datasets: Datasets) -> dict[str, Any]:
        import torch

        from tokenloom.models.network import evaluating

        # A compiled block would be compiled again for these shapes. Without one, the compiler is not even imported.
        eager = torch.compiler.set_stance("force_eager") if replica.resolved.compile else contextlib.nullcontext()
        with evaluating(replica.model), eager:
            return self._question_metrics(replica) | self._samples(replica, datasets)

    def describe_validation(self, metrics: Mapping[str, Any]) -> Iterator[str]:
        yield from super().describe_validation(metrics)
        if QUESTION_ACCURACY in metrics:
            files = (
                f"  {key.partition('/')[2]} {metrics[key]:.1%}" for key in metrics if f"{QUESTION_ACCURACY}/" in key
            )
            yield f"question accuracy {metrics[QUESTION_ACCURACY]:.1%}{''.join(files)}"

    @cached_property
    def _questions(self) -> dict[str, list[Question]]:
        return read_files(self.config.questions, quiet=True)

    def _generator(self, replica: Replica) -> TextGenerator:
        from tokenloom.inference.text.generator import TextGenerator

        if self.tokenizer is None:
            raise InputError("questions.path needs a tokenizer. From Python, pass tokenizer=.")
        return TextGenerator(replica.model, self.tokenizer, replica.resolved.batching.context, fast=False)

    def _question_metrics(self, replica: Replica) -> dict[str, float]:
        if not self._questions:
            return {}
        generator, chat = self._generator(replica), self.renders_template
        return accuracies(generator, encode_files(generator, self._questions, chat, True), chat, replica.collectives)

    def _samples(self, replica: Replica, datasets: Datasets) -> dict[str, Any]:
        """Generate from the same prompts with the same seed each time, so that only the model differs."""
        if replica.collectives.rank or self.tokenizer is None or not self.config.samples.tokens:
            return {}
        try:
            samples = self.generate_samples(self._generator(replica), datasets)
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
    def load(
        cls, found: Located, device: torch.device, int8: bool = False, dtype: str | None = None, **options: Any
    ) -> TextModel:
        from tokenloom.inference.load import load_network
        from tokenloom.inference.text.model import TextModel
        from tokenloom.models.int8 import quantize_int8

        require(not int8 or dtype in (None, "float32", "fp32"), "int8 is quantized from float32, and takes no dtype.")
        loaded = load_network(found, device, dtype="float32" if int8 else dtype, **options)
        if loaded.tokenizer is None:
            raise InputError(f"{found.weights} holds no tokenizer. From Python, pass tokenizer=, or use load_artifact.")
        if int8:
            quantize_int8(loaded.model)
        return TextModel(loaded.model.eval(), loaded.tokenizer, loaded.settings.context)

    def evaluate(self, found: Located, device: torch.device, split: Split) -> Evaluation:
        from tokenloom.inference.load import load_network

        own, dtype = self.overrides, self.dtype or "float32"
        loaded = load_network(found, device, model=own.model, tokenizer=own.tokenizer, dtype=dtype)
        if (tokenizer := loaded.tokenizer) is None:
            raise InputError(f"{found.weights} comes with no tokenizer. From Python, pass tokenizer=.")
        if isinstance(tokenizer, JsonTokenizer):
            as_trained = TokenizerConfig(parse_special_tokens=tokenizer.conventions.parse_special_tokens)
            tokenizer = customize(tokenizer, as_trained, bool(self.config.data.add_bos))
        loaded.model.eval()
        loaded = replace(loaded, settings=replace(loaded.settings, context=found.text_context(loaded.settings)))
        replace(self, tokenizer=tokenizer).open_for_evaluation(found.folder)
        return self.score(loaded, tokenizer, device, split)

    @abstractmethod
    def score(self, loaded: Artifact, tokenizer: Tokenizer, device: torch.device, split: Split) -> Evaluation: ...


def _open_named(name: str, eot_token: str | None) -> JsonTokenizer:
    """A token store lends its tokenizer whole, so that another store can be mixed with it."""
    folder = Path(name).expanduser()
    if is_store(folder) and not eot_token and (tokenizer := read_tokenizer(folder, Store.open(folder).tokenizer)):
        return tokenizer
    return open_tokenizer(name, eot_token)
