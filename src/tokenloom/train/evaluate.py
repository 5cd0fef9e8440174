"""The loss of a saved model on its whole validation split, or on other files."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tokenloom.checkpoint.locate import Located, locate
from tokenloom.checkpoint.rules import StrPath
from tokenloom.core.errors import InputError, require
from tokenloom.data.batches import collate
from tokenloom.data.config import DataConfig
from tokenloom.data.examples import StoredExamples
from tokenloom.data.prepare import prepare_store
from tokenloom.data.store import Split, Store
from tokenloom.infer.load import load_located
from tokenloom.models.build import pick_device
from tokenloom.train.folder import RunFolder
from tokenloom.train.objectives import next_token
from tokenloom.train.resume import stored_config
from tokenloom.train.task import in_chunks
from tokenloom.train.validation import bits_per_byte, perplexity

_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Evaluation:
    loss: float
    """Nats for each token."""
    perplexity: float
    bits_per_byte: float
    """Bits for each byte of the text in UTF-8."""
    tokens: int
    """How many were scored: every token of text, and each document's end."""
    unknown: int
    """How many of them stand for text outside the vocabulary."""


def evaluate(
    path: StrPath,
    data: StrPath | None = None,
    *,
    column: str | None = None,
    encoding: str | None = None,
    rule: str | None = None,
    device: str | None = None,
) -> Evaluation:
    """Score every token once, in windows that do not overlap, in float32.

    `data` is a file, folder or glob; by default, the run's validation split is used. `rule` picks
    among a run's checkpoints; by default its `checkpoint.test` does.
    """
    found, where = locate(path, rule, "test"), pick_device(device)
    loaded = load_located(found, where)
    if loaded.tokenizer is None:
        raise InputError(f"{path} holds no tokenizer, so it cannot be evaluated on text.")
    trained = found.checkpoint is not None and "config" in found.checkpoint.extra
    packing = stored_config(found.checkpoint).data.packing if found.checkpoint and trained else "windows"
    context, model = loaded.settings.context or 1, loaded.model.eval()
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as scratch, torch.no_grad():
        split: Split = "train" if data else "validation"
        if data:
            source = DataConfig(str(data), column, encoding, validation=0.0)
            store = prepare_store(Path(scratch, "data"), source, loaded.tokenizer)
        else:
            store = _own_store(found)
        examples = StoredExamples(store, split, context, packing)
        order = np.arange(len(examples)) if examples.lengths is None else np.argsort(examples.lengths)
        batches = (collate(examples, each.tolist()) for each in in_chunks(order, -(-_BATCH_TOKENS // context)))
        total = math.fsum(float(next_token(model, batch.to(where))[0]) for batch in batches)
    tokens = store.count(split, "tokens")
    loss = total / tokens
    return Evaluation(loss, perplexity(loss), bits_per_byte(loss, examples), tokens, store.count(split, "unknown"))


def _own_store(found: Located) -> Store:
    """The store that the checkpoint was trained on, in the run folder around it or one further out."""
    checkpoint = found.checkpoint
    for folder in checkpoint.path.absolute().parents if checkpoint and "data" in checkpoint.extra else ():
        if (RunFolder(folder).store / "store.json").is_file():
            store = Store.open(RunFolder(folder).store)
            if checkpoint and store.fingerprint == checkpoint.extra["data"]["fingerprint"]:
                require(store.count("validation", "tokens"), "This run held no text out. Give --data.path.")
                store.verify()
                return store
    raise InputError("This model's validation split is not beside it. Give the text to score as --data.path.")
