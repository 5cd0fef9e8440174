"""Compare the keys of a recording with those that were read, and note all the others."""

import re
import shlex
from collections.abc import Sequence

from tokenloom.sources.io.notes import Notes
from tokenloom.sources.robot import keys
from tokenloom.sources.robot.keys import Column, Selection
from tokenloom.sources.robot.recording import Recording, is_description

# These patterns match normalized keys. A next observation is bookkeeping, as it repeats the following frame.
_MORE_BOOKKEEPING = re.compile(r"next(obs|state|\.).*|annotation\..*|discounts?|rowindex|indexlevel\d+|.*timestamp.*")
_ACTION_LIKE = re.compile(r"action|command|cmd|target|ctrl")


def note_unused(
    recording: Recording, chosen: Selection, actions: Sequence[str], states: Sequence[str] | None, notes: Notes
) -> tuple[str, ...]:
    """Note each key that is neither read nor a camera. Return the signals among them, as the flags would name them.

    If `states` is None the caller wants no states, so only what looks like an action earns a warning.
    """
    frames = recording.series[keys.action_key(chosen)].shape[0]
    read, signals = {*chosen[0], *chosen[1]}, keys.signals(recording)
    bookkeeping = [key.partition(".")[0] for key in recording.metadata if not is_description(key)]
    left: dict[str, list[int]] = {}  # The unread columns of each signal.
    for key, series in recording.series.items():
        if _is_camera(key, recording) or (is_description(key) and series.width == 1):
            continue
        columns = [index for index in range(series.width) if (key, index) not in read]
        if series.width and not columns:
            continue
        if not series.numeric and keys.matching("action*", [key]):  # A gripper may be stored as "open" or "closed".
            notes.warn(f"episode(s) hold no numbers in {key!r}, which is left out of the actions.")
        elif keys.is_bookkeeping(key) or _MORE_BOOKKEEPING.fullmatch(keys.normalize_key(key)):
            bookkeeping.append(key)
        elif key in signals and series.shape[0] in (frames, frames + 1):
            left[key] = columns
        elif key in signals:
            notes.warn(f"episode(s) have the key {key!r}, which is not used, as it has no row for each action.")
        else:
            notes.unused_key(key, "episode")
    if bookkeeping:
        notes.remark(f"episode(s) have bookkeeping that is not trained on: {', '.join(dict.fromkeys(bookkeeping))}.")

    like_actions = {key: columns for key, columns in left.items() if _is_action(key, chosen)}
    _warn(recording, like_actions, "--data.actions", actions, chosen[0], notes)
    if states is not None:
        others = {key: columns for key, columns in left.items() if key not in like_actions}
        _warn(recording, others, "--data.states", states, chosen[1], notes)
    unused = []
    for key, columns in left.items():
        unused += [key] if len(columns) == recording.series[key].width else [f"{key}.{index}" for index in columns]
    return tuple(unused)


def _is_camera(key: str, recording: Recording) -> bool:
    """Whether a key is a camera, a part of one such as `image.bytes`, or a list of them such as `videos`."""
    return any(
        key in (camera, camera.rpartition(".")[0], f"{camera}.bytes", f"{camera}.path") for camera in recording.frames
    )


def _is_action(key: str, chosen: Selection) -> bool:
    name = keys.normalize_key(key)
    is_observed = key in dict(chosen[1]) or name.startswith("obs")
    return key in dict(chosen[0]) or (bool(_ACTION_LIKE.search(name)) and not is_observed)


def _warn(
    recording: Recording, left: dict[str, list[int]], flag: str, given: Sequence[str], read: list[Column], notes: Notes
) -> None:
    """Name the unused signals, with the value of `flag` that reads them after those that it reads now."""
    if not left:
        return
    named = []
    for key, columns in left.items():
        series = recording.series[key]
        labels = [series.names[index] if series.names else str(index) for index in columns]
        named.append(repr(key) if len(columns) == series.width else f"{key!r} (columns {', '.join(labels)})")
    value = shlex.join([*(given or dict(read)), *left])
    notes.warn(f"episode(s) have numbers that are not used: {', '.join(named)}. To read them all: {flag} {value}")
