"""From robot data to a store: the episodes as they are, and the tokens of the chunk that begins at each frame."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.actions.geometry.paths import Geometry, offsets_of
from tokenloom.actions.space import ActionSpace, as_space
from tokenloom.core.errors import require, suggest
from tokenloom.core.fingerprints import fingerprint
from tokenloom.core.settings import fill, to_dict
from tokenloom.data.config import DataConfig
from tokenloom.data.robot.cameras.clips import Outline
from tokenloom.data.robot.cameras.writer import CameraWriter
from tokenloom.data.robot.findings import diagnosis, note_episodes, note_robot
from tokenloom.data.robot.sources import Source, SourceReader, copy_frames, digest, with_splits
from tokenloom.data.robot.table import EpisodeRow, write_episode_rows
from tokenloom.data.splits import validation_share
from tokenloom.data.store import SPLITS, Split, Store, StoreWriter, split_file, token_dtype
from tokenloom.robot.chunks import episode_chunks
from tokenloom.robot.cleaning import IdleTrimmer, SpikeFilter, trimmed
from tokenloom.robot.config import PolicyConfig, RobotConfig, may_change
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.fit import check_episode, check_space, fit_processor
from tokenloom.robot.modalities.task import tasks_of
from tokenloom.robot.processor import Processor
from tokenloom.robot.widen import widen_processor
from tokenloom.sources.robot.episodes import Episode
from tokenloom.storage.records import parse_record

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Prepared:
    """One episode of a store."""

    row: EpisodeRow
    used: Episode
    """The frames that become examples."""
    first: int
    """The row of the frames file at which those begin."""
    clean: Episode
    """The same frames without their spikes. Limits and scaling are fitted to these."""


class EpisodeWriter(StoreWriter):
    """Writes a robot store, with a processor that it fits on the training split from settings, or with a given one.

    With `widens`, a given processor is first widened to the training split. With `cameras`, the policy has some.
    """

    kind = "robot"

    def __init__(
        self,
        data: DataConfig,
        robot: RobotConfig,
        processor: Processor | PolicyConfig,
        widens: bool = True,
        cameras: CameraWriter | None = None,
    ) -> None:
        self._cameras = cameras
        self._data = data.with_defaults()
        self._robot = robot
        self._processor = processor
        self._widens = widens
        self._known = processor.robots if isinstance(processor, Processor) else ()
        has_own = data.validation_path or all(source.validation_path for source in data.sources)
        self._share = 0.0 if has_own or data.validation_episodes else validation_share(data.validation)
        self._cleaning = [name for name in ("trim_idle", "clip_spikes") if getattr(self._data, name)]
        robots = [_binding(source.robot or robot) for source in data.sources]
        self._asked = fingerprint([self._share, _binding(processor), robots])

    def is_current(self, store: Store) -> bool:
        same_settings = self._asked == store.record.get("asked") or (
            isinstance(self._processor, Processor)
            and _binding(self._processor) == store.record.get("translator")
            and self._share == store.validation
        )
        if not same_settings or self._cleaning != store.record.get("cleaning", []):
            return False
        if bool(self._cameras) != ("pixels" in store.record):
            return False
        reader = SourceReader(self._data, self._robot, self._known, bool(self._cameras))
        recorded: list[list[Outline]] = [[] for _ in reader.sources]
        inputs = [digest(_outlined(episodes, own)) for (_, episodes), own in zip(reader, recorded, strict=True)]
        if store.record.get("inputs") == inputs:
            return self._cameras is None or self._cameras.is_current(store, reader.sources, recorded)
        if store.notes is None and any(source.is_corrected for source in reader.sources):
            log.warning(
                "An earlier tokenloom read these files wrongly. This run goes on with the episodes that it stored. To "
                "train on them as they were recorded, start a new run, perhaps with --init from this one."
            )
            return True
        return False

    def write(self, folder: Path) -> dict[str, Any]:
        log.info("Reading the episodes.")
        reader = SourceReader(self._data, self._robot, self._known, bool(self._cameras))
        recorded = [copy_frames(folder / f"{n}.frames", episodes) for n, (_, episodes) in enumerate(reader)]
        sources, inputs = reader.sources, list(map(digest, recorded))
        are_marked = all(any(episode.split == "validation" for episode in own) for own in recorded)
        if self._data.validation and (are_marked or not self._share):
            log.warning("data.validation is not used, since the data has validation episodes of its own.")
        recorded = [with_splits(source, own, self._share) for source, own in zip(sources, recorded, strict=True)]
        names = _robot_names([source.robot for source in sources], recorded)
        outlines = [list(map(Outline.of, own)) for own in recorded]
        vision, tracks = self._cameras.choose(sources, outlines) if self._cameras else (None, [])
        prepared = [
            self._prepare(folder / f"{n}.frames", source, recorded[n], self._known_robot(names[n]))
            for n, source in enumerate(sources)
        ]
        processor = replace(self._fit(names, sources, prepared), vision=vision)
        counts = []
        numbers = {robot.name: number for number, robot in enumerate(processor.robots)}
        for n, (name, source, own) in enumerate(zip(names, sources, prepared, strict=True)):
            counts.append(_encode(folder, n, processor, numbers[name], own))
            rows = [each.row for each in own] + [_row(e, left_out=reason) for e, reason in source.left_out]
            write_episode_rows(folder, n, rows)
            note_episodes(source, rows, self._data)
            note_robot(source, recorded[n][0], processor.robots[numbers[name]], sees=bool(vision))
        # Decoding takes longest, so it comes after everything that may refuse the data.
        pixels = self._cameras.write(folder, sources, tracks) if self._cameras else {}
        return pixels | {
            "kind": self.kind,
            "asked": self._asked,
            "validation": self._share,
            "cleaning": self._cleaning,
            "sources": counts,
            "inputs": inputs,
            "translator": _binding(processor),
            "base": _identity(self._processor) if isinstance(self._processor, Processor) else None,
            "cameras": sorted({camera for episodes in recorded for episode in episodes for camera in episode.cameras}),
            "vocab_size": processor.vocab_size,
            "policy": processor.write(folder),
            "diagnoses": [diagnosis(robot, names, recorded) for robot in processor.robots if robot.name in names],
            "notes": [list(map(asdict, source.notes.summary())) for source in sources],
        }

    @staticmethod
    def is_sound(store: Store, source: int, split: Split) -> bool:
        """The data set checks what the rows hold, since that takes the processor."""
        whole = store.file_size(source, split, "chunks") == 6 * 8 * store.counts(source, split).frames  # 6 int64 each.
        return whole and store.file_size(source, split, "starts") >= 0

    def _known_robot(self, name: str) -> Robot | None:
        names = [robot.name for robot in self._known]
        require(name in names or not names, f"The policy has no robot {name!r}. Set robot.name. {suggest(name, names)}")
        return self._known[names.index(name)] if names else None

    def _prepare(self, frames: Path, source: Source, episodes: list[Episode], known: Robot | None) -> list[_Prepared]:
        """Find each episode's spikes and idle frames, by thresholds that the held-out episodes have no part in."""
        first, given = episodes[0], source.robot
        if known:
            check_episode(known, first)
            geometry = known.geometry
        else:
            space = as_space(given.space or ActionSpace.vector(first.actions.shape[1], tolerance=1))
            check_space(space, first)
            geometry = Geometry(space, given.fps or first.fps, None)
        jumping = [column for c in geometry.components if c.kind != "linear" for column in c.columns]
        despike = SpikeFilter.fit([e for e in episodes if e.split == "train"], [*jumping, *geometry.space.ignored])
        cleaned = list(map(despike, episodes))
        trim = IdleTrimmer.fit(geometry, [clean for clean, _ in cleaned if clean.split == "train"])
        firsts = offsets_of([len(episode.actions) for episode in episodes]).tolist()
        prepared = []
        for episode, (clean, spikes), start in zip(episodes, cleaned, firsts, strict=False):
            if spikes and self._data.clip_spikes:
                _overwrite(frames, start, clean)
                episode = clean
            moving, count = trim(clean), len(episode.actions)
            kept = moving if self._data.trim_idle else range(count)
            idle = moving.start, count - moving.stop
            row = _row(episode, split=episode.split, first=start, idle=idle, spikes=tuple(spikes))
            prepared.append(_Prepared(row, trimmed(episode, kept), start + kept.start, trimmed(clean, kept)))
        return prepared

    def _fit(self, names: list[str], sources: list[Source], prepared: list[list[_Prepared]]) -> Processor:
        training: dict[str, list[Episode]] = {name: [] for name in names}
        for name, own in zip(names, prepared, strict=True):
            training[name] += [each.clean for each in own if each.row.split == "train"]
        if isinstance(self._processor, Processor):
            return widen_processor(self._processor, training) if self._widens else self._processor
        robots = [fill(sources[names.index(name)].robot, name=name) for name in training]
        return fit_processor(list(zip(robots, training.values(), strict=True)), self._processor)


def was_written_for(store: Store, processor: Processor, with_limits: bool) -> bool:
    """Whether the store has this processor, or has widened it. A new run takes its limits from the store too."""
    own = Processor.read(store.folder, store.record.get("policy"))
    parts = slice(None) if with_limits else slice(2)  # The limits are the last part of an identity.
    base = parse_record(store.record.get("base") or [], list[str], store.folder)
    return _identity(processor)[parts] in (_identity(own)[parts], base[parts])


def _identity(processor: Processor) -> list[str]:
    return [_binding(processor), fingerprint(to_dict(processor.vision)), fingerprint(processor.acting)]


def _binding(given: Processor | PolicyConfig | RobotConfig) -> Any:
    """The part of a processor or of its settings that decides what the store holds."""
    if isinstance(given, Processor):
        settings = PolicyConfig(**to_dict(given.settings))
        statistics = [replace(each, envelope=None) for each in given.statistics]
        return fingerprint([given.codec.fingerprint, to_dict(statistics), _binding(settings)])
    values = {name: value for name, value in to_dict(given).items() if not may_change(type(given), name)}
    if isinstance(given, RobotConfig) and given.space and Path(given.space).is_file():
        values["space"] = Path(given.space).read_bytes().hex()  # What the file says, and not its name.
    return values


def _outlined(episodes: Iterable[Episode], outlines: list[Outline]) -> Iterator[Episode]:
    """Pass the episodes on, and add each one's outline to `outlines`."""
    for episode in episodes:
        outlines.append(Outline.of(episode))
        yield episode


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


def _row(episode: Episode, **fields: Any) -> EpisodeRow:
    return EpisodeRow(episode.name, len(episode.actions), tasks_of([episode]), episode.success, **fields)


def _overwrite(frames: Path, first: int, episode: Episode) -> None:
    rows = np.hstack([episode.actions, np.asarray(episode.states)]).astype("<f8")
    with frames.open("r+b") as file:
        file.seek(first * rows[0].nbytes)
        file.write(rows.tobytes())


def _encode(folder: Path, source: int, processor: Processor, number: int, episodes: list[_Prepared]) -> dict[str, Any]:
    """Write the files of one source, whose robot is `number`, as `SourceFiles` describes them. Returns its record."""
    robot, coder = processor.robots[number], processor.coders[number]
    tasks = {task: place for place, task in enumerate(tasks_of(each.used for each in episodes))}
    record: dict[str, Any] = {"robot": number}
    (folder / f"{source}.tasks").write_text(json.dumps(list(tasks)), encoding="utf-8")
    for split in SPLITS:
        paths = [split_file(folder, source, split, name) for name in ("tokens", "chunks", "starts")]
        chosen = [(each.used, each.first) for each in episodes if each.row.split == split]
        count = 0
        with paths[0].open("wb") as tokens, paths[1].open("wb") as table, paths[2].open("wb") as starts:
            for episode, first in chosen:
                check_episode(robot, episode)
                frame, length = 0, len(episode.actions)
                places = np.broadcast_to([tasks[task] for task in episode.frame_tasks or [episode.task]], length)
                for chunks, boundary in episode_chunks(robot, episode, coder.horizon):
                    state = coder.geometry.initial_state(len(chunks), boundary)
                    starts.write(np.hstack([state.points, state.steps]).astype("<f8").tobytes())
                    offsets = coder.horizon * np.arange(len(chunks) + 1)
                    ids, stops = coder.encode(chunks.reshape(offsets[-1], -1), offsets, state.points.copy(), state)
                    tokens.write(ids.astype(token_dtype(processor.vocab_size)).tobytes())
                    frames = frame + np.arange(len(chunks))
                    spans = count + stops[:-1], count + stops[1:], first + frames, first, first + length
                    table.write(np.column_stack(np.broadcast_arrays(*spans, places[frames])).astype("<i8").tobytes())
                    count, frame = count + len(ids), frame + len(chunks)
        record[split] = {"tokens": count, "documents": len(chosen), "frames": sum(len(e.actions) for e, _ in chosen)}
    return record
