"""From robot data to a store: the episodes as they are, and the tokens of the chunk that begins at each frame."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import require, suggest
from tokenloom.core.fingerprints import fingerprint
from tokenloom.core.seeds import permute
from tokenloom.core.settings import fill, to_dict
from tokenloom.data.config import DataConfig, SourceConfig
from tokenloom.data.store import Split, Store, intact_store, mapped, seal, token_dtype
from tokenloom.robot.config import PolicyConfig, RobotConfig, may_change
from tokenloom.robot.fit import check_episode, episode_chunks, fit_processor
from tokenloom.robot.processor import Processor
from tokenloom.sources.robot.episodes import Episode, read_episodes
from tokenloom.storage.atomic import atomic_write, discard

log = logging.getLogger(__name__)


def prepare_demonstrations(
    folder: Path,
    data: DataConfig,
    robot: RobotConfig,
    processor: Processor | PolicyConfig,
    accept: Callable[[Store], object] | None = None,
) -> Store:
    """The store in `folder`, written anew unless it holds these very episodes.

    `processor` is the one to use, or the settings of one to fit. `accept` is as in `prepare_store`.
    """
    share = 0.1 if data.validation is None else data.validation
    asked = fingerprint([share, _binding(processor), [_binding(s.robot or robot) for s in data.sources]])
    if old := intact_store(folder):
        same = asked == old.record.get("asked") or (
            isinstance(processor, Processor)
            and _binding(processor) == old.record.get("translator")
            and share == old.record["validation"]
        )
        if same and old.record["inputs"] == [_digest(_read(source)) for source in data.sources]:
            return old

    with atomic_write(folder) as staging:
        staging.mkdir()
        log.info("Reading the episodes.")
        sources = [_copy(staging, number, _read(source)) for number, source in enumerate(data.sources)]
        splits = [_split(len(episodes), share) for episodes in sources]
        names = _robot_names([s.robot or robot for s in data.sources], sources)
        if isinstance(processor, PolicyConfig):
            fleets = []
            for name in dict.fromkeys(names):
                own = [i for i, each in enumerate(names) if each == name]
                training = [sources[i][n] for i in own for n in splits[i]["train"]]
                fleets.append((fill(data.sources[own[0]].robot or robot, name=name), training))
            processor = fit_processor(fleets, processor)
        known = [each.name for each in processor.robots]
        for name in names:
            require(name in known, f"The policy has no robot {name!r}. Set robot.name. {suggest(name, known)}")
        described = [
            _encode(staging, number, processor, known.index(names[number]), episodes, splits[number])
            for number, episodes in enumerate(sources)
        ]
        record = {"kind": "robot", "asked": asked, "validation": share, "sources": described}
        record |= {"inputs": list(map(_digest, sources)), "translator": _binding(processor)}
        record |= {"cameras": sorted({camera for episodes in sources for camera in episodes[0].cameras})}
        del sources  # Their files are mapped, and about to move.
        new = seal(staging, record | {"vocab_size": processor.vocab_size, "policy": processor.write(staging)})
        if accept:
            accept(new)
        if folder.exists():
            discard(folder)
    return Store.open(folder)


def _binding(given: Processor | PolicyConfig | RobotConfig) -> Any:
    """All of it that decides what is stored."""
    if isinstance(given, Processor):
        return fingerprint(
            [given.codec.fingerprint, to_dict(given.statistics), _binding(PolicyConfig(**to_dict(given.settings)))]
        )
    values = {name: value for name, value in to_dict(given).items() if not may_change(type(given), name)}
    if isinstance(given, RobotConfig) and given.space and Path(given.space).is_file():
        values["space"] = Path(given.space).read_bytes().hex()  # What the file says, and not its name.
    return values


def _read(source: SourceConfig) -> Iterator[Episode]:
    for episode in read_episodes(source.path, actions=source.actions, states=source.states, encoding=source.encoding):
        yield replace(episode, states=np.empty((len(episode.actions), 0))) if episode.states is None else episode


def _digest(episodes: Iterator[Episode] | Sequence[Episode]) -> str:
    digest = hashlib.sha256()
    for e in episodes:
        digest.update(json.dumps([e.actions.shape, e.fps, e.task, e.action_names, e.state_names]).encode())
        digest.update(np.asarray(e.actions, "<f8").tobytes() + np.asarray(e.states, "<f8").tobytes())
    return digest.hexdigest()


def _copy(folder: Path, source: int, episodes: Iterator[Episode]) -> list[Episode]:
    """Write each frame's action and state as one row. The episodes that come back are views of that file."""
    path, heads = folder / f"{source}.frames", []
    with path.open("wb") as file:
        for episode in episodes:
            assert episode.states is not None
            rows, width = np.hstack([episode.actions, episode.states]).astype("<f8"), episode.actions.shape[1]
            file.write(rows.tobytes())
            heads.append((replace(episode, actions=np.empty(0), states=None), len(rows)))
    parts = np.split(mapped(path, "<f8", rows.shape[1]), np.cumsum([count for _, count in heads])[:-1])
    return [
        replace(e, actions=part[:, :width], states=part[:, width:]) for (e, _), part in zip(heads, parts, strict=True)
    ]


def _split(count: int, share: float) -> dict[Split, list[int]]:
    """Whole episodes are held out: at least one, unless there is only one or the share is 0."""
    order = permute(np.arange(count), count, seed=0).tolist()
    held = min(count - 1, max(1, round(count * share))) if share > 0 else 0
    return {"train": sorted(order[held:]), "validation": sorted(order[:held])}


def _robot_names(settings: Sequence[RobotConfig], sources: Sequence[Sequence[Episode]]) -> list[str]:
    """Data sets with the same settings and columns are of one robot."""
    kinds = [
        (given, e.actions.shape[1], np.asarray(e.states).shape[1], e.action_names, e.state_names, e.fps)
        for given, (e, *_) in zip(settings, sources, strict=True)
    ]
    names = [kind[0].name or f"robot{list(dict.fromkeys(kinds)).index(kind)}" for kind in kinds]
    for name, given in zip(names, settings, strict=True):
        require(given == settings[names.index(name)], f"Two data sets give the robot {name!r} different settings.")
    return names


def _encode(
    folder: Path,
    source: int,
    processor: Processor,
    number: int,
    episodes: Sequence[Episode],
    splits: dict[Split, list[int]],
) -> dict[str, Any]:
    """Write the files of one source, which `RobotExamples` describes. Returns its part of the record."""
    robot, coder = processor.robots[number], processor.coders[number]
    firsts = np.cumsum([0, *(len(episode.actions) for episode in episodes)])
    tasks = {task: place for place, task in enumerate(dict.fromkeys(episode.task for episode in episodes))}
    about: dict[str, Any] = {"robot": number}
    (folder / f"{source}.tasks").write_text(json.dumps(list(tasks)), encoding="utf-8")
    for split, chosen in splits.items():
        paths = [folder / f"{source}.{split}.{name}" for name in ("tokens", "chunks", "starts")]
        count = 0
        with paths[0].open("wb") as tokens, paths[1].open("wb") as table, paths[2].open("wb") as starts:
            for place in chosen:
                episode, frame = episodes[place], firsts[place]
                check_episode(robot, episode)
                for chunks, context in episode_chunks(robot, episode, coder.horizon):
                    state = coder.geometry.initial_state(len(chunks), context)
                    starts.write(np.hstack([state.points, state.steps]).astype("<f8").tobytes())
                    offsets = coder.horizon * np.arange(len(chunks) + 1)
                    ids, stops = coder.encode(chunks.reshape(offsets[-1], -1), offsets, state.points.copy(), state)
                    tokens.write(ids.astype(token_dtype(processor.vocab_size)).tobytes())
                    spans = count + stops[:-1], count + stops[1:], frame + np.arange(len(chunks))
                    row = np.broadcast_arrays(*spans, *firsts[place : place + 2], tasks[episode.task])
                    table.write(np.column_stack(row).astype("<i8").tobytes())
                    count, frame = count + len(ids), frame + len(chunks)
        about[split] = {"tokens": count, "documents": len(chosen), "frames": int(np.diff(firsts)[chosen].sum())}
    return about
