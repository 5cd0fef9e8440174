"""Whether a setting may change when a run is resumed. Each field of the settings declares that with its default:

    seed: int = fixed(0)

`automatic=True` marks a setting that is chosen when the user leaves it out. The choice is stored, and a later
launch that leaves the setting out keeps it.
"""

import dataclasses
import enum
import typing
from typing import Any, TypeVar

T = TypeVar("T")


class OnResume(enum.Enum):
    PER_LAUNCH = "not stored"
    """It belongs to one launch, such as the number of workers."""
    FREE = "may change"
    """It cannot change the weights of the steps that are already taken."""
    BY_CONTENT = "same content"
    """It names something, such as a file. The name may change, and the content is compared instead."""
    FIXED = "fixed"
    """It changes the weights. A resume refuses a new value, but a branch or --init takes one."""
    PERMANENT = "permanent"
    """It gives the weights their shape or their meaning, so no run that starts from them may change it."""

    def field(self, default: T, automatic: bool = False) -> T:
        """A dataclass field with this rule. Like `dataclasses.field`, it is typed as its default."""
        return dataclasses.field(default=default, metadata={"on_resume": self, "automatic": automatic})


per_launch = OnResume.PER_LAUNCH.field
free = OnResume.FREE.field
by_content = OnResume.BY_CONTENT.field
fixed = OnResume.FIXED.field
permanent = OnResume.PERMANENT.field


def on_resume(settings: type, key: str) -> OnResume:
    """The rule of a setting of the dataclass `settings`, by its dotted key."""
    return _metadata(settings, key)["on_resume"]


def is_automatic(settings: type, key: str) -> bool:
    return _metadata(settings, key)["automatic"]


def _metadata(settings: Any, key: str) -> typing.Mapping[str, Any]:
    name, _, rest = key.partition(".")
    field = next(field for field in dataclasses.fields(settings) if field.name == name)
    return field.metadata or _metadata(field.type, rest)
