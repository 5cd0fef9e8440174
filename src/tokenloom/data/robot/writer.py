"""From robot data to a store: the episodes as they are, and the tokens of the chunk that begins at each frame."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import require, suggest
from tokenloom.core.fingerprints import fingerprint
from tokenloom.core.settings import fill, to_dict
from tokenloom.data.config import DataConfig, SourceConfig
from tokenloom.data.splits import held_out_episodes, validation_share
from tokenloom.data.store import Split, Store, StoreWriter, mapped, split_file, token_dtype
from tokenloom.robot.config import PolicyConfig, RobotConfig, may_change
from tokenloom.robot.fit import check_episode, episode_chunks, fit_processor
from tokenloom.robot.processor import Processor
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.robot.episodes import Episode, read_episodes, read_joined_episodes

log = logging.getLogger(__name__)


class EpisodeWriter(StoreWriter):
    """Writes a robot store with a given processor, or with one that it fits on the training split from settings."""

    kind = "robot"

    def __init__(self, data: DataConfig, robot: RobotConfig, processor: Processor | PolicyConfig) -> None:
        self._sources, self._processor = data.sources, processor
        self._by_content = data.with_defaults().file_order == "content"
        self._robots = [source.robot or robot for source in data.sources]
        has_own = data.validation_path or all(source.validation_path for source in data.sources)
        self._share = 0.0 if has_own else validation_share(data.validation)
        self._asked = fingerprint([self._share, _binding(processor), list(map(_binding, self._robots))])

    def is_current(self, store: Store) -> bool:
        same_settings = self._asked == store.record.get("asked") or (
            isinstance(self._processor, Processor)
            and _binding(self._processor) == store.record.get("translator")
            and self._share == store.validation
        )
        return same_settings and store.record.get("inputs") == [_digest(self._read(source)) for source in self._sources]

    def write(self, folder: Path) -> dict[str, Any]:
        log.info("Reading the episodes.")
        sources = [_copy(folder, number, self._read(source)) for number, source in enumerate(self._sources)]
        splits = [self._split(source, len(episodes)) for source, episodes in zip(self._sources, sources, strict=True)]
        names, processor = _robot_names(self._robots, sources), self._processor
        if isinstance(processor, PolicyConfig):
            training = []
            for name in dict.fromkeys(names):
                own = [i for i, each in enumerate(names) if each == name]
                episodes = [sources[i][n] for i in own for n in splits[i]["train"]]
                training.append((fill(self._robots[own[0]], name=name), episodes))
            processor = fit_processor(training, processor)
        known = [robot.name for robot in processor.robots]
        for name in names:
            require(name in known, f"The policy has no robot {name!r}. Set robot.name. {suggest(name, known)}")
        counts = [
            _encode(folder, n, processor, known.index(name), sources[n], splits[n]) for n, name in enumerate(names)
        ]
        return {
            "kind": self.kind,
            "asked": self._asked,
            "validation": self._share,
            "sources": counts,
            "inputs": list(map(_digest, sources)),
            "translator": _binding(processor),
            "cameras": sorted({camera for episodes in sources for camera in episodes[0].cameras}),
            "vocab_size": processor.vocab_size,
            "policy": processor.write(folder),
        }

    def _read(self, source: SourceConfig) -> Iterator[Episode]:
        """The source's episodes, and then those of its validation data."""
        paths = [source.path, *([source.validation_path] if source.validation_path else [])]
        options = {"by_content": self._by_content, "split_files": False}
        for episode in read_joined_episodes(paths, source.actions, source.states, source.encoding, Notes(), **options):
            yield replace(episode, states=np.empty((len(episode.actions), 0))) if episode.states is None else episode

    def _split(self, source: SourceConfig, count: int) -> dict[Split, list[int]]:
        if source.validation_path:
            own = read_episodes(source.validation_path, actions=source.actions, states=None, encoding=source.encoding)
            held = np.arange(count) >= count - sum(1 for _ in own)
        else:
            held = held_out_episodes(count, self._share)
        return {"train": np.flatnonzero(~held).tolist(), "validation": np.flatnonzero(held).tolist()}

    @staticmethod
    def is_sound(store: Store, source: int, split: Split) -> bool:
        """The data set checks what the rows hold, since that takes the processor."""
        whole = store.file_size(source, split, "chunks") == 48 * store.counts(source, split).frames
        return whole and store.file_size(source, split, "starts") >= 0


def _binding(given: Processor | PolicyConfig | RobotConfig) -> Any:
    """The part of a processor or of its settings that decides what the store holds."""
    if isinstance(given, Processor):
        settings = PolicyConfig(**to_dict(given.settings))
        return fingerprint([given.codec.fingerprint, to_dict(given.statistics), _binding(settings)])
    values = {name: value for name, value in to_dict(given).items() if not may_change(type(given), name)}
    if isinstance(given, RobotConfig) and given.space and Path(given.space).is_file():
        values["space"] = Path(given.space).read_bytes().hex()  # What the file says, and not its name.
    return values


def _digest(episodes: Iterable[Episode]) -> str:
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


def _robot_names(settings: Sequence[RobotConfig], sources: Sequence[Sequence[Episode]]) -> list[str]:
    """The name of each source's robot. Nameless sources with the same settings and columns share one."""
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
    """Write the files of one source, whose robot is `number`, as `SourceFiles` describes them. Returns its record."""
    robot, coder = processor.robots[number], processor.coders[number]
    firsts = np.cumsum([0, *(len(episode.actions) for episode in episodes)])
    tasks = {task: place for place, task in enumerate(dict.fromkeys(episode.task for episode in episodes))}
    record: dict[str, Any] = {"robot": number}
    (folder / f"{source}.tasks").write_text(json.dumps(list(tasks)), encoding="utf-8")
    for split, chosen in splits.items():
        paths = [split_file(folder, source, split, name) for name in ("tokens", "chunks", "starts")]
        count = 0
        with paths[0].open("wb") as tokens, paths[1].open("wb") as table, paths[2].open("wb") as starts:
            for place in chosen:
                episode, frame = episodes[place], firsts[place]
                check_episode(robot, episode)
                for chunks, boundary in episode_chunks(robot, episode, coder.horizon):
                    state = coder.geometry.initial_state(len(chunks), boundary)
                    starts.write(np.hstack([state.points, state.steps]).astype("<f8").tobytes())
                    offsets = coder.horizon * np.arange(len(chunks) + 1)
                    ids, stops = coder.encode(chunks.reshape(offsets[-1], -1), offsets, state.points.copy(), state)
                    tokens.write(ids.astype(token_dtype(processor.vocab_size)).tobytes())
                    spans = count + stops[:-1], count + stops[1:], frame + np.arange(len(chunks))
                    row = np.broadcast_arrays(*spans, *firsts[place : place + 2], tasks[episode.task])
                    table.write(np.column_stack(row).astype("<i8").tobytes())
                    count, frame = count + len(ids), frame + len(chunks)
        record[split] = {"tokens": count, "documents": len(chosen), "frames": int(np.diff(firsts)[chosen].sum())}
    return record
