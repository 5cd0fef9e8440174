"""All that happens once before any worker trains: the data, the choices, and where to start.

Every check comes before the first change to an existing run. None of this imports PyTorch.
"""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.format import Checkpoint
from tokenloom.checkpoint.locate import locate, search_folders
from tokenloom.checkpoint.model_folder import ModelFolder
from tokenloom.checkpoint.retention import first_intact
from tokenloom.checkpoint.rules import Rule, find_checkpoint
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.settings import fill
from tokenloom.core.toml import to_toml
from tokenloom.data.examples import examples_fingerprint
from tokenloom.data.store import Store
from tokenloom.data.text.writer import Documents, prepare_store
from tokenloom.storage.atomic import write_text
from tokenloom.storage.run_folder import RunFolder
from tokenloom.tasks.overrides import Overrides
from tokenloom.tasks.select import with_kind
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.tokenizer import Tokenizer, encode_prompt
from tokenloom.trainer.logging.trackers import check_extras
from tokenloom.trainer.setup import resume
from tokenloom.trainer.setup.defaults import choose
from tokenloom.trainer.setup.init_from import inherited_processor, inherited_tokenizer, lora_record, with_shape
from tokenloom.trainer.setup.machine import check_machine
from tokenloom.trainer.setup.rewind import move_aside

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """Resolved settings, the checkpoint to go on from, and the tokenizer."""

    config: TrainConfig
    checkpoint: Path | None
    tokenizer: Tokenizer | None
    lora: dict[str, Any] | None  # As model.json records it.


def prepare_run(given: TrainConfig, folder: RunFolder, parts: Overrides, documents: Documents | None) -> Start:
    """Settle the run, and leave its folder ready for the first step."""
    start = settle_run(given, folder, parts, documents)
    if start.checkpoint and start.checkpoint.parent.resolve() == folder.checkpoints.resolve():
        step = Checkpoint.open(start.checkpoint).step
        if aside := move_aside(folder, step):
            log.info("Going back to step %d. The later checkpoints are kept in %s.", step, aside)
    write_text(folder.config, to_toml(resume.storable(start.config)))
    return start


def settle_run(given: TrainConfig, folder: RunFolder, parts: Overrides, documents: Documents | None) -> Start:
    """Write the store, make the choices, and find the checkpoint to go on from."""
    check_extras(given.tracking)
    own = _own_checkpoint(given, folder)
    parent = resume.branch_point(given.resume_from) if given.resume_from and own is None else None
    checkpoint = own or parent
    config = _inherit(given, folder, own, parent, parts.examples is not None or documents is not None)
    initial = locate(config.init) if config.init and checkpoint is None else None
    origin = ModelFolder.open(checkpoint.path / "model") if checkpoint else initial.folder if initial else None
    if initial:
        config = with_shape(initial, config)
    config = with_kind(config, parts, documents, origin)
    lora = lora_record(config, initial, origin)
    tokenizer = inherited_tokenizer(config, parts, origin)
    processor = inherited_processor(config, origin)
    context = initial.folder.settings.context if initial and initial.folder else None

    def settle(store: Store | None) -> TrainConfig:
        """Make the choices, and refuse what this run cannot take."""
        known = store.tokenizer() if store and tokenizer is None else tokenizer
        vocab_size = store.record["vocab_size"] if store else known.vocab_size if known else None
        resolved = choose(_with_store(config, store), store, parts, vocab_size, context)
        check_machine(resolved)
        if known:
            for prompt in resolved.samples.prompts:
                encode_prompt(known, prompt)
        if own:
            changes = resume.differences(resume.stored_config(own), resolved) or _data_changes(own, store, parts)
            if changes:
                raise resume.refusal(own, changes)
        return resolved

    store = None
    accept = settle if own else None  # A run with checkpoints keeps its store unless it accepts the new one.
    if config.data.kind == "robot":
        from tokenloom.data.robot.writer import prepare_demonstrations

        store = prepare_demonstrations(folder.store, config.data, config.robot, processor or config.policy, accept)
    elif parts.examples is None:
        store = prepare_store(folder.store, config.data, tokenizer or config.tokenizer, documents, accept)
    config = settle(store)
    if parent:
        _check_branch(parent, config)
    if own:
        checkpoint = resume.rewind_point(folder, own, config)
    return Start(
        config, checkpoint.path if checkpoint else None, tokenizer or (store.tokenizer() if store else None), lora
    )


def data_fingerprint(store: Store | None, parts: Overrides) -> dict[str, str]:
    """What a checkpoint records of the data, to tell whether it has changed."""
    if store is not None:
        return {
            "fingerprint": store.fingerprint,
            "size": f"{store.count('train', 'tokens'):,} training tokens",
        }
    assert parts.examples is not None
    return {"fingerprint": examples_fingerprint(parts.examples), "size": f"{len(parts.examples):,} examples"}


def _own_checkpoint(given: TrainConfig, folder: RunFolder) -> Checkpoint | None:
    rule = Rule.parse(given.checkpoint.resume)
    latest = first_intact(folder.checkpoints, Rule("latest"))
    if rule.kind == "latest" or (latest is None and rule.kind != "path"):
        return latest
    found = find_checkpoint(folder.checkpoints, given.checkpoint.resume, search_folders(folder.path, given.checkpoint))
    inside = found.path.resolve().parent == folder.checkpoints.resolve()
    require(inside, f"{found.path} is not a checkpoint of this run. To branch from it, use --resume-from.")
    return found


def _inherit(
    given: TrainConfig, folder: RunFolder, own: Checkpoint | None, parent: Checkpoint | None, own_data: bool
) -> TrainConfig:
    if own and folder.config.exists():
        # Not the checkpoint's settings: after a rewind, those still hold the shorter budget.
        given = resume.inherit(given, TrainConfig.from_toml(folder.config))
    elif checkpoint := own or parent:
        given = resume.inherit(given, resume.stored_config(checkpoint))
    require(given.data.sources or own_data, "Nothing to train on. Give a file, folder or glob as --data.path.")
    require(not (given.data.sources and own_data), "Give data.path, or data from Python, not both.")
    # Absolute paths let the stored settings resume the run from any working folder.
    mix = tuple(replace(source, path=_absolute(source.path)) for source in given.data.mix)
    data = replace(given.data, path=given.data.path and _absolute(given.data.path), mix=mix)
    return replace(given, out=str(folder.path), data=data)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _with_store(config: TrainConfig, store: Store | None) -> TrainConfig:
    """Record the choices that were made in writing the store."""
    if store is None:
        return config
    if store.kind == "robot":
        config = replace(config, policy=fill(config.policy, **store.record["policy"]["settings"]))
    about, tokenizer = store.record.get("tokenizer"), config.tokenizer
    if about and not tokenizer.path:
        tokenizer = TokenizerConfig(about["kind"], tokenizer.vocab_size)
    return replace(config, tokenizer=tokenizer, data=fill(config.data, validation=store.record["validation"]))


def _data_changes(checkpoint: Checkpoint, store: Store | None, parts: Overrides) -> list[str]:
    old, new = checkpoint.extra["data"], data_fingerprint(store, parts)
    if old["fingerprint"] == new["fingerprint"]:
        return []
    return [
        "the data has changed: {size} ({fingerprint:.8}) -> ".format(**old) + "{size} ({fingerprint:.8})".format(**new)
    ]


def _check_branch(parent: Checkpoint, config: TrainConfig) -> None:
    old = resume.stored_config(parent)
    changes = resume.differences(old, config)
    fixed = [line for line in changes if re.match(r"optimizer\.kind|model\.(?!dropout|context|max_context)", line)]
    require(not fixed, f"A branch keeps its model and its kind of optimizer ({'; '.join(fixed)}). Try --init.")
    require(
        (config.train.steps or 0) > parent.step,
        f"{parent.path} is at step {parent.step}, which leaves nothing of the budget. Raise --train.steps.",
    )
    log.info("Branching from %s. Changed: %s.", parent.path, "; ".join(changes) or "nothing")
