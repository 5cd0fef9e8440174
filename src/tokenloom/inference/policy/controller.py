"""One environment's episode: it turns sampled chunks into the commands that a robot gets, smooth and within limits."""

from collections import Counter, deque
from collections.abc import Iterable

import numpy as np

from tokenloom.actions.geometry.paths import offsets_of
from tokenloom.actions.kernels.motion import Floats
from tokenloom.actions.smoothing import LOOK_AHEAD, smoothed_point
from tokenloom.core.errors import require
from tokenloom.inference.policy.consensus import Chunk
from tokenloom.inference.policy.interventions import intervene
from tokenloom.inference.policy.prefix import locate_prefix
from tokenloom.inference.policy.progress import MAX_DELAY, ProgressEstimator
from tokenloom.robot.observation import Observation
from tokenloom.robot.safety import Limits, Reading
from tokenloom.robot.vision.resize import Pixels

_STOPPED = 2.5  # A robot has nearly stopped if its last commands span fewer grid units than this.
_WAITING_FRAMES = range(8, 150)  # Before these a robot may still be gathering speed. After them it means to stay.


class Controller:
    """It trusts the measured pose over its own memory, since a client may stop, skip or reset without saying so."""

    def __init__(
        self,
        limits: Limits,
        history: tuple[int, int],
        counts: Counter[str],
        seed: int,
        task: str | None,
        command: Floats | None,
    ) -> None:
        """`history` is how many states the policy sees, and how many frames of each camera."""
        self._limits, self._robot, self._counts = limits, limits.robot, counts
        self.has_ended = False
        """Whether the episode only waits for the rest of its batch, so that its commands are not executed."""
        self.seed, self.task = seed, task
        self.command = command
        """The command that `reset` was given."""
        self.chunk: Chunk | None = None
        self.chunk_count = 0
        """The chunks so far. With `seed`, it seeds the next one."""
        self.executed = 0
        """The frames of the chunk that count as executed."""
        self.is_guess = False
        """Whether that count is only what is expected, because the client was given more frames at once."""
        self.is_stale = False
        """Whether the arm has strayed from the chunk."""
        self._states: deque[Floats] = deque(maxlen=history[0])
        self._images: deque[tuple[Pixels, ...]] = deque(maxlen=history[1])
        self._seen = 0  # The observations since the chunk was planned.
        self._is_blind = False  # Whether the latest observation was a failed reading.
        self._before: list[Floats] = []  # The last two commands before the chunk, as its decoding began from them.
        self._earlier: list[Floats] = []  # The last MAX_DELAY of those, as they were executed.
        self._pressing = np.zeros(len(limits.steps))  # For each cell, the direction in which the arm is blocked, or 0.
        self._commands: list[Floats] = []  # Those of the chunk, as far as they have been asked for.
        self._observed_at = 0  # How many of those came before the latest observation.
        self._home: Floats | None = None  # The state that the episode began in, until the robot has left it.
        self._earlier_frames = 0  # The frames that have been executed since then, before the present chunk.
        self._last_executed: Floats | None = None  # The command before the chunk, if that is no guess.
        self._is_at_rest = True  # Whether the chunk begins from the pose, and not from a command.
        self._smoothed: dict[int, Floats] = {}  # The last two points of the smoothed path, by the frame that follows.
        self._pose: Floats | None = None  # The latest, as a point.
        self._planned_pose: Floats | None = None  # The one that the chunk began at.
        self._progress = ProgressEstimator(limits)

    @property
    def given(self) -> int:
        """The frames of the chunk that the client has been given."""
        return len(self._commands)

    @property
    def needs_chunk(self) -> bool:
        """Whether there is no chunk to go on with frame by frame. One that was given whole was limited unseen."""
        return self.chunk is None or self.is_stale or self.is_guess

    @property
    def is_waiting(self) -> bool:
        """Whether the robot should have left its start pose by now, and has not."""
        return self._home is not None and not self.is_stale and self._earlier_frames + self.executed in _WAITING_FRAMES

    @property
    def has_stopped(self) -> bool:
        """Whether the last few commands before the next chunk have gone nearly nowhere."""
        if self.chunk is None or self.is_stale:
            return False
        geometry = self._robot.geometry
        recent = np.array((self._earlier + self._commands[: self.executed])[-MAX_DELAY:])
        path = geometry.path(recent, offsets_of([len(recent)]), geometry.origin[None])
        return bool((np.ptp(geometry.between(path[:1], path), axis=0) < _STOPPED * geometry.grid).all())

    def strayed(self, reading: Reading) -> str:
        """Names the columns in which a new pose lies beyond the last one, and beyond every command since then."""
        if self.chunk is None or reading.pose is None or self._pose is None:
            return ""
        sent = np.array([self._command_at(self._observed_at - 1), *self._commands[self._observed_at :]])
        expected = np.concatenate([self._pose, self._robot.points(sent)])
        return self._names(self._limits.strayed_cells(reading.pose, expected))

    def observe(self, reading: Reading, images: tuple[Pixels, ...]) -> None:
        self._seen += 1
        strayed = self.strayed(reading)
        self._is_blind = reading.has_failed(bool(strayed))
        if self._is_blind:
            self._intervene("implausible_state", str(reading.unfamiliar))
            if self._states:
                return
        elif strayed:
            self._intervene("restart", strayed)
            self.is_stale = True
            self._states.clear()
            self._images.clear()
        if not self._states:
            self._home, self._earlier_frames = reading.state, -self.executed
        elif self._home is not None and self._limits.has_left(self._home, reading.state):
            self._home = None
        self._states.append(reading.state)
        self._images.append(images)
        self._pose, self._observed_at = reading.pose, 0 if self.is_guess else self.given

    def report_executed(self, executed: int, smooth: bool) -> None:
        """The client has said how many frames it executed."""
        if self.chunk is None:
            return
        while self.executed < executed:
            self.take(smooth)
        self.executed, self.is_guess = executed, False

    def report_prefix(self, prefix: Floats) -> None:
        """A prefix that was cut from the last chunk tells how many frames came before it."""
        if self.is_guess and (place := self._locate(prefix)) is not None:
            self.executed, self.is_guess = place, False

    def check_prefix(self, prefix: Floats, reading: Reading) -> None:
        """Refuse a foreign prefix that lies far from the pose, or, in a column without one, outside the range."""
        limits = self._limits
        if not limits.enabled or not len(prefix) or self._locate(prefix) is not None:
            return
        advice = "Give the actions that the robot is about to execute, in the units of the data."
        for point in self._robot.points(prefix)[:, None]:
            _, outside = limits.within_range(point)
            if reading.pose is not None:
                _, far = limits.within(point, reading.pose, -limits.leads[-1], limits.leads[-1])
                require(not len(far), f"The prefix lies too far from the measured pose ({self._names(far)}). {advice}")
                outside = outside[~self._robot.measured_cells[outside]]  # An arm may stand outside the range.
            require(
                not len(outside), f"The prefix lies outside the demonstrated range ({self._names(outside)}). {advice}"
            )

    def _locate(self, prefix: Floats) -> int | None:
        given = np.reshape(self._commands, (-1, prefix.shape[1]))
        return locate_prefix(given.clip(*self._robot.limits), prefix.clip(*self._robot.limits), self.executed)

    def next_start(self, number: int) -> tuple[Observation, list[Floats]]:
        """What the next chunk of the robot with this index depends on, and the last two executed commands."""
        robot = self._robot
        is_known = self.executed and not self.needs_chunk
        self._last_executed = self._commands[self.executed - 1] if is_known else None
        if self.chunk is None:
            rest = robot.at_rest(self._states[0], self.command)
            return self._observation(number), [
                rest if self.command is None else robot.with_levels(rest, self.command)
            ] * 2
        if self.is_stale:
            last = self._command_at(self.executed - 1)
            return self._observation(number), [robot.holding(robot.with_pose(last, self._states[-1]))] * 2
        executed = self._estimate_executed() if self.is_guess else self.executed
        self.executed, self.is_guess = executed, False
        # Observations from before the last chunk are history only if every frame since then was observed.
        observation = self._observation(number, 0 if self._seen == executed else -self._seen)
        return observation, [self._near_pose(self._command_at(frame)) for frame in (executed - 2, executed - 1)]

    def begin(self, chunk: Chunk, before: list[Floats], prefix: Floats) -> None:
        """Go on with a chunk that was sampled from `next_start`. Its `prefix` (K, D) is not smoothed or limited."""
        self._earlier_frames += self.executed
        goes_on = self.chunk is not None and not self.is_stale
        earlier = self._earlier + self._commands[: self.executed] if goes_on else before[-1:] * MAX_DELAY
        self._earlier = earlier[-MAX_DELAY:]
        if self._pose is not None and not self._is_blind:
            self._pressing = self._limits.pressing(self._planned_pose if goes_on else None, self._pose, before[-1])
        self._is_at_rest = self.is_stale or (self.chunk is None and self.command is None)
        self.chunk, self._before, self._commands, self._planned_pose = chunk, before, list(prefix), self._pose
        self.chunk_count += 1
        self.executed = 0
        self._seen = 0
        self._observed_at = 0
        self.is_guess, self.is_stale, self._smoothed = False, False, {}
        if len(prefix):
            geometry = self._robot.geometry
            rows = np.array(before + self._commands)
            self._smoothed = {len(prefix): geometry.path(rows, offsets_of([len(rows)]), geometry.origin[None])[-2:]}

    def take(self, smooth: bool) -> Floats:
        """The chunk's next command. Past the chunk's end, that holds the robot still."""
        assert self.chunk
        while (frame := len(self._commands)) <= self.executed:
            if frame >= self.chunk.horizon:
                command = self._robot.holding(self._commands[-1])
            elif self._is_blind:
                command = self._limited(self._robot.holding(self._command_at(frame - 1)), frame)
            else:
                wanted = self._smooth(self.chunk, frame) if smooth else self.chunk.frames(frame + 1)[-1]
                command = self._limited(wanted, frame)
            self._commands.append(command)
        self.executed += 1
        return self._commands[self.executed - 1].clip(*self._robot.limits)

    def _observation(self, number: int, first: int = 0) -> Observation:
        images = tuple(np.array(frames[first:]) for frames in zip(*self._images, strict=True))
        return Observation(number, np.array(self._states)[first:], self.task, images)

    def _command_at(self, frame: int) -> Floats:
        """The command of a frame of the chunk. Frames -2 and -1 are those before it."""
        return self._before[frame] if frame < 0 else self._commands[frame]

    def _smooth(self, chunk: Chunk, frame: int) -> Floats:
        geometry = self._robot.geometry
        # The robot is waiting for the first actions, so few frames are decoded only to smooth them.
        ahead = min(max(frame + 1, chunk.eager - frame - 1), LOOK_AHEAD)
        rows = np.array(self._before + chunk.frames(min(chunk.horizon, frame + 1 + ahead)))
        path = geometry.path(rows, offsets_of([len(rows)]), geometry.origin[None])
        before = self._smoothed.get(frame, path[frame : frame + 2])
        point = smoothed_point(geometry, before, path[frame + 2 :])
        self._smoothed = {frame + 1: np.concatenate([before[1:], point])}
        return geometry.actions(point, offsets_of([1]), before[1:])[0]

    def _limited(self, command: Floats, frame: int) -> Floats:
        """Apply each limit in turn. Where they conflict, the later one wins.

        So an arm that stands outside the demonstrated range is led back into it at the demonstrated speed, not thrown.
        """
        robot = self._robot
        command = self._within_envelope(command, frame) if self._limits.enabled else command
        clipped = command.clip(*robot.limits)
        if columns := np.flatnonzero(np.abs(clipped - command) > 0).tolist():
            self._intervene("low_high", ", ".join(map(robot.column_name, columns)))
        # A clipped level is no level any more, so that is remembered as it was meant, and clipped on its way out.
        return np.where(robot.level_columns, command, clipped)

    def _within_envelope(self, command: Floats, frame: int) -> Floats:
        limits, robot = self._limits, self._robot
        if outward := limits.outward_columns(command, self._states[-1]):
            self._intervene("range", ", ".join(map(robot.column_name, outward)))
            command = command.copy()
            command[outward] = 0
        wanted, last = np.split(robot.points(np.array([command, self._command_at(frame - 1)])), 2)
        point = self._counted("range", *limits.within_range(wanted))
        # From rest, the first command leads the pose at once, as it did in the demonstrations.
        steps = limits.steps
        if frame == 0 and self._is_at_rest and not robot.settings.max_step:
            steps = np.where(robot.measured_cells, np.inf, steps)
        point = self._counted("step", *limits.within(point, last, -steps, steps))
        if self._pose is not None and not self._is_blind:
            lead = limits.leads[min(frame - self._observed_at, len(limits.leads) - 1)]
            # A chunk's later frames may lead further, as the arm will have moved on, unless it is seen to be blocked.
            below, above = (np.where(self._pressing == sign, limits.leads[0], lead) for sign in (-1, 1))
            point = self._counted("lead", *limits.within(point, self._pose, -below, above))
            sent = self._commands[frame - 1] if frame else self._last_executed
            # A step that the user set beats a demonstrated lead, so a blocked joint's command falls back gradually.
            if robot.settings.max_step and not robot.settings.max_lead and sent is not None:
                point = self._counted("step", *limits.within(point, robot.points(sent[None]), -steps, steps))
        return command if np.array_equal(point, wanted) else robot.command(point)

    def _near_pose(self, command: Floats) -> Floats:
        """A past command, moved to within the lead of the present pose, so that a blocked arm winds nothing up."""
        if self._pose is None or self._is_blind:
            return command
        lead = self._limits.leads[0]
        point, cells = self._limits.within(self._robot.points(command[None]), self._pose, -lead, lead)
        return self._robot.command(point) if len(cells) else command

    def _estimate_executed(self) -> int:
        if self._is_blind or self._pose is None or self._planned_pose is None:
            return self.executed
        commands = self._robot.points(np.array(self._earlier + self._commands))
        executed = self._progress.executed(self._planned_pose, commands, self._pose, self.executed)
        if executed != self.executed:
            self._intervene("executed", f"{executed} frames, not {self.executed},")
        return executed

    def _counted(self, kind: str, point: Floats, cells: Iterable[int]) -> Floats:
        if names := self._names(cells):
            self._intervene(kind, names)
        return point

    def _intervene(self, kind: str, detail: str) -> None:
        if not self.has_ended:
            intervene(self._counts, kind, detail)

    def _names(self, cells: Iterable[int]) -> str:
        return ", ".join(self._robot.column_name(self._robot.geometry.cell_columns[cell]) for cell in cells)
