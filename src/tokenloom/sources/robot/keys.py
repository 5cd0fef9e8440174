"""Decide which keys of a recording are its actions, states, timestamps and cameras."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from tokenloom.core.errors import InputError
from tokenloom.sources.io.fields import normalize_name
from tokenloom.sources.robot.recording import SUCCESS_KEYS, Recording, Series, leaf_name, read_numbers

Column = tuple[str, int]  # A column is the key of a series, and an index into each of its frames.
Selection = tuple[list[Column], list[Column]]  # The action columns and the state columns.

# The default layouts, in order of preference. The first with a match for each of its patterns is read.
ACTIONS = (
    ("action",),
    ("actions",),
    ("action.cartesian_position", "action.gripper_position"),  # DROID stores the same motion in three ways.
    ("action*",),
)
_OPENPI_DROID_STATES = (
    ("joint_position", "gripper_position"),  # Its LeRobot data sets have these keys, and its client sends the next.
    ("observation.joint_position", "observation.gripper_position"),
)
_USUAL_STATES = (
    ("observation.state",),
    ("observation.state.cartesian_position", "observation.state.gripper_position"),  # DROID
    ("obs.robot*_eef_pos", "obs.robot*_eef_quat", "obs.robot*_gripper_qpos"),  # robomimic
    ("obs.ee_states", "obs.gripper_states"),  # LIBERO's own "states" are the simulator's, and differ by scene.
    *((key,) for key in ("state", "states", "observations.qpos", "qpos", "obs", "observation", "observations")),
    *((pattern,) for pattern in ("obs*.state", "obs*.qpos", "observation.state*", "state*", "qpos*", "obs.*")),
)
STATES = (*_USUAL_STATES, *_OPENPI_DROID_STATES)
# The patterns below match keys in the form that `normalize_key` gives them.
EPISODE_KEY = re.compile(r"(episode|ep|demo|traj|trajectory)(index|idx|id|number|no)?")
SECONDS_KEY = re.compile(r"(t|time|timestamps?|elapsed|seconds)(\(?s(ecs?|econds)?\)?|\[s\])?")
CLOCK_KEY = re.compile(
    rf"{SECONDS_KEY.pattern}|(t|time|timestamp|elapsed)\W?[muµμn]s\W?"
    r"|(frame|step|timestep|sample)(index|idx|id|number|no)?"
)
_BOOKKEEPING_KEY = re.compile(
    rf"{EPISODE_KEY.pattern}|{CLOCK_KEY.pattern}|(.*\.)?(.*timestamps?|time|date|datetime|dt|fps|index|idx|id"
    r"|unnamed:\d+|task(index|id)?|rewards?|dones?|success|terminated|truncated|terminals?|is(first|last|terminal)"
    r"|.*ispad|actions?\.?(mask|names|mean|std|min|max|low|high|q01|q99))"
)
_CAMERA_KEY = re.compile(r"(?<![a-z])(images?|img|rgb|depth|videos?|pixels)(?![a-z])", re.IGNORECASE)


class NoActionsError(InputError):
    """No key of a recording can be its actions. If other files have actions, this one is skipped with a warning."""


def normalize_key(key: str) -> str:
    """Return the form in which keys are compared: that of `normalize_name`, with `/` written as `.`."""
    return normalize_name(key).replace("/", ".")


def matching(pattern: str, keys: Iterable[str]) -> list[str]:
    """Return the key that equals `pattern`, or else those that match it once normalized, or else as a glob."""
    normalized = {key: normalize_key(key) for key in keys}
    if pattern in normalized:
        return [pattern]
    found = [key for key, name in normalized.items() if name == normalize_key(pattern)]
    found = found or [key for key in normalized if fnmatchcase(key, pattern)]
    if not found and "[" not in pattern:  # Normalizing would remove the "-" from a range such as [0-5].
        found = [key for key, name in normalized.items() if fnmatchcase(name, normalize_key(pattern))]
    # HDF5 and zarr list action_10 before action_2. Keys that differ by more than a number keep their stored order.
    return sorted(found, key=natural_key) if len({re.sub(r"\d+", "", key) for key in found}) == 1 else found


def natural_key(name: object) -> list[str | int]:
    """Return a sort key that puts 2 before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def camera_keys(recording: Recording) -> tuple[str, ...]:
    """Return the keys of images and videos, whether they hold raw pixels, compressed bytes or file paths."""
    return recording.cameras + tuple(key for key, series in recording.series.items() if is_camera(key, series))


def is_camera(key: str, series: Series) -> bool:
    """Whether its name and shape mark a series as a camera. Readers find further cameras by their content."""
    return len(series.shape) > 3 or bool(_CAMERA_KEY.search(key) and (series.width > 64 or not series.numeric))


def first_layout(keys: Sequence[str], layouts: Sequence[Sequence[str]]) -> list[str]:
    """Return the matches of the first of the `layouts` whose patterns all match some of `keys`, or an empty list."""
    for layout in layouts:
        found = [matching(pattern, keys) for pattern in layout]
        if all(found):
            return [key for matches in found for key in matches]
    return []


def match_layout(recording: Recording, layouts: Sequence[Sequence[str]]) -> list[str]:
    """Return the keys of the first of the `layouts` that the recording's signals have, or an empty list."""
    return first_layout(signals(recording), layouts)


def is_numeric_table(recording: Recording) -> bool:
    """Whether the recording is a table with several signal columns, and a single number in every cell."""
    scalars = all(series.numeric and len(series.shape) == 1 for series in recording.series.values())
    looks_numeric = recording.is_table and scalars and len(signals(recording)) > 1
    return looks_numeric and all(read_numbers(recording, key).size for key in recording.series)


def choose_columns(
    recording: Recording, actions: Sequence[str], states: Sequence[str] | None, assume_actions: bool
) -> Selection:
    """Return the action columns and the state columns: those that the patterns select, or else the defaults.

    If no default action key exists and `assume_actions` is true, the actions are whatever is left beside the
    states, provided that it is a single 2-D array or the columns of a table.
    """
    keys = match_layout(recording, ACTIONS)
    # An action key that holds no numbers is still chosen, so that the error can show its first value.
    keys = keys or [key for key in recording.series if normalize_key(key) in ("action", "actions")]
    state_keys = match_layout(recording, _USUAL_STATES)
    if not keys and not actions and assume_actions:
        taken = state_keys + [key for pattern in states or () for key in matching(pattern, recording.series)]
        rest = [key for key in signals(recording) if key not in taken and leaf_name(key) not in SUCCESS_KEYS]
        ranks = {len(recording.series[key].shape) for key in rest}
        if (recording.is_table and ranks == {1}) or (len(rest) == 1 and ranks == {2}):
            keys = rest
    columns = _select(recording, actions, keys, "--data.actions") if actions else _columns(recording, keys)
    if not columns:
        choices = _choices(recording, "--data.actions")
        raise NoActionsError(f"{recording.name}: no key is clearly the actions. {choices}")
    if not state_keys:  # Without an action key, a log of joint positions holds the actions.
        state_keys = first_layout([key for key in signals(recording) if key not in dict(columns)], _OPENPI_DROID_STATES)
    if states:
        return columns, _select(recording, states, state_keys, "--data.states")
    return columns, [] if states is None else _columns(recording, state_keys)


def has_corrected_defaults(
    recording: Recording, chosen: Selection, actions: Sequence[str], states: Sequence[str] | None
) -> bool:
    """Whether version 1 of the token store holds other columns: no DROID states, or a success flag as an action."""
    gained_states = bool(chosen[1]) and not states and not match_layout(recording, _USUAL_STATES)
    has_assumed_actions = not actions and not match_layout(recording, ACTIONS)
    flags = [key for key in signals(recording) if leaf_name(key) in SUCCESS_KEYS and key not in dict(chosen[1])]
    return gained_states or (has_assumed_actions and bool(flags))


def action_key(chosen: Selection) -> str:
    """The key of the first action column, whose length is that of the episode."""
    action_columns, _ = chosen
    key, _ = action_columns[0]
    return key


def describe(columns: list[Column]) -> str:
    return f"{', '.join(dict(columns))} ({len(columns)} columns)" if columns else "nothing"


def _select(recording: Recording, patterns: Sequence[str], default_keys: list[str], flag: str) -> list[Column]:
    """Return the columns that the patterns of `flag` select by key, by stored column name, or as `KEY.N`."""
    vectors = [key for key in signals(recording) if len(recording.series[key].shape) > 1]
    by_index = {f"{key}.{index}": (key, index) for key, index in _columns(recording, vectors)}
    # Actions and states often share their column names, so a bare name is looked up under the default keys only.
    by_name: dict[str, Column] = {}
    for key in default_keys:
        by_name |= {name: (key, index) for index, name in enumerate(recording.series[key].names or ())}
    columns: list[Column] = []
    for pattern in patterns:
        found = _columns(recording, matching(pattern, signals(recording)) or matching(pattern, recording.series))
        found = found or [group[name] for group in (by_name, by_index) for name in matching(pattern, group)]
        if not found:
            error = NoActionsError if flag == "--data.actions" and not columns else InputError
            raise error(f"{recording.name}: nothing matches {flag} {pattern!r}. {_choices(recording, flag)}")
        columns += found
    return list(dict.fromkeys(columns))


def signals(recording: Recording) -> list[str]:
    """Return the keys that could be actions or states: numbers, but not counters, timestamps or images."""
    images = camera_keys(recording)
    numeric = [key for key, series in recording.series.items() if series.numeric and all(series.shape)]
    return [key for key in numeric if key not in images and not is_bookkeeping(key)]


def is_bookkeeping(key: str) -> bool:
    return bool(_BOOKKEEPING_KEY.fullmatch(normalize_key(key)))


def _columns(recording: Recording, keys: list[str]) -> list[Column]:
    return [(key, index) for key in keys for index in range(recording.series[key].width)]


def _choices(recording: Recording, flag: str) -> str:
    lines = [f"\n  {key}: {series.shape}" for key, series in recording.series.items() if series.numeric]
    return f"Choose with {flag} from:{''.join(lines[:60])}" if lines else "It holds no arrays of numbers."
