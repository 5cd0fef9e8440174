"""A schedule is a pure function from the step to a factor on the learning rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, get_args

from tokenloom.core.errors import require, require_integer, suggest
from tokenloom.core.resume_rules import fixed

Phase = Literal["warmup", "stable", "decay", "done"]


class ScheduleKind(StrEnum):
    """The schedules. Each member is also its name as a string."""

    WARMUP_STABLE_DECAY = "warmup_stable_decay"
    COSINE = "cosine"
    COSINE_WITH_WARMUP = "cosine_with_warmup"
    COSINE_WITH_RESTARTS = "cosine_with_restarts"
    POLYNOMIAL_WITH_WARMUP = "polynomial_with_warmup"
    LINEAR_WITH_WARMUP = "linear_with_warmup"
    CONSTANT_WITH_WARMUP = "constant_with_warmup"
    INVERSE_SQRT = "inverse_sqrt"


if TYPE_CHECKING:  # A type checker cannot follow a Literal that is built at run time.
    Kind = str
else:
    Kind = Literal[tuple(kind.value for kind in ScheduleKind)]

_DEFAULT_DECAY = 0.3
_ENDLESS = ("constant_with_warmup", "inverse_sqrt")  # These do not depend on the length of the run.
# Each falls from 1 to 0 as its argument goes from 0 to 1.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "1-sqrt": lambda x: 1 - math.sqrt(x),
}
_USED_BY = {
    "cycles": ("cosine", "cosine_with_warmup", "cosine_with_restarts"),
    "power": ("polynomial_with_warmup",),
    "stable_steps": ("warmup_stable_decay",),
    "decay_steps": ("warmup_stable_decay",),
    "decay_share": ("warmup_stable_decay",),
    "decay": ("warmup_stable_decay",),
}


@dataclass(frozen=True)
class ScheduleConfig:
    """The learning-rate schedule. A length is a number of steps, or a fraction of the run."""

    kind: Kind = fixed("warmup_stable_decay")
    """The learning-rate schedule. Only warmup_stable_decay (WSD) lets a finished run be made longer."""
    warmup_steps: int | float | None = fixed(None, automatic=True)
    """The length of the learning-rate warmup, in steps or as a fraction of the run. Default: chosen from the size of
    the model, and none for cosine."""
    min_lr_ratio: float = fixed(0.01)
    """The minimum learning rate, as a fraction of the peak rate."""
    cycles: float | None = fixed(None)
    """The waves of a cosine schedule (default: half a wave), or the descents of cosine_with_restarts (default: 4)."""
    power: float | None = fixed(None)
    """The exponent of the polynomial schedule. Default: 1."""
    stable_steps: int | float | None = fixed(None)
    """The length of the constant phase of warmup_stable_decay. Default: all that the other phases leave."""
    decay_steps: int | float | None = fixed(None)
    """The length of the decay phase of warmup_stable_decay. Default: the rest after schedule.stable_steps, or
    schedule.decay_share of the run."""
    decay: Literal["linear", "cosine", "1-sqrt"] | None = fixed(None)
    """The shape of the decay phase of warmup_stable_decay. Default: linear."""
    start_at_zero: bool = fixed(False)
    """Start the warmup at a learning rate of zero, as transformers does, instead of at the first increment."""
    clip_floor: bool = fixed(False)
    """Cut the schedule off at schedule.min_lr_ratio, instead of rescaling it to end there."""
    decay_share: float | None = fixed(None, automatic=True)
    """The share of the run that warmup_stable_decay decays over, unless the length of a phase is given. A long warmup
    shortens it. Default: 0.3, or that of the tuned recipe."""

    def __post_init__(self) -> None:
        kinds = get_args(Kind)
        require(self.kind in kinds, f"There is no schedule {self.kind!r}. {suggest(str(self.kind), kinds)}")
        for name, users in _USED_BY.items():
            unused = getattr(self, name) is not None and self.kind not in users
            require(not unused, f"schedule.{name} has no effect on {self.kind}, only on {', '.join(users)}.")
        for name in ("warmup_steps", "stable_steps", "decay_steps"):
            length = getattr(self, name)
            if length is not None and not (isinstance(length, float) and 0 <= length <= 1):
                require_integer(f"schedule.{name}, unless a fraction of the run,", length, 0)
        require(0 <= self.min_lr_ratio <= 1, "schedule.min_lr_ratio must be between 0 and 1.")
        require(self.decay_share is None or 0 < self.decay_share <= 1, "schedule.decay_share must be in (0, 1].")
        require(self.power is None or self.power > 0, "schedule.power must be above 0.")
        require(self.cycles is None or self.cycles > 0, "schedule.cycles must be above 0.")
        if self.kind == "cosine_with_restarts":
            require((self.cycles or 0) % 1 == 0, "schedule.cycles counts descents, and must be whole.")
        require(self.decay in (None, *_DECAYS), f"schedule.decay must be one of {', '.join(_DECAYS)}.")


@dataclass(frozen=True)
class Schedule:
    """A schedule for a run of a given length, or of none for an endless kind.

    `step` counts the updates already made, so the first is step 0.
    """

    config: ScheduleConfig
    total_steps: int | None

    def __post_init__(self) -> None:
        if self.total_steps is None:
            require(self.config.kind in _ENDLESS, f"{self.config.kind} needs total_steps.")
            require(not isinstance(self.config.warmup_steps, float), "A fraction needs total_steps.")
            return
        require_integer("total_steps", self.total_steps)
        require(
            self.warmup <= self.decay_start <= self.decay_end <= self.total_steps,
            f"The schedule's phases do not fit in a run of {self.total_steps} steps. "
            f"Shorten the warm-up ({self.warmup} steps), stable_steps or decay_steps, or train for longer.",
        )

    @cached_property
    def warmup(self) -> int:
        return self._steps(self.config.warmup_steps or 0)

    @cached_property
    def decay_start(self) -> int:
        config, total = self.config, self.total_steps or 0
        if config.kind != "warmup_stable_decay":
            return self.warmup
        if config.stable_steps is not None:
            return self.warmup + self._steps(config.stable_steps)
        if config.decay_steps is None:  # A long warmup shortens the default decay.
            return max(self.warmup, total - self._steps(float(config.decay_share or _DEFAULT_DECAY)))
        return total - self._steps(config.decay_steps)

    @cached_property
    def decay_end(self) -> int:
        if self.config.decay_steps is None:
            return self.total_steps or 0
        return self.decay_start + self._steps(self.config.decay_steps)

    def phase(self, step: int) -> Phase:
        if step < self.warmup:
            return "warmup"
        if self.total_steps is not None and step >= self.decay_end:
            return "done"
        return "stable" if step < self.decay_start or self.config.kind == "constant_with_warmup" else "decay"

    def phases(self) -> list[tuple[Phase, int, int]]:
        """Each phase of a run of known length, with the number of steps taken before and after it."""
        edges = sorted({0, self.warmup, self.decay_start, self.decay_end, self.total_steps or 0})
        return [(self.phase(first), first, last) for first, last in pairwise(edges)]

    def __call__(self, step: int) -> float:
        """The factor on the peak rate for this update."""
        config, floor = self.config, self.config.min_lr_ratio
        if step < self.warmup:
            return (step if config.start_at_zero else step + 1) / self.warmup
        if step < self.decay_start or config.kind == "constant_with_warmup":
            return 1.0
        if config.kind == "inverse_sqrt":
            timescale = self.warmup or 10_000
            return max(floor, math.sqrt(timescale / (step - self.warmup + timescale)))
        height = self._decay(step - self.decay_start, self.decay_end - self.decay_start)
        return max(floor, height) if config.clip_floor else floor + (1 - floor) * height

    def _decay(self, done: int, length: int) -> float:
        """The height of the curve, from 1 to 0. After `length` steps it keeps its final value."""
        config = self.config
        progress = done / length if done < length else 1.0
        if config.kind == "cosine_with_restarts":
            # In integers, because cycles * progress % 1 can round to just short of a restart.
            within = done * int(config.cycles or 4) % length / length if done < length else 1.0
            return _DECAYS["cosine"](within)
        if config.kind in ("cosine", "cosine_with_warmup"):
            return _DECAYS["cosine"](2 * (config.cycles or 0.5) * progress)
        return _DECAYS[config.decay or "linear"](progress) ** (config.power or 1)

    def _steps(self, length: int | float) -> int:
        # Rounded down, so that fractions which add up to 1 always fit. 1e-9 keeps 0.29 * 100 at 29.
        return int(length * (self.total_steps or 0) + 1e-9) if isinstance(length, float) else length
