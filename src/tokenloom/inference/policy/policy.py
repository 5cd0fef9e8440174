"""A trained policy, in closed loop with one robot or a batch of them."""

import contextlib
import secrets
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenloom.actions.inputs import as_array, start
from tokenloom.actions.motion import Floats
from tokenloom.core.errors import InputError, require, require_integer, suggest
from tokenloom.core.seeds import derive_seed
from tokenloom.inference.policy.action_sampler import Plan, Planner, Request
from tokenloom.models.policy import PolicyNetwork
from tokenloom.robot.processor import Processor

_STATE_KEYS = ("state", "observation.state", "observation/state")
_TASK_KEYS = ("task", "prompt")


@dataclass
class _Episode:
    """What the policy remembers of one environment."""

    seed: int
    task: str | None
    command: Floats | None
    history: deque[Floats]
    commands: list[Floats] = field(default_factory=list)  # The last two that were executed.
    plan: Plan | None = None
    plans: int = 0
    taken: int = 0  # The frames of the plan that count as executed.
    watched: int = 0  # The observations since it was made.


class Policy:
    """What `load` returns for robot data. It sees states and a task's text, and gives actions in stored units.

    An observation is a state (S,), a batch of them (N, S), or a dict with "state" and perhaps "task".
    Actions have the same leading axis. A batch keeps its size until the next `reset`.
    """

    def __init__(self, network: PolicyNetwork, processor: Processor) -> None:
        self._planner, self._processor = Planner(network, processor), processor
        self.horizon: int = processor.codec.horizon
        """Frames in a chunk."""
        self.execute: int = processor.settings.execute or 1
        """Frames that `act` takes from a chunk before it plans again."""
        self.temperature: float = processor.settings.temperature or 0.0
        self.reset()

    @property
    def robots(self) -> list[str]:
        """The names of those that it was trained on."""
        return [robot.name for robot in self._processor.robots]

    def reset(
        self,
        *,
        command: Any = None,
        task: str | Sequence[str] | None = None,
        robot: str | None = None,
        seed: int | Sequence[int] | None = None,
        rows: Sequence[int] | None = None,
    ) -> None:
        """Begin an episode, or with `rows` only in those environments of the batch.

        `command` is where absolute actions start from, if no state columns say so. It, `task` and
        `seed` are one for all, or one for each. `robot` is needed where several have equally wide states.
        """
        require(robot in (None, *self.robots), f"There is no robot {robot!r}. {suggest(str(robot), self.robots)}")
        whole = seed is None or all(isinstance(each, int | np.integer) for each in np.array(seed, object).flat)
        require(whole, "seed must be an integer, or one for each environment.")
        options = command, task, secrets.randbits(63) if seed is None else seed
        if rows is None:
            self._options, self._robot = options, None if robot is None else self.robots.index(robot)
            self._episodes: list[_Episode] = []
            return
        require(all(0 <= row < len(self._episodes) for row in rows), f"The batch has {len(self._episodes)} rows.")
        for row, episode in zip(rows, self._begin(len(rows), *options), strict=True):
            episode.task = self._episodes[row].task if task is None else episode.task
            episode.command = self._episodes[row].command if command is None else episode.command
            self._episodes[row] = episode

    def act(self, observation: Any) -> Floats:
        """The next action. Call it once for each frame; it plans when the last chunk's share is used up."""
        batched = self._see(observation)
        self._replan([e for e in self._episodes if e.plan is None or e.taken >= self.execute])
        return self._take(batched)

    def plan(self, observation: Any, executed: int | None = None) -> Floats:
        """A whole chunk (horizon, D). It goes on from the first `executed` frames of the last: by default `execute`."""
        frames = list(self.stream(observation, executed))
        for episode in self._episodes:
            episode.taken = self.execute
        return np.stack(frames, axis=-2)

    def stream(self, observation: Any, executed: int | None = None) -> Iterator[Floats]:
        """The frames of a chunk, each as soon as it is known. Those that are taken from it count as executed."""
        if executed is not None:
            require_integer("executed", executed, 0)
            require(executed <= self.horizon, f"executed cannot exceed the horizon, {self.horizon}.")
        batched = self._see(observation)
        for episode in self._episodes:
            episode.taken = episode.taken if executed is None else executed
        self._replan(self._episodes)
        return self._frames(self._episodes[0].plan, batched)

    def observe(self, observation: Any) -> None:
        """Show a frame between two calls of `plan` or `stream`. Without these, each chunk sees no history."""
        self._see(observation)

    def _warm_up(self) -> None:
        """Load the compiled code now, so that the first real action does not wait for it."""
        for robot in self._processor.robots:
            self.reset(robot=robot.name, task="", command=np.nan_to_num(robot.still), seed=0)
            with contextlib.suppress(InputError):  # Zeros may be no sound state, as where they spell a quaternion.
                self.act(np.zeros(robot.state_width))
        self.reset()

    def _frames(self, plan: Plan | None, batched: bool) -> Iterator[Floats]:
        for _ in range(self.horizon):
            current = self._episodes and self._episodes[0].plan is plan and all(e.plan for e in self._episodes)
            require(current, "This stream is out of date: the policy has been reset, or has planned again.")
            yield self._take(batched)

    def _take(self, batched: bool) -> Floats:
        require(all(e.taken < self.horizon for e in self._episodes), "All frames of this chunk have been taken.")
        actions = np.array([e.plan.frames(e.taken + 1)[-1] for e in self._episodes if e.plan])
        for episode in self._episodes:
            episode.taken += 1
        return actions if batched else actions[0]

    def _replan(self, episodes: list[_Episode]) -> None:
        if not episodes:
            return
        number = self._robot or 0
        robot, commands, histories = self._processor.robots[number], [], []
        for e in episodes:
            before = e.commands or [robot.at_rest(e.history[0], e.command)] * 2
            commands.append([*before, *(e.plan.frames(e.taken) if e.plan else ())][-2:])
            # Observations from before the last chunk are history only if every frame since was seen.
            history = np.array(e.history)
            histories.append(history if e.watched == e.taken else history[-e.watched :])
        context = robot.context(np.array(commands), np.array([history[-1] for history in histories]))
        state = start(robot.geometry, len(episodes), context, "Environment {}".format)
        requests = [
            Request(number, e.task, history, state.row(row), np.random.default_rng(derive_seed(e.seed, e.plans)))
            for row, (e, history) in enumerate(zip(episodes, histories, strict=True))
        ]
        require(0 <= self.temperature < np.inf, f"temperature must be 0 or more, not {self.temperature}.")
        for e, last, plan in zip(episodes, commands, self._planner.plan(requests, self.temperature), strict=True):
            e.commands, e.plan, e.plans, e.taken, e.watched = last, plan, e.plans + 1, 0, 0

    def _see(self, observation: Any) -> bool:
        """Check an observation and remember it. Returns whether it is a batch."""
        require(1 <= self.execute <= self.horizon, f"execute must be between 1 and {self.horizon}.")
        task = None
        if isinstance(observation, Mapping):
            keys = [key for key in _STATE_KEYS if key in observation]
            require(keys, f'The observation has no "state". Its keys: {", ".join(map(str, observation)) or "none"}.')
            task = next((observation[key] for key in _TASK_KEYS if key in observation), None)
            observation = observation[keys[0]]
        states = as_array(observation, "The observation").astype(np.float64)
        robot = self._find_robot(states)
        if not np.isfinite(states).all():
            place = np.argwhere(~np.isfinite(states))[0].tolist()
            raise InputError(f"The observation is not finite: entry {place} is {states[tuple(place)]}.")
        rows, self._robot = np.atleast_2d(states), robot
        episodes = self._episodes or self._begin(len(rows), *self._options)
        require(
            len(rows) == len(episodes), f"The batch had {len(episodes)} rows, and now {len(rows)}. Call reset() first."
        )
        for episode, row, text in zip(episodes, rows, _texts(task, len(rows)), strict=True):
            episode.history.append(row)
            episode.task, episode.watched = episode.task if text is None else text, episode.watched + 1
        self._episodes = episodes
        return states.ndim == 2

    def _find_robot(self, states: Floats) -> int:
        robots = self._processor.robots
        allowed = range(len(robots)) if self._robot is None else [self._robot]
        fitting = [n for n in allowed if states.ndim in (1, 2) and states.shape[-1] == robots[n].state_width]
        if not fitting or states.shape[:-1] == (0,):
            widths = " or ".join(dict.fromkeys(f"({robots[n].state_width},)" for n in allowed))
            raise InputError(
                f"The observation has the shape {states.shape}, and must be {widths}, or a batch of those."
            )
        require(len(fitting) == 1, f"Several robots have such states. Name one with reset(robot=...): {self.robots}.")
        return fitting[0]

    def _begin(self, count: int, command: Any, task: Any, seed: Any) -> list[_Episode]:
        seeds = [derive_seed(int(seed), row) for row in range(count)] if np.ndim(seed) == 0 else [int(n) for n in seed]
        require(len(seeds) == count, f"There are {len(seeds)} seeds for {count} environments.")
        commands: Any = [None] * count
        if command is not None:
            commands, width = as_array(command, "command"), self._processor.robots[self._robot or 0].space.width
            sound = commands.shape in ((width,), (count, width)) and np.isfinite(commands).all()
            require(sound, f"command must be an action of {width} finite numbers, or one for each environment.")
            commands = np.broadcast_to(commands.astype(np.float64), (count, width))
        history = self._processor.settings.history
        return [
            _Episode(*each, deque(maxlen=history)) for each in zip(seeds, _texts(task, count), commands, strict=True)
        ]


def _texts(task: Any, count: int) -> list[str | None]:
    texts = list(task) if isinstance(task, list | tuple) else [task] * count
    sound = len(texts) == count and all(text is None or isinstance(text, str) for text in texts)
    require(sound, "The task must be a text, or one for each environment.")
    return texts
