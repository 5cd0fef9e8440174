"""All that happens once before any worker trains: the data, the choices, and where to start.

Every check comes before the first change to an existing run. None of this imports PyTorch.
"""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.format import Checkpoint
from tokenloom.checkpoint.locate import Located, Origin, locate, locate_base, search_folders
from tokenloom.checkpoint.model_folder import ModelFolder
from tokenloom.checkpoint.retention import first_intact
from tokenloom.checkpoint.rules import Rule, find_checkpoint
from tokenloom.control.config import PolicyConfig, RobotConfig
from tokenloom.core import files
from tokenloom.core.errors import require
from tokenloom.core.settings import fill, from_dict, to_dict, to_toml
from tokenloom.data.examples import examples_fingerprint
from tokenloom.data.prepare import Documents, prepare_store
from tokenloom.data.store import Store
from tokenloom.hub.pretrained import is_hub_name
from tokenloom.models.config import LoraConfig
from tokenloom.sources.chats import chat_kind
from tokenloom.sources.files import find_files
from tokenloom.sources.robot.episodes import is_robot_data
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.files import open_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer, check_eot, encode_prompt
from tokenloom.train import resume, robots
from tokenloom.train.choices import choose
from tokenloom.train.config import TrainConfig
from tokenloom.train.folder import RunFolder
from tokenloom.train.machine import check_machine
from tokenloom.train.parts import Parts
from tokenloom.train.trackers import check_extras

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """Resolved settings, the checkpoint to go on from, and the tokenizer."""

    config: TrainConfig
    checkpoint: Path | None
    tokenizer: Tokenizer | None
    lora: dict[str, Any] | None  # As model.json records it.


def prepare_run(given: TrainConfig, folder: RunFolder, parts: Parts, documents: Documents | None) -> Start:
    """Settle the run, and leave its folder ready for the first step."""
    start = settle_run(given, folder, parts, documents)
    if start.checkpoint and start.checkpoint.parent.resolve() == folder.checkpoints.resolve():
        step = Checkpoint.open(start.checkpoint).step
        if aside := folder.move_aside(step):
            log.info("Going back to step %d. The later checkpoints are kept in %s.", step, aside)
    files.write_text(folder.config, to_toml(resume.storable(start.config)))
    return start


def settle_run(given: TrainConfig, folder: RunFolder, parts: Parts, documents: Documents | None) -> Start:
    """Write the store, make the choices, and find the checkpoint to go on from."""
    check_extras(given.tracking)
    own = _own_checkpoint(given, folder)
    parent = resume.branch_point(given.resume_from) if given.resume_from and own is None else None
    checkpoint = own or parent
    config = _inherit(given, folder, own, parent, parts.examples is not None or documents is not None)
    initial = locate(config.init) if config.init and checkpoint is None else None
    origin = ModelFolder.open(checkpoint.path / "model") if checkpoint else initial.folder if initial else None
    if initial:
        config = _shape_from(initial, config)
    config = _with_kind(config, parts, documents, origin)
    lora = _lora(config, initial, origin)
    tokenizer = _tokenizer(config, parts, origin)
    translator = robots.inherited_translator(config, origin) if config.data.kind == "robot" else None

    def settle(store: Store | None) -> TrainConfig:
        """Make the choices, and refuse what this run cannot take."""
        known = store.tokenizer() if store and tokenizer is None else tokenizer
        vocab_size = store.record["vocab_size"] if store else known.vocab_size if known else None
        resolved = choose(
            _with_store(config, store),
            store,
            parts,
            vocab_size,
            initial.folder.settings.context if initial and initial.folder else None,
        )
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
        from tokenloom.data.demonstrations import prepare_demonstrations

        store = prepare_demonstrations(folder.store, config.data, config.robot, translator or config.policy, accept)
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


def data_fingerprint(store: Store | None, parts: Parts) -> dict[str, str]:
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


def _with_kind(config: TrainConfig, parts: Parts, documents: Documents | None, origin: Origin | None) -> TrainConfig:
    """Settle whether the files hold text, chats or episodes, and refuse the settings of the other kind."""
    data = config.data
    if data.kind is None and data.sources:
        described = (config.robot, config.policy) != (RobotConfig(), PolicyConfig())
        robot = described or any(s.actions or s.states or s.robot for s in data.sources)
        robot = robot or (not any(s.column for s in data.sources) and is_robot_data(data.sources[0].path))
        first = data.sources[0]
        chats = None if robot or first.column else chat_kind(find_files(first.path), first.encoding)
        data = replace(data, kind="robot" if robot else chats or "text")
    if data.kind == "robot":
        own = parts.model, parts.examples, parts.tokenizer, documents
        require(all(part is None for part in own), "A policy takes its data from files, and builds its own network.")
        require(
            config.tokenizer == TokenizerConfig(),
            "Robot data takes no tokenizer settings. Set data.kind if it is text.",
        )
    else:
        unused = [
            name for name in ("robot", "policy", "rollout") if getattr(config, name) != getattr(TrainConfig, name)
        ]
        require(not unused, f"The settings of {', '.join(unused)} are for robot data.")
    was = "robot" if origin and "policy" in origin.record else "text"
    require(not origin or (was == "robot") == (data.kind == "robot"), f"These weights were trained on {was} data.")
    return replace(config, data=data)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _shape_from(initial: Located, config: TrainConfig) -> TrainConfig:
    """The model that `--init` loads into. Its context and dropout may differ from the original's."""
    if initial.folder is None:
        log.warning("%s holds weights alone. They are only of use with the tokenizer that trained them.", config.init)
        return config
    shape = {name: value for name, value in vars(initial.folder.settings).items() if value is not None}
    if initial.folder.settings.kind == "gpt":  # It goes on attending as far as it could, however short the examples.
        shape["max_context"] = initial.folder.settings.positions
    for name, value in vars(config.model).items():
        free = value is None or name in ("context", "max_context", "dropout") or shape.get(name, value) == value
        require(free, f"model.{name} is {value}, but {config.init} has {shape.get(name)}. Leave it out.")
    shape.pop("context", None)
    return replace(config, model=fill(config.model, **shape))


def _lora(config: TrainConfig, initial: Located | None, origin: Origin | None) -> dict[str, Any] | None:
    """The adapters' settings, and their base by its name and fingerprint."""
    if initial or origin is None:
        require(initial or not config.lora.rank, "LoRA adapts a trained model. Give that as --init.")
        about = {"base": initial.address, "fingerprint": initial.fingerprint} if initial and config.lora.rank else None
        return about and about | {"settings": to_dict(config.lora)}
    stored = origin.record.get("lora")
    same = from_dict(LoraConfig, stored["settings"]) == config.lora if stored else not config.lora.rank
    require(same, f"{origin.path} was trained with other lora settings. Undo that, or start from it with --init.")
    moved = stored and not Path(stored["base"]).exists() and not is_hub_name(stored["base"])
    return stored and stored | {"base": locate_base(stored, config.init if moved else None).address}


def _tokenizer(config: TrainConfig, parts: Parts, origin: Origin | None) -> Tokenizer | None:
    """The tokenizer to use, or None if one is to be fitted. Weights keep the one they were trained with."""
    stored, path = origin.tokenizer() if origin else None, config.tokenizer.path
    tokenizer = parts.tokenizer
    if tokenizer is not None:
        check_eot(tokenizer)
    elif path and (stored is None or Path(path).expanduser().exists()):
        tokenizer = open_tokenizer(path, config.tokenizer.eot_token)
    if stored is None or origin is None:
        return tokenizer
    kind = config.tokenizer.kind or stored.kind
    other = isinstance(tokenizer, JsonTokenizer) and tokenizer.fingerprint != stored.fingerprint
    require(
        kind == stored.kind and not other,
        f"The tokenizer differs from the {stored.kind} tokenizer in {origin.path}, so its ids would mean "
        "other text to those weights. Use that one, or start afresh in a new --out.",
    )
    return tokenizer or stored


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


def _data_changes(checkpoint: Checkpoint, store: Store | None, parts: Parts) -> list[str]:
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
