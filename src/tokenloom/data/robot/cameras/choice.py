"""Which of a source's cameras a policy sees, and whether their frames can be used."""

from collections import Counter
from collections.abc import Sequence

from tokenloom.core.errors import InputError, require, suggest
from tokenloom.data.robot.cameras.clips import Clip, Outline, clips_of, on_all_cores, refuse_broken
from tokenloom.robot.vision.names import matching_keys
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.robot.cameras.footage import NoFootage, NotPictures, Probe
from tokenloom.sources.robot.keys import matching, natural_key


def available_keys(episodes: Sequence[Outline]) -> list[str]:
    return sorted({key for episode in episodes for key in episode.footage}, key=natural_key)


def is_all(asked: Sequence[str] | None) -> bool:
    return [each.strip().lower() for each in asked or ()] == ["all"]


def choose_keys(path: str, keys: list[str], asked: Sequence[str] | None, names: Sequence[str]) -> list[str]:
    """Of a source's `keys`, those that are `asked` for. If the policy has cameras, one for each of their `names`.

    Those are matched by name. Failing that, keys that are listed one by one stand for the cameras in their places.
    """
    require(keys, f"{path} has no cameras" + (f", and the policy needs {', '.join(names)}." if names else "."))
    patterns = [] if is_all(asked) else list(asked or ())
    found = [matching(pattern, keys) or matching_keys(pattern, keys) for pattern in patterns]
    for pattern, own in zip(patterns, found, strict=True):
        require(own, f"{path} has no camera {pattern!r}. {suggest(pattern, keys)}")
    chosen = list(dict.fromkeys(key for own in found for key in own)) or keys
    if not names:
        return chosen
    by_name = [matching_keys(name, chosen) for name in names]
    matched = list(dict.fromkeys(each[0] for each in by_name if len(each) == 1))
    if len(matched) == len(names):
        return matched
    is_listed = len(patterns) == len(chosen) == len(names)
    require(
        is_listed and all(not own or key in own for key, own in zip(chosen, by_name, strict=True)),
        f"The policy has the cameras {', '.join(names)}, and {path} gives {', '.join(chosen)}. "
        "Name a key for each of the policy's, in its order, with --data.cameras.",
    )
    return chosen


def probe_cameras(
    episodes: Sequence[Outline], keys: Sequence[str], may_drop: bool, notes: Notes
) -> dict[str, tuple[int, int]]:
    """Check each clip without decoding it. Returns the height and width that each camera has in most episodes.

    With `may_drop`, a camera that has no pictures in any episode is left out with a warning, instead of refused.
    """
    sizes, dropped = {}, []
    clips: list[Clip] = []
    results: list[Probe | InputError] = []
    for key in keys:
        own = clips_of(episodes, key)
        with on_all_cores(lambda clip: clip.footage.probe(), own) as outcomes:
            probes = list(outcomes)
        if may_drop and all(isinstance(each, NoFootage | NotPictures) for each in probes):
            notes.warn(f"camera, {key!r}, has no pictures in any episode, and is not used. {probes[0]}")
            dropped.append((own[0], probes[0]))
            continue
        clips += own
        results += probes
        if sound := [each for each in probes if isinstance(each, Probe)]:
            sizes[key] = _note_probes(key, sound, notes)
    refuse_broken(clips, results)
    if not sizes:
        refuse_broken([clip for clip, _ in dropped], [error for _, error in dropped])
    return sizes


def _note_probes(key: str, probes: Sequence[Probe], notes: Notes) -> tuple[int, int]:
    (height, width), usual = Counter(probe.size for probe in probes).most_common(1)[0]
    other_size = f"episode(s) of the camera {key!r} are not {height}x{width}, as most are, and are stretched to match."
    notes.warn(other_size, len(probes) - usual)
    for pairing, count in Counter(probe.pairing for probe in probes if probe.pairing).items():
        notes.warn(f"episode(s) of the camera {key!r} {pairing}.", count)
    return height, width
