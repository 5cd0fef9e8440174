"""What a policy observes, and how that is found in the dict that a client or an environment gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.actions.inputs import as_array, depth
from tokenloom.core.errors import InputError, require
from tokenloom.robot.vision.client import find_images
from tokenloom.sources.robot.keys import STATES, first_layout

# Our own key, LeRobot's and openpi's. They are looked up directly, because a control loop does so at every frame.
_EXACT_KEYS = ("state", "observation.state", "observation/state")
# Gymnasium's goal environments, every layout in which the state of a recording is found, and LeRobot's environments.
_LAYOUTS = (("observation", "desired_goal"), *STATES, ("agent_pos",))


@dataclass(frozen=True)
class Observation:
    """All that a policy sees of the world before it samples an action chunk. It has a field for each modality."""

    robot: int
    """The index of the embodiment in `Processor.robots`."""
    states: np.ndarray
    """(frames, S): the history of the proprioceptive state, oldest first, with at most `policy.history` frames."""
    task: str | None
    images: tuple[np.ndarray, ...] = ()
    """For each camera, its history (frames, h, w, 3) of prepared frames, oldest first."""


@dataclass(frozen=True)
class Received:
    """An observation as a client gave it, or a batch of them."""

    states: np.ndarray
    """(S,) or (batch, S)."""
    task: Any
    images: dict[str, Any]
    """By key. They have not been checked."""

    @property
    def batch(self) -> int | None:
        return len(self.states) if self.states.ndim == 2 else None


def read_observation(observation: Any, sees: bool) -> Received:
    """Anything but a dict is the state. If the policy `sees`, it may also be an image, and the state may be absent."""
    images = find_images(observation) if sees else {}
    if isinstance(observation, Mapping):
        fields = {key: value for key, value in observation.items() if key not in images}
    else:
        fields = {} if images else {"state": observation}
    task = task_of(fields)
    keys = [key for key in _EXACT_KEYS if key in fields][:1]
    if images and not keys and not first_layout([key for key in fields if isinstance(key, str)], _LAYOUTS):
        image = next(iter(images.values()))
        return Received(np.empty((len(image), 0) if depth(image) > 3 else 0), task, images)
    arrays = [as_array(fields[key], "The observation") for key in keys or state_keys(fields)]
    if any(array.ndim == 1 for array in arrays):  # openpi lets DROID's gripper be a bare number beside the joints.
        arrays = [np.atleast_1d(array) for array in arrays]
    alike = all(array.ndim and array.shape[:-1] == arrays[0].shape[:-1] for array in arrays)
    require(alike, "The observation's state must be a vector, or a batch of them, under each of its keys.")
    return Received(np.concatenate(arrays, axis=-1, dtype=np.float64), task, images)


def task_of(observation: Mapping[Any, Any]) -> Any:
    return observation.get("task", observation.get("prompt"))


def state_keys(observation: Mapping[Any, Any]) -> list[str]:
    """The keys that hold the state, in the order of preference that a recording of such observations is read in."""
    if keys := first_layout([key for key in observation if isinstance(key, str)], _LAYOUTS):
        return keys
    raise InputError(
        f"The observation has the keys {', '.join(map(str, observation)) or '(none)'}, and none is clearly the state. "
        'Give it the key "state". For an environment, wrap it to do so, or choose --options that give a vector.'
    )
