"""A schedule as a `torch.optim.lr_scheduler.LRScheduler`, for a loop of your own."""

import weakref
from functools import partial
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tokenloom.core.errors import require
from tokenloom.schedules.curves import Phase, Schedule, ScheduleConfig, ScheduleKind

_VERSION = 1


class Scheduler(LRScheduler):
    """Scales each parameter group's own rate by a function of the step. Call `step` after each update."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule) -> None:
        self.schedule = schedule
        super().__init__(optimizer)
        # Loading the optimizer overwrites its rates, so they are set again, whichever is loaded last.
        optimizer.register_load_state_dict_post_hook(partial(_reapply, weakref.ref(self)))

    @property
    def phase(self) -> Phase:
        """The phase of the next update: "warmup", "stable", "decay" or "done"."""
        return self.schedule.phase(self.last_epoch)

    def get_lr(self) -> list[float | torch.Tensor]:
        added = self.optimizer.param_groups[len(self.base_lrs) :]  # `add_param_group` may have added some.
        self.base_lrs += [group.setdefault("initial_lr", float(group["lr"])) for group in added]
        return [peak * self.schedule(self.last_epoch) for peak in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """JSON values: the step and the peak rates. The curve is always that of the constructor."""
        return {"version": _VERSION, "step": self.last_epoch, "peak_rates": [float(lr) for lr in self.base_lrs]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require(state_dict.get("version") == _VERSION, "This is not a scheduler state that this tokenloom can read.")
        peaks = list(state_dict["peak_rates"])
        groups = len(self.optimizer.param_groups)
        require(len(peaks) == groups, f"The state has {len(peaks)} parameter groups, and the optimizer {groups}.")
        self.last_epoch, self.base_lrs = state_dict["step"], peaks
        self._apply()

    def _apply(self) -> None:
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            # A rate that is a tensor may be captured in a graph, so it is changed in place.
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], torch.Tensor) else rate


def _reapply(reference: weakref.ref[Scheduler], _: Optimizer) -> None:
    if scheduler := reference():  # A scheduler that was garbage-collected must not set the rates.
        scheduler._apply()  # noqa: SLF001 (A hook must not hold a bound method.)


def get_scheduler(
    kind: str | ScheduleKind,
    optimizer: Optimizer,
    warmup_steps: int | float | None = None,
    total_steps: int | None = None,
    *,
    min_lr_ratio: float = 0.01,
    cycles: float | None = None,
    power: float | None = None,
    stable_steps: int | float | None = None,
    decay_steps: int | float | None = None,
    decay: Literal["linear", "cosine", "1-sqrt"] | None = None,
    start_at_zero: bool = False,
    clip_floor: bool = False,
) -> Scheduler:
    """A scheduler of the named kind. A length that is a float is a fraction of `total_steps`.

    Every kind works from `warmup_steps` and `total_steps` alone, and "cosine" without the former.
    The options are those of the `[schedule]` settings. One that the kind does not use is refused.
    """
    shape = (min_lr_ratio, cycles, power, stable_steps, decay_steps, decay, start_at_zero, clip_floor)
    config = ScheduleConfig(str(kind), warmup_steps, *shape)
    require(warmup_steps is not None or kind == "cosine", f"{kind} needs warmup_steps, which may be 0.")
    return Scheduler(optimizer, Schedule(config, total_steps))
