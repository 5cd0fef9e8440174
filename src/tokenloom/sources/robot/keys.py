"""Which series of a recording are its actions, states, clock and cameras."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from tokenloom.core.errors import InputError
from tokenloom.sources.robot.recording import Recording
from tokenloom.sources.text.columns import fold

Column = tuple[str, int]  # a key, and a place in its frames

# Layouts in order of preference. The first one with a match for each of its patterns is read.
ACTIONS = (
    ("action",),
    ("actions",),
    ("action.cartesian_position", "action.gripper_position"),  # DROID stores the same motion three ways
    ("action*",),
)
STATES = (
    ("observation.state",),
    ("observation.state.cartesian_position", "observation.state.gripper_position"),  # DROID
    ("obs.robot*_eef_pos", "obs.robot*_eef_quat", "obs.robot*_gripper_qpos"),  # robomimic
    ("obs.ee_states", "obs.gripper_states"),  # LIBERO, whose "states" are the simulator's, and differ by scene
    *((key,) for key in ("state", "states", "observations.qpos", "qpos", "obs", "observation", "observations")),
    *((pattern,) for pattern in ("obs*.state", "obs*.qpos", "observation.state*", "state*", "qpos*", "obs.*")),
)
# These match keys in the form that `plain` gives them.
EPISODE = re.compile(r"(episode|ep|demo|traj|trajectory)(index|idx|id|number|no)?")
SECONDS = re.compile(r"(t|time|timestamps?|elapsed|seconds)(\(?s(ecs?|econds)?\)?|\[s\])?")
CLOCK = re.compile(
    rf"{SECONDS.pattern}|(t|time|timestamp|elapsed)\W?[muµμn]s\W?|(frame|step|timestep|sample)(index|idx|id|number|no)?"
)
_BOOKKEEPING = re.compile(
    rf"{EPISODE.pattern}|{CLOCK.pattern}|(.*\.)?(.*timestamps?|time|date|datetime|dt|fps|index|idx|id|unnamed:\d+"
    r"|task(index|id)?|rewards?|dones?|success|terminated|truncated|terminals?|is(first|last|terminal)"
    r"|.*ispad|actions?\.?(mask|names|mean|std|min|max|low|high|q01|q99))"
)
_CAMERA = re.compile(r"(?<![a-z])(images?|img|rgb|depth|videos?|pixels)(?![a-z])", re.IGNORECASE)


class NoActions(InputError):
    """Nothing in a recording can be its actions. Among other files, that marks an unrelated one."""


def plain(key: str) -> str:
    """The form in which keys are compared: that of `fold`, with `/` as `.`."""
    return fold(key).replace("/", ".")


def matching(pattern: str, keys: Iterable[str]) -> list[str]:
    """The key that equals `pattern`, or else those that match it loosely or as a glob, in natural order."""
    keys = list(keys)
    found = [key for key in keys if key == pattern] or [key for key in keys if plain(key) == plain(pattern)]
    found = found or [key for key in keys if fnmatchcase(key, pattern)]
    found = found or [key for key in keys if "[" not in pattern and fnmatchcase(plain(key), plain(pattern))]
    # Stores list action_10 before action_2. Where names differ by more than a number, their order is meant.
    return sorted(found, key=natural) if len({re.sub(r"\d+", "", key) for key in found}) == 1 else found


def natural(name: object) -> list[str | int]:
    """A sort key that puts 2 before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def cameras(recording: Recording) -> tuple[str, ...]:
    """The keys of images and videos: raw, compressed into rows of bytes, or named by their paths."""
    return recording.cameras + tuple(
        key
        for key, series in recording.series.items()
        if len(series.shape) > 3 or (_CAMERA.search(key) and (series.width > 64 or not series.numeric))
    )


def usual(recording: Recording, layouts: Sequence[Sequence[str]]) -> list[str]:
    """The keys of the first of the `layouts` that the recording has, or none."""
    signals = _signals(recording)
    for layout in layouts:
        found = [matching(pattern, signals) for pattern in layout]
        if all(found):
            return [key for keys in found for key in keys]
    return []


def is_log(recording: Recording) -> bool:
    """Whether this is a table of several signals and of nothing but single numbers."""
    numbers = all(series.numeric and len(series.shape) == 1 for series in recording.series.values())
    return recording.is_table and numbers and len(_signals(recording)) > 1


def choose(
    recording: Recording, actions: Sequence[str], states: Sequence[str] | None, assume: bool
) -> tuple[list[Column], list[Column]]:
    """The action and the state columns: those that the patterns name, or else the usual ones.

    Where no actions are usual, `assume` takes what is left beside the states: one array, or a table's columns.
    """
    keys = usual(recording, ACTIONS) or [key for key in recording.series if plain(key) in ("action", "actions")]
    state_keys = usual(recording, STATES)
    if not keys and not actions and assume:
        taken = state_keys + [key for pattern in states or () for key in matching(pattern, recording.series)]
        rest = [key for key in _signals(recording) if key not in taken]
        depths = {len(recording.series[key].shape) for key in rest}
        keys = rest if (recording.is_table and depths == {1}) or (len(rest) == 1 and depths == {2}) else []
    columns = _named(recording, actions, keys, "--data.actions") if actions else _columns(recording, keys)
    if not columns:
        raise NoActions(f"{recording.name}: no key is clearly the actions. {_offer(recording, '--data.actions')}")
    if states:
        return columns, _named(recording, states, state_keys, "--data.states")
    return columns, [] if states is None else _columns(recording, state_keys)


def _named(recording: Recording, patterns: Sequence[str], usual_keys: list[str], flag: str) -> list[Column]:
    inner: dict[str, Column] = {}
    for key, index in _columns(recording, _signals(recording)):
        series = recording.series[key]
        if len(series.shape) > 1:
            inner[f"{key}.{index}"] = key, index
    # Actions and states often share their column names, so a bare name is one of the usual keys'.
    labels = {name: (key, index) for key in usual_keys for index, name in enumerate(recording.series[key].names or ())}
    columns: list[Column] = []
    for pattern in patterns:
        found = _columns(recording, matching(pattern, _signals(recording)) or matching(pattern, recording.series))
        found = found or [group[name] for group in (labels, inner) for name in matching(pattern, group)]
        if not found:
            error = NoActions if flag == "--data.actions" and not columns else InputError
            raise error(f"{recording.name}: nothing matches {flag} {pattern!r}. {_offer(recording, flag)}")
        columns += found
    return list(dict.fromkeys(columns))


def _signals(recording: Recording) -> list[str]:
    """The keys that could be motion: numbers, but not counters, clocks or images."""
    images = cameras(recording)
    return [
        key
        for key, series in recording.series.items()
        if series.numeric and all(series.shape) and key not in images and not _BOOKKEEPING.fullmatch(plain(key))
    ]


def _columns(recording: Recording, keys: list[str]) -> list[Column]:
    return [(key, index) for key in keys for index in range(recording.series[key].width)]


def _offer(recording: Recording, flag: str) -> str:
    lines = [f"\n  {key}: {series.shape}" for key, series in recording.series.items() if series.numeric]
    return f"Choose with {flag} from:{''.join(lines[:60])}" if lines else "It holds no arrays of numbers."
