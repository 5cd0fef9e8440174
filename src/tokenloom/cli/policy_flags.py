"""The flags that `rollout` and `serve` share: how a policy acts, and its safety limits."""

from dataclasses import dataclass
from typing import Annotated, Any

import tyro

from tokenloom.cli.settings import settings_as_flags
from tokenloom.core.settings import assignments, to_dict
from tokenloom.robot.config import RobotConfig, changeable

LimitFlags: Any = settings_as_flags(RobotConfig, changeable(RobotConfig))
_HELP = "The safety limits of a policy. Each that is left out is as the policy's run has it."


@dataclass(frozen=True, kw_only=True)
class PolicyFlags:
    temperature: Annotated[float | None, tyro.conf.arg(aliases=["--policy.temperature"])] = None
    """The sampling temperature of a policy's action tokens. 0 is greedy decoding. Default: the policy's own."""
    samples: Annotated[int | None, tyro.conf.arg(aliases=["--policy.samples"])] = None
    """The chunks that a policy samples, to act on the mean of those that agree. Default: the policy's own number."""
    smooth: Annotated[bool | None, tyro.conf.arg(aliases=["--policy.smooth"])] = None
    """Whether a policy smooths its actions. Default: the policy's own setting."""
    robot: str | None = None
    """The name of the robot to drive, and to set the limits of, for a policy that was trained on several."""
    cameras: tuple[str, ...] = ()
    """Where observations have each camera of a policy, as CAMERA=KEY. Default: they are matched by name."""
    corrected_images: bool = False
    """The images are upright and RGB already, so skip the policy's vision.rotate, vision.flip and vision.channels."""
    limits: Annotated[LimitFlags, tyro.conf.arg(name="robot", help=_HELP)] = LimitFlags()


def load_options(flags: PolicyFlags) -> dict[str, Any]:
    """The arguments of `load` that the flags stand for."""
    options = {name: getattr(flags, name) for name in ("temperature", "samples", "smooth", "robot")}
    options["cameras"] = assignments("--cameras", flags.cameras, "wrist=observation/image_2") or None
    options["corrected_images"] = flags.corrected_images or None
    return options | {"limits": to_dict(flags.limits) or None}
