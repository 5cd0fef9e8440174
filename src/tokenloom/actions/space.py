"""Action spaces: what each column of an action means, and how much reconstruction error it tolerates."""

import itertools
import logging
import math
import numbers
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from tokenloom.actions.presets import PRESETS
from tokenloom.core.errors import InputError, require, require_integer, suggest
from tokenloom.core.settings import from_dict, to_dict
from tokenloom.core.toml import read_toml, to_toml

log = logging.getLogger(__name__)

Kind = Literal["linear", "angle", "rotation", "level"]
Mode = Literal["absolute", "delta", "velocity"]
Format = Literal["rotvec", "quat_xyzw", "quat_wxyz", "euler", "6d", "6d_rows"]

_FORMAT_WIDTHS = {"rotvec": 3, "quat_xyzw": 4, "quat_wxyz": 4, "euler": 3, "6d": 6, "6d_rows": 6}
MAX_COLUMNS = 4096


@dataclass(frozen=True)
class Component:
    """Columns of an action that share a meaning, such as the end effector's position or a gripper."""

    name: str
    columns: tuple[int, ...]
    """Which columns of the action these are, counted from 0."""
    kind: Kind = "linear"
    """An angle wraps. A level, such as a gripper's, takes one of a few values and is never differenced."""
    mode: Mode = "absolute"
    """Whether a value is a position, a change since the last frame, or a change per second."""
    tolerance: float | tuple[float, ...] | None = None
    """The largest reconstruction error in physical units: for each column, or a rotation's geodesic angle.

    For a level: how far a stored value may be from one. Default: a quarter of the smallest gap.
    """
    scale: float | tuple[float, ...] = 1.0
    """The factor from stored units to physical units, which are radians for angles and rotations."""
    format: Format | None = None
    """The format of a rotation. 6d is the matrix's first two columns, and 6d_rows its first two rows."""
    axes: str | None = None
    """The axes of Euler angles, as in scipy: "xyz" about fixed axes, "XYZ" about moving ones."""
    side: Literal["left", "right"] = "left"
    """A rotation's step composes on the left (world frame) or on the right (body frame)."""
    levels: tuple[float, ...] = ()
    """The stored values that a level takes."""
    order: int = 1
    """1 encodes the steps. 2 encodes the change between steps, and needs `previous_first_order`."""
    profile: str = "default"
    """The name of the vocabulary that encodes it. Components that name the same profile share its token ids."""
    arm: str = ""
    """Components with one profile and one arm are encoded together, frame by frame."""
    slot: int | None = None
    """The first of its dimensions in the profile. Default: the one after the arm's previous component."""

    def __post_init__(self) -> None:
        for field in fields(self):  # Lists, ranges and arrays become tuples, so that a space can be hashed.
            object.__setattr__(self, field.name, _plain(getattr(self, field.name)))
        try:
            self._check()
        except InputError as error:
            raise InputError(f"Component {self.name!r}: {error}") from None

    def _check(self) -> None:
        for name, options in (("kind", get_args(Kind)), ("mode", get_args(Mode)), ("side", ("left", "right"))):
            value = getattr(self, name)
            require(value in options, f"{name} cannot be {value!r}. {suggest(str(value), options)}")
        require(isinstance(self.columns, tuple) and self.columns, "columns must be a list of column numbers.")
        for number in (*self.columns, self.slot or 0):
            require_integer("A column or slot", number, 0)
            require(number < MAX_COLUMNS, f"An action may have at most {MAX_COLUMNS} columns.")
        require(self.order in (1, 2), f"order is 1 or 2, not {self.order!r}.")
        require(self.tolerance is not None or self.kind == "level", "it needs a tolerance, in physical units.")
        for quantity in ("scale",) if self.tolerance is None else ("scale", "tolerance"):
            values = per_column(self, quantity)
            require(len(values) == len(self.columns), f"{quantity} must be one number, or one for each column.")
            valid = all(isinstance(v, numbers.Real) and math.isfinite(v) and v != 0 for v in values)
            require(valid and (quantity == "scale" or min(values) > 0), f"{quantity} must be finite and above 0.")
        require((self.kind == "level") == bool(self.levels), "levels go with the kind 'level', which needs them.")
        rotation = self.kind == "rotation"
        require(rotation == bool(self.format), "a format goes with the kind 'rotation', which needs one.")
        require((self.format == "euler") == bool(self.axes), "axes go with the format 'euler', which needs them.")
        if self.kind == "level":
            distinct = len(set(self.levels)) == len(self.levels) >= 2 and all(map(math.isfinite, self.levels))
            require(distinct, "levels must be two or more different numbers.")
            require((self.mode, self.order, self.scale) == ("absolute", 1, 1), "a level has no mode, order or scale.")
        if rotation:
            self._check_rotation()

    def _check_rotation(self) -> None:
        width = _FORMAT_WIDTHS.get(self.format or "")
        require(width, f"format cannot be {self.format!r}. {suggest(str(self.format), _FORMAT_WIDTHS)}")
        require(width == len(self.columns), f"{self.format} takes {width} columns, not {len(self.columns)}.")
        require(not isinstance(self.tolerance, tuple), "a rotation has one tolerance, an angle in radians.")
        require(width == 3 or self.scale == 1, f"{self.format} has no unit, and so no scale.")
        require(self.mode != "velocity" or self.format == "rotvec", "an angular velocity must be a rotvec.")
        # Three axes of one letter case, none of which follows itself.
        named = re.fullmatch(r"(?!.*(.)\1)([xyz]{3}|[XYZ]{3})", self.axes or "xyz")
        require(named, f"axes must be like 'xyz' (fixed) or 'ZYX' (moving), not {self.axes!r}.")


@dataclass(frozen=True)
class Arm:
    """The components of a space that are encoded as one stream of tokens."""

    profile: str
    components: tuple[Component, ...]
    slots: tuple[int, ...]  # The profile's dimension for each of the components' own, in order.

    @property
    def levels(self) -> list[int]:
        """For each of `slots`: its number of levels, or 0 if it is continuous."""
        return [len(component.levels) for component in self.components for _ in range(dimensions(component))]


@dataclass(frozen=True)
class ActionSpace:
    """The layout of a robot's actions. Every column belongs to exactly one component, or is declared ignored."""

    components: tuple[Component, ...]
    name: str = "custom"
    ignored: tuple[int, ...] = ()
    """Columns that are not encoded. They decode as NaN, never as a value that could be taken for motion."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "components", tuple(self.components))
        object.__setattr__(self, "ignored", _plain(tuple(self.ignored)))
        names = [component.name for component in self.components]
        require(names and len(set(names)) == len(names), "A space needs components, each with a name of its own.")
        uses = Counter([*(column for each in self.components for column in each.columns), *self.ignored])
        for column in range(len(uses)):
            require(uses[column], f"Column {column} belongs to no component. Give it one, or list it in `ignored`.")
            require(uses[column] == 1, f"Column {column} is used {uses[column]} times.")
        for arm in arms_of(self):
            require(len(set(arm.slots)) == len(arm.slots), f"Components overlap in the profile {arm.profile!r}.")

    @classmethod
    def vector(
        cls,
        width: int,
        mode: Mode = "absolute",
        *,
        tolerance: float | Sequence[float],
        scale: float | Sequence[float] = 1.0,
        order: int = 1,
        profile: str | None = None,
    ) -> "ActionSpace":
        """A space of plain numbers: for hands, bases, and anything else without rotations or discrete levels."""
        require_integer("width", width)
        options: dict[str, Any] = {"tolerance": tolerance, "scale": scale, "order": order}
        name = f"vector{width}"
        return cls((Component("vector", tuple(range(width)), mode=mode, profile=profile or name, **options),), name)

    @classmethod
    def preset(cls, name: str, *, order: int = 1, **changes: dict[str, Any]) -> "ActionSpace":
        """A ready space, such as "eef_delta_gripper", "dual_joints7_absolute", "so101" or "libero".

        A keyword changes the components of that name, on each arm: `gripper={"levels": (-1, 1)}`.
        """
        require(name in PRESETS, f"There is no preset {name!r}. {suggest(name, PRESETS)}")
        arms, parts = PRESETS[name]
        names = [part["name"] for part in parts]
        keys = [field.name for field in fields(Component)][2:]
        for changed, table in changes.items():
            require(changed in names, f"The preset {name} has no component {changed!r}. {suggest(changed, names)}")
            for key in table:
                require(key in keys, f"A preset's component has no setting {key!r}. {suggest(key, keys)}")
            if "arm" in table:
                log.warning("The arm of %r is not used, as the preset %s names its arms itself.", changed, name)
            kind = table.get("kind", parts[names.index(changed)].get("kind"))
            if "levels" in table and kind != "level":
                log.warning("The levels of %r are not used, as its kind is not 'level'.", changed)
        components, column = [], 0  # The components take their columns in order, arm after arm.
        for arm, part in itertools.product(arms, parts):
            part = part | changes.get(part["name"], {})
            width = part.pop("width", None) or _FORMAT_WIDTHS.get(part["format"], 3)
            if part.get("kind") != "level":
                part.pop("levels", None)  # A gripper that was made continuous has none.
                part.setdefault("order", order)
            part |= {"name": f"{arm}_{part['name']}".lstrip("_"), "arm": arm, "columns": range(column, column + width)}
            components.append(Component(**part))
            column += width
        return cls(tuple(components), name)

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> "ActionSpace":
        """Read a file with a `[[components]]` table for each component."""
        return read_toml(cls, Path(path))

    def to_toml(self) -> str:
        return to_toml(self)

    def with_order(self, order: int) -> "ActionSpace":
        """The same space, with every component but the levels encoded in this order."""
        return replace(self, components=tuple(c if c.levels else replace(c, order=order) for c in self.components))

    @cached_property
    def width(self) -> int:
        return sum(len(component.columns) for component in self.components) + len(self.ignored)

    @cached_property
    def needs_state(self) -> bool:
        """Whether `current_state` is required. Otherwise it is refused."""
        return any(c.mode == "absolute" and c.kind != "level" for c in self.components)

    @cached_property
    def needs_previous(self) -> bool:
        """Whether `previous_first_order` is required. Otherwise it is refused."""
        return any(component.order == 2 for component in self.components)


Space = ActionSpace | str | None
"""How callers give a space: itself, a name, a TOML file's path, or None for a codec's only one."""


def dimensions(component: Component) -> int:
    """The number of cells that one frame of the component is encoded as."""
    return 3 if component.kind == "rotation" else len(component.columns)


def per_column(component: Component, name: str) -> tuple[float, ...]:
    """The component's "tolerance" or "scale", with a number for each column."""
    value = getattr(component, name)
    return value if isinstance(value, tuple) else (value,) * len(component.columns)


def arms_of(space: ActionSpace) -> tuple[Arm, ...]:
    """Group the components by profile and arm, and give each its dimensions in the profile."""
    arms = []
    for key in dict.fromkeys((c.profile, c.arm) for c in space.components):
        members = tuple(c for c in space.components if (c.profile, c.arm) == key)
        slots = [-1]
        for member in members:
            first = slots[-1] + 1 if member.slot is None else member.slot
            slots += range(first, first + dimensions(member))
        arms.append(Arm(key[0], members, tuple(slots[1:])))
    return tuple(arms)


def _plain(value: Any) -> Any:
    """Convert arrays, lists and numpy scalars to Python's own tuples and numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple | range) else value


def check_space(space: object) -> None:
    if space is not None and not isinstance(space, (ActionSpace, str, os.PathLike)):
        raise InputError(f"An action space or a preset's name is needed, not {space!r:.200}.")


def as_space(space: "ActionSpace | str") -> ActionSpace:
    """Resolve a space, a preset's name or a TOML file's path to the form in which a saved codec gives it back."""
    if isinstance(space, ActionSpace):
        return from_dict(ActionSpace, to_dict(space))
    return ActionSpace.from_toml(space) if str(space).lower().endswith(".toml") else ActionSpace.preset(space)


def find_space(known: Sequence[ActionSpace], space: Space) -> ActionSpace:
    """The space that a caller means. None is the only known one, and a name is a known one before it is a preset."""
    named = [each for each in known if space in (None, each.name)]
    if space is not None and not named:
        return as_space(space)
    require(named, "There is no action space. Pass space=, or give each record an action_space.")
    names = ", ".join(each.name for each in named)
    require(len(named) == 1, f"This codec has several spaces ({names}). Pass the one that is meant as space=.")
    return named[0]
