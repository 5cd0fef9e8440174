"""A trained policy in closed loop with one robot or a batch of them: receding-horizon control with action chunks."""

import contextlib
import copy
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tokenloom.actions.inputs import as_array
from tokenloom.actions.kernels.motion import Floats
from tokenloom.core.errors import InputError, require, require_integer, suggest
from tokenloom.core.seeds import derive_seed
from tokenloom.core.settings import to_dict
from tokenloom.inference.policy.action_sampler import ActionSampler, ChunkQuery
from tokenloom.inference.policy.consensus import Chunk
from tokenloom.inference.policy.controller import Controller
from tokenloom.inference.policy.interventions import describe, intervene, unlogged
from tokenloom.inference.policy.planner import Planner
from tokenloom.inference.policy.prefix import load_forcing_kernels, read_prefix
from tokenloom.robot.modalities.images import count_black
from tokenloom.robot.observation import Received, read_observation
from tokenloom.robot.safety import Limits
from tokenloom.robot.vision.client import CameraReader
from tokenloom.robot.vision.resize import Pixels

log = logging.getLogger(__name__)

MAX_FRAMES = 1000


class Policy:
    """A robot policy, as `load` returns it. It maps the state, images and the task's text to actions in stored units.

    An observation is a state (S,), a batch of states (N, S), or a dict with "state" and perhaps "task". A policy that
    has cameras also needs "images", a dict with a frame or a batch of frames for each. Actions have the same leading
    axis. A batch keeps its size until the next `reset`.
    """

    def __init__(
        self, sampler: ActionSampler, robot: str | None = None, cameras: Mapping[str, str] | None = None
    ) -> None:
        self._sampler, self._processor, self._default_robot = sampler, sampler.processor, robot
        vision = self._processor.vision
        require(vision or not cameras, "This policy was trained without cameras, so it takes no keys for them.")
        self._camera_reader = CameraReader(vision, cameras or {}) if vision else None
        self.horizon: int = self._processor.codec.horizon
        """The action horizon: the number of frames in an action chunk."""
        self.execute: int = self._processor.settings.execute
        """The execution horizon: the number of frames that `act` takes from a chunk before it plans again."""
        self.temperature: float = self._processor.settings.temperature
        """The sampling temperature of action tokens. 0 is greedy decoding."""
        self.prompt_start: bool = self._processor.settings.prompt_start
        """Whether a robot that is still at its start pose after a chunk gets the sample that goes furthest."""
        self.keep_moving: bool = self._processor.settings.keep_moving
        """Whether a robot that has nearly stopped anywhere gets that sample too."""
        self.samples: int = self._processor.settings.samples
        """The chunks that are sampled for each one that is executed, in consensus decoding."""
        self.smooth: bool = self._processor.settings.smooth
        """Whether the decoded actions are smoothed."""
        self.interventions: Counter[str] = Counter()
        """How often the safety limits have stepped in, by kind. `reset` does not clear it."""
        for each in self._processor.robots:
            if each.settings.safety is False:
                log.warning(f"The safety limits of {each.name} are off: robot.safety is false.")
        self.reset()

    @property
    def robots(self) -> list[str]:
        """The names of the robots (embodiments) that the policy was trained on."""
        return [robot.name for robot in self._processor.robots]

    @property
    def fps(self) -> dict[str, float | None]:
        """For each robot, the control rate that it was demonstrated at, or None if its data does not say."""
        return {robot.name: robot.settings.fps for robot in self._processor.robots}

    @property
    def cameras(self) -> dict[str, dict[str, Any]]:
        """For each camera that an observation needs: the `recorded` height and width, and how frames are prepared."""
        cameras = self._processor.vision.cameras if self._processor.vision else ()
        return {each.name: {key: value for key, value in to_dict(each).items() if key != "name"} for each in cameras}

    @property
    def limits(self) -> dict[str, dict[str, Any]]:
        """For each robot: the names of its `actions` and `states`, and `low`, `high`, `max_step` and `max_lead`."""
        return {limits.robot.name: limits.describe() for limits in self._sampler.limits}

    def reset(
        self,
        *,
        command: Any = None,
        task: str | Sequence[str] | None = None,
        robot: str | None = None,
        seed: int | Sequence[int] | None = None,
        rows: Sequence[int] | None = None,
    ) -> None:
        """Begin an episode: in all environments of the batch, or only in those that `rows` lists.

        `command` is where absolute actions start from, if no state columns say so. `command`, `task` and `seed` are
        one value for all environments, or one for each. `robot` is needed if several have equally wide states.
        """
        robot = robot or self._default_robot
        require(robot in (None, *self.robots), f"There is no robot {robot!r}. {suggest(str(robot), self.robots)}")
        integers = seed is None or all(isinstance(each, int | np.integer) for each in np.array(seed, object).flat)
        require(integers, "seed must be an integer, or one for each environment.")
        options = command, task, secrets.randbits(63) if seed is None else seed
        if rows is None:
            self._options, self._robot = options, None if robot is None else self.robots.index(robot)
            self._episodes: list[Controller] = []
            return
        require(all(0 <= row < len(self._episodes) for row in rows), f"The batch has {len(self._episodes)} rows.")
        # The robot is unknown only before the first observation, when there are no rows.
        for row, episode in zip(rows, self._new_episodes(self._robot or 0, len(rows), *options), strict=True):
            episode.task = self._episodes[row].task if task is None else episode.task
            episode.command = self._episodes[row].command if command is None else episode.command
            self._episodes[row] = episode

    def act(self, observation: Any) -> Floats:
        """The next action. Call it once for each frame: it plans a new chunk after every `execute` frames."""
        batched, nothing = self._record(observation)
        due = [row for row, e in enumerate(self._episodes) if e.needs_chunk or e.executed >= self.execute]
        self._replan([self._episodes[row] for row in due], nothing[due])
        return self._take(batched)

    def plan(
        self,
        observation: Any,
        executed: int | None = None,
        *,
        frames: int | None = None,
        expected: int | None = None,
        prefix: Any = None,
    ) -> Floats:
        """A whole action chunk (horizon, D), which continues from the last chunk's first `executed` frames.

        `frames` gives the chunk another length. Those past the horizon hold the robot still. Unless the next call
        or the measured pose says otherwise, `expected` of them count as executed, and by default `execute`.

        With a `prefix` (K, D), the chunk begins with those actions, and goes on from them. They are the ones that the
        robot executes from this observation on, while it waits for the chunk.
        """
        frames = self.horizon if frames is None else frames
        expected = self.execute if expected is None else expected
        require_integer("frames", frames)
        require_integer("expected", expected, 0)
        require(frames <= MAX_FRAMES, f"A plan may have at most {MAX_FRAMES:,} frames.")
        batched = self._begin_chunk(observation, executed, prefix, frames)
        actions = [self._take(batched) for _ in range(frames)]
        for episode in self._episodes:
            episode.executed, episode.is_guess = min(expected, frames), True
        return np.stack(actions, axis=-2)

    def stream(self, observation: Any, executed: int | None = None) -> Iterator[Floats]:
        """The frames of an action chunk, each as soon as it is decoded. Those that are taken count as executed."""
        batched = self._begin_chunk(observation, executed)
        return self._frames(self._episodes[0].chunk, batched)

    def observe(self, observation: Any) -> None:
        """Add a frame to the history between two calls of `plan` or `stream`, which otherwise see no history."""
        self._record(observation)

    def _begin_chunk(
        self, observation: Any, executed: int | None, prefix: Any = None, frames: int = MAX_FRAMES
    ) -> bool:
        if executed is not None:
            require_integer("executed", executed, 0)
            most = max((max(self.horizon, episode.given) for episode in self._episodes), default=MAX_FRAMES)
            require(executed <= most, f"executed cannot exceed the horizon, {most}.")
        batched, prefixes = self._record(observation, prefix, frames)
        for episode, own in zip(self._episodes, prefixes, strict=True):
            if executed is None:
                episode.report_prefix(own)
            else:
                episode.report_executed(executed, self.smooth)
        self._replan(self._episodes, prefixes)
        return batched

    def _frames(self, chunk: Chunk | None, batched: bool) -> Iterator[Floats]:
        for _ in range(self.horizon):
            current = self._episodes and self._episodes[0].chunk is chunk and all(e.chunk for e in self._episodes)
            require(current, "This stream is out of date: the policy has been reset, or has planned again.")
            require(all(e.executed < self.horizon for e in self._episodes), "All frames of this chunk have been taken.")
            yield self._take(batched)

    def _take(self, batched: bool) -> Floats:
        """The next frame of each environment's chunk."""
        actions = np.array([episode.take(self.smooth) for episode in self._episodes])
        return actions if batched else actions[0]

    def _replan(self, episodes: list[Controller], prefixes: Floats) -> None:
        """Give each episode a new chunk, which starts with its prefix where the executed part of the last one ended."""
        if not episodes:
            return
        require(0 <= self.temperature < np.inf, f"temperature must be 0 or more, not {self.temperature}.")
        require_integer("samples", self.samples)
        number = self._robot or 0
        robot = self._processor.robots[number]
        observations, commands = zip(*(e.next_start(number) for e in episodes), strict=True)
        boundary = robot.boundary(np.array(commands), np.array([each.states[-1] for each in observations]))
        names = [(f"Environment {row}", 0) for row in range(len(episodes))]
        start = robot.geometry.initial_state(len(episodes), boundary, names)
        queries = [
            ChunkQuery(observations[row], start.row(row), np.random.default_rng(derive_seed(e.seed, e.chunk_count)))
            for row, e in enumerate(episodes)
        ]
        planner = Planner(self._sampler, number, self.temperature, self.samples, self.execute)
        chunks = planner.plan(queries, list(map(self._needs_prompting, episodes)), prefixes)
        for episode, chunk, before, prefix in zip(episodes, chunks, commands, prefixes, strict=True):
            episode.begin(chunk, before, prefix)

    def _needs_prompting(self, episode: Controller) -> bool:
        if not self.temperature:  # Greedy decoding has only one chunk to offer.
            return False
        return (self.prompt_start and episode.is_waiting) or (self.keep_moving and episode.has_stopped)

    def _record(self, observation: Any, prefix: Any = None, frames: int = MAX_FRAMES) -> tuple[bool, Floats]:
        """Validate an observation and add it to the history. Returns whether it is a batch, and each row's prefix."""
        require(1 <= self.execute <= self.horizon, f"execute must be between 1 and {self.horizon}.")
        received = read_observation(observation, sees=bool(self._camera_reader))
        states, task = received.states, received.task
        robot = self._find_robot(states)
        if not np.isfinite(states).all():
            place = np.argwhere(~np.isfinite(states))[0].tolist()
            raise InputError(f"The observation is not finite: entry {place} is {states[tuple(place)]}.")
        prefixes = read_prefix(prefix, self._processor.robots[robot], received.batch, min(self.horizon, frames))
        rows, limits = np.atleast_2d(states), self._sampler.limits[robot]
        episodes = self._episodes or self._new_episodes(robot, len(rows), *self._options)
        if len(rows) != len(episodes):
            raise InputError(f"The batch had {len(episodes)} rows, and now {len(rows)}. Call reset() first.")
        tasks = [e.task if text is None else text for e, text in zip(episodes, _texts(task, len(rows)), strict=True)]
        readings = [limits.read(row) for row in rows]
        images = self._read_images(robot, received, episodes)
        for episode, reading, own in zip(episodes, readings, prefixes, strict=True):
            episode.check_prefix(own, reading)
        for episode, reading, text in zip(episodes, readings, tasks, strict=True):
            if episode.has_ended:
                continue
            if limits.enabled and reading.unfamiliar:
                self._flag(robot, "unfamiliar_state", reading.unfamiliar)
            if limits.robot.settings.unfamiliar == "stop" and (strayed := episode.strayed(reading)):
                raise InputError(
                    f"The arm is not where it was sent ({strayed}): it was moved, or the reading has failed. "
                    "robot.unfamiliar is stop, so no action is given. If it was moved, reset the policy."
                )
            is_new = episode.chunk is None or text != episode.task
            if limits.enabled and is_new and text is not None and self._processor.tasks.is_unseen(text):
                self._flag(robot, "unseen_task", f"{text!r:.200}")
        # Nothing above has changed the episodes, so an observation that is refused leaves no trace in them.
        for episode, reading, seen, text in zip(episodes, readings, images, tasks, strict=True):
            episode.observe(reading, seen)
            episode.task = text
        self._episodes, self._robot = episodes, robot
        return states.ndim == 2, prefixes

    def _read_images(self, robot: int, received: Received, episodes: list[Controller]) -> list[tuple[Pixels, ...]]:
        """For each environment, the prepared frame of each camera."""
        if self._camera_reader is None or self._processor.vision is None:
            return [()] * (received.batch or 1)
        images = self._camera_reader.read(received.images, received.batch)
        running = [own for own, episode in zip(images, episodes, strict=True) if not episode.has_ended]
        for name, *frames in zip(self._processor.vision.names, *running, strict=True):
            if self._sampler.limits[robot].enabled and frames:
                for _ in range(count_black(np.stack(frames))):
                    self._flag(robot, "black_image", repr(name))
        return images

    def _flag(self, robot: int, kind: str, detail: str) -> None:
        intervene(self.interventions, kind, detail)
        if self._processor.robots[robot].settings.unfamiliar == "stop":
            raise InputError(f"{describe(kind, detail)} robot.unfamiliar is stop, so no action is given.")

    def _find_robot(self, states: Floats) -> int:
        """The index of the robot that these states belong to: the one chosen before, or else the one of their width."""
        robots = self._processor.robots
        allowed = range(len(robots)) if self._robot is None else [self._robot]
        fitting = [n for n in allowed if states.ndim in (1, 2) and states.shape[-1] == robots[n].state_width]
        if not fitting or states.shape[:-1] == (0,):
            widths = " or ".join(dict.fromkeys(f"({robots[n].state_width},)" for n in allowed))
            require(states.shape[-1], f'The observation has no state. Give one of the shape {widths}, as "state".')
            raise InputError(f"The observation has the shape {states.shape}, and must be {widths} or a batch of those.")
        require(len(fitting) == 1, f"Several robots have such states. Name one with reset(robot=...): {self.robots}.")
        return fitting[0]

    def _new_episodes(self, robot: int, count: int, command: Any, task: Any, seed: Any) -> list[Controller]:
        seeds = [derive_seed(int(seed), row) for row in range(count)] if np.ndim(seed) == 0 else [int(n) for n in seed]
        require(len(seeds) == count, f"There are {len(seeds)} seeds for {count} environments.")
        commands: Any = [None] * count
        if command is not None:
            commands = as_array(command, "command")
            width = self._processor.robots[robot].space.width
            valid = commands.shape in ((width,), (count, width)) and np.isfinite(commands).all()
            require(valid, f"command must be an action of {width} finite numbers, or one for each environment.")
            commands = np.broadcast_to(commands.astype(np.float64), (count, width))
        limits = self._sampler.limits[robot]
        rows = zip(seeds, _texts(task, count), commands, strict=True)
        history = self._processor.settings.history, self._processor.vision.history if self._processor.vision else 1
        return [Controller(limits, history, self.interventions, *row) for row in rows]


def check_task(policy: Policy, task: str | None) -> None:
    """Refuse now the task for which a policy of one robot would refuse its first action."""
    tasks = policy._processor.tasks  # noqa: SLF001 (As a method, this would be public.)
    tasks.ids(task, 0)
    if task is not None and policy._sampler.limits[0].enabled and tasks.is_unseen(task):  # noqa: SLF001
        policy._flag(0, "unseen_task", tasks.describe_unseen(task))  # noqa: SLF001


def warm_up(policy: Policy) -> None:
    """Load the compiled kernels now, so that the first real action does not wait for them. This resets the policy."""
    processor, reader = policy._processor, policy._camera_reader  # noqa: SLF001 (As a method, this would be public.)
    task = processor.tasks.texts[0] if processor.tasks.texts else ""
    for robot, envelope in zip(processor.robots, processor.envelopes, strict=True):
        policy.reset(robot=robot.name, task=task, command=np.nan_to_num(robot.geometry.zero_action), seed=0)
        # The middle of each column's range may be no valid state, as when some columns are a quaternion.
        state = np.add(envelope.state_low, envelope.state_high) / 2
        with unlogged(), contextlib.suppress(InputError):
            observation = {"state": state, "images": reader.grey_images() if reader else {}}
            action = policy.act(observation)
            policy.plan(observation, prefix=[action])  # Going on from a prefix has kernels of its own.
    for coder in processor.coders:
        load_forcing_kernels(coder)
    policy._sampler.load_kernels()  # noqa: SLF001
    policy.interventions.clear()
    policy.reset()


def planning_ahead(policy: Policy) -> tuple[Policy, list[Limits]]:
    """A copy of the policy for a caller that applies the lead limit at each frame, with the limits to apply."""
    own, sampler = copy.copy(policy), copy.copy(policy._sampler)  # noqa: SLF001
    limits = sampler.limits
    sampler.limits = [each.looking_ahead() for each in sampler.limits]
    own._sampler, own.interventions = sampler, Counter()  # noqa: SLF001
    own.reset()
    return own, limits


def bookmark(policy: Policy) -> Callable[[], None]:
    """A function that undoes the plans that are made from now on, for a client that may not take them."""
    episodes = list(map(copy.copy, policy._episodes))  # noqa: SLF001 (A plan replaces an episode's lists.)
    return lambda: setattr(policy, "_episodes", episodes)


def set_ended(policy: Policy, row: int, has_ended: bool) -> None:
    """Nothing is counted or refused in a row of a batch whose episode has ended. Its actions are not executed."""
    policy._episodes[row].has_ended = has_ended  # noqa: SLF001


def robot_number(policy: Policy) -> int:
    """The index of the robot that the policy is driving."""
    return policy._robot or 0  # noqa: SLF001


def is_older(policy: Policy) -> bool:
    """Whether the policy was stored before policies had an envelope. Its clients may count on how it was served."""
    return all(each.envelope is None for each in policy._processor.statistics)  # noqa: SLF001


def _texts(task: Any, count: int) -> list[str | None]:
    """The task of each of `count` environments, from one text for all or one for each."""
    texts = list(task) if isinstance(task, list | tuple) else [task] * count
    valid = len(texts) == count and all(text is None or isinstance(text, str) for text in texts)
    require(valid, "The task must be a text, or one for each environment.")
    return texts
