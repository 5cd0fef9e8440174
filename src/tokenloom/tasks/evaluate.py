"""The loss of a saved model on its whole validation split, or on other files."""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from tokenloom.checkpoint.locate import Located, locate
from tokenloom.checkpoint.rules import StrPath
from tokenloom.core.errors import InputError, require
from tokenloom.data.batches import collate
from tokenloom.data.chat.writer import ChatExamples
from tokenloom.data.config import DataConfig
from tokenloom.data.examples import Examples, StoredExamples, as_example
from tokenloom.data.order.micro_batches import in_chunks
from tokenloom.data.store import Split, Store
from tokenloom.data.text.writer import prepare_store
from tokenloom.inference.load import load_located, load_located_policy
from tokenloom.models.build import pick_device
from tokenloom.sources.text.chats import chat_kind
from tokenloom.sources.text.files import find_files
from tokenloom.storage.run_folder import RunFolder
from tokenloom.tasks.objectives import next_token
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.trainer.setup.resume import stored_config
from tokenloom.trainer.validation import bits_per_byte, perplexity

_BATCH_TOKENS = 4096
_JUDGED_CHUNKS = 1024


@dataclass(frozen=True)
class Evaluation:
    loss: float
    """Nats for each token."""
    perplexity: float
    bits_per_byte: float | None
    """Bits for each byte of the text in UTF-8. None for a policy."""
    tokens: int
    """How many were scored: every token of text, and each document's end."""
    unknown: int
    """How many of them stand for text outside the vocabulary."""
    errors: dict[str, float] | None = None
    """For a policy: the RMS error of its chunks as error/COMPONENT, and of holding still as still/COMPONENT."""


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
    trained = found.checkpoint and "config" in found.checkpoint.extra and stored_config(found.checkpoint).data
    source = replace(trained or DataConfig(), path=str(data) if data else None, mix=(), validation=0.0)
    source = replace(source, column=column, encoding=encoding)
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as scratch, torch.no_grad():
        judge = _evaluate_policy if found.folder and "policy" in found.folder.record else _evaluate_text
        return judge(found, where, source, Path(scratch, "data"), "train" if data else "validation")


def _evaluate_text(found: Located, device: torch.device, data: DataConfig, scratch: Path, split: Split) -> Evaluation:
    loaded = load_located(found, device)
    if loaded.tokenizer is None:
        raise InputError(f"{found.weights} comes with no tokenizer, so it cannot be evaluated on text.")
    if data.path:  # Of a preference, the chosen side is scored.
        is_chat = not data.column and chat_kind(find_files(data.path), data.encoding)
        data = replace(data, kind="chat" if is_chat else "text")
    store = prepare_store(scratch, data, loaded.tokenizer) if data.path else _own_store(found)
    if store.kind != "text":
        chats = ChatExamples(store, split, loaded.settings.positions)
        return _evaluate_chats(loaded.model.eval(), loaded.tokenizer, chats, device)
    context, tokens = loaded.settings.context or 1, store.count(split, "tokens")
    examples = StoredExamples(store, split, context, data.packing)
    loss = _summed_loss(loaded.model.eval(), examples, context, device) / tokens
    return Evaluation(loss, perplexity(loss), bits_per_byte(loss, examples), tokens, store.count(split, "unknown"))


def _evaluate_chats(model: nn.Module, tokenizer: Tokenizer, chats: ChatExamples, device: torch.device) -> Evaluation:
    examples = [as_example(chats[index]) for index in np.argsort(chats.lengths).tolist()]
    tokens = sum(int(np.sum(np.asarray(each.scored)[1:])) for each in examples)
    require(tokens, "No conversation has an assistant's turn to score within the model's context.")
    loss = _summed_loss(model, examples, int(chats.lengths.max()), device) / tokens
    replies = (np.asarray(each.ids)[np.asarray(each.scored)].tolist() for each in examples)
    texts = (tokenizer.decode([token for token in ids if token != tokenizer.eot_id]) for ids in replies)
    size = max(1, sum(len(text.encode()) for text in texts))
    return Evaluation(loss, perplexity(loss), loss / math.log(2) * tokens / size, tokens, 0)


def _evaluate_policy(found: Located, device: torch.device, data: DataConfig, scratch: Path, split: Split) -> Evaluation:
    from tokenloom.data.robot.dataset import RobotExamples
    from tokenloom.data.robot.writer import prepare_demonstrations
    from tokenloom.inference.policy.open_loop import chunk_errors

    network, processor = load_located_policy(found, device)
    require(not data.path or len(processor.robots) == 1, "A policy of several robots is evaluated on its own split.")
    robot = processor.robots[0].asked
    store = prepare_demonstrations(scratch, data, robot, processor) if data.path else _own_store(found)
    examples, tokens = RobotExamples(store, split), store.count(split, "tokens")
    loss = _summed_loss(network, examples, int(examples.lengths.max()), device) / tokens
    return Evaluation(
        loss, perplexity(loss), None, tokens, 0, chunk_errors(network, processor, examples, _JUDGED_CHUNKS)
    )


def _summed_loss(model: nn.Module, examples: Examples, longest: int, device: torch.device) -> float:
    lengths: Any = getattr(examples, "lengths", None)
    order = np.arange(len(examples)) if lengths is None else np.argsort(lengths)
    batches = (collate(examples, each.tolist()) for each in in_chunks(order, -(-_BATCH_TOKENS // longest)))
    return math.fsum(float(next_token(model, batch.to(device))[0]) for batch in batches)


def _own_store(found: Located) -> Store:
    """The store that the checkpoint was trained on, in the run folder around it or one further out."""
    checkpoint = found.checkpoint
    for folder in checkpoint.path.absolute().parents if checkpoint and "config" in checkpoint.extra else ():
        if (RunFolder(folder).store / "store.json").is_file():
            store = Store.open(RunFolder(folder).store)
            if checkpoint and store.fingerprint == checkpoint.extra["data"]["fingerprint"]:
                require(store.count("validation", "tokens"), "This run held nothing out. Give --data.path.")
                store.verify()
                return store
    raise InputError("This model's validation split is not beside it. Give the data to score as --data.path.")
