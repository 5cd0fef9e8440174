"""What a policy observes, and how that is found in the dict that a client or an environment gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.actions.inputs import as_array
from tokenloom.core.errors import InputError
from tokenloom.sources.robot.keys import STATES, first_layout

# Our own key, LeRobot's and openpi's. They are looked up directly, because a control loop does so at every frame.
_EXACT_KEYS = ("state", "observation.state", "observation/state")
# Gymnasium's goal environments, and then every layout in which the state of a recording is found.
_LAYOUTS = (("observation", "desired_goal"), *STATES)


@dataclass(frozen=True)
class Observation:
    """All that a policy sees of the world before it samples an action chunk. It has a field for each modality."""

    robot: int
    """The index of the embodiment in `Processor.robots`."""
    states: np.ndarray
    """(frames, S): the history of the proprioceptive state, oldest first, with at most `policy.history` frames."""
    task: str | None


def read_observation(observation: Any) -> tuple[list[np.ndarray], Any]:
    """The arrays that make up a client's state, in order, and the task if any. Anything but a dict is the state."""
    fields = observation if isinstance(observation, Mapping) else {"state": observation}
    exact = [key for key in _EXACT_KEYS if key in fields]
    arrays = [as_array(fields[key], "The observation") for key in exact[:1] or state_keys(fields)]
    return arrays, fields.get("task", fields.get("prompt"))


def state_keys(observation: Mapping[Any, Any]) -> list[str]:
    """The keys that hold the state, in the order of preference that a recording of such observations is read in."""
    if keys := first_layout([key for key in observation if isinstance(key, str)], _LAYOUTS):
        return keys
    raise InputError(
        f"The observation has the keys {', '.join(map(str, observation)) or '(none)'}, and none is clearly the state. "
        'Give it the key "state". For an environment, wrap it to do so, or choose --options that give a vector.'
    )
