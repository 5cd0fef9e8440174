"""Which episodes a run trains on, validates on, and leaves out."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tokenloom.core.errors import InputError, require
from tokenloom.data.config import DataConfig
from tokenloom.sources.robot.episodes import Episode

_SETTINGS = ("episodes", "exclude_episodes", "validation_episodes")
_NUMBERS = re.compile(r"(\d+)(?:-(\d+))?")
# An episode's number is the last one in its name, apart from a suffix such as .hdf5.
_LAST_NUMBER = re.compile(r"(\d+)[^\d/\\]*$")
_SUFFIX = re.compile(r"\.[a-z]\w*$", re.IGNORECASE)


class Selection:
    """Applies the settings to the episodes of all sources, and remembers which of the patterns have matched."""

    def __init__(self, data: DataConfig) -> None:
        self._data, self._says_success, self._example = data, False, ""
        self._unmatched = {(name, pattern): None for name in _SETTINGS for pattern in getattr(data, name)}

    def apply(self, episodes: Iterable[Episode], left_out: list[tuple[Episode, str]]) -> Iterator[Episode]:
        """Yield the episodes that are used. The others are added to `left_out`, each with the reason."""
        for episode in episodes:
            self._says_success |= episode.success is not None
            self._example = episode.name
            included, excluded, held_out = (self._matches(name, episode) for name in _SETTINGS)
            reasons = {
                "data.exclude_episodes names them": excluded,
                "data.episodes does not name them": self._data.episodes and not (included or held_out),
                "they failed, and data.only_successes is set": self._data.only_successes and episode.success is False,
                "their files keep them out of training": episode.split == "test" and not (included or held_out),
            }
            if reason := next((text for text, applies in reasons.items() if applies), None):
                left_out.append((replace(episode, actions=episode.actions[:, :0].copy(), states=None), reason))
            else:
                yield replace(episode, split="validation") if held_out else episode

    def check(self) -> None:
        """Refuse a setting that has had no effect. Call it when all sources have been read."""
        if self._unmatched:
            name, pattern = next(iter(self._unmatched))
            raise InputError(
                f"data.{name} has {pattern!r}, which matches no episode. Give numbers, ranges such as 3-7, or parts of "
                f"names such as {self._example!r}. `tokenloom data show` lists them."
            )
        require(
            self._says_success or not self._data.only_successes,
            "data.only_successes is set, but no episode says whether it succeeded. Use data.exclude_episodes.",
        )

    def _matches(self, setting: str, episode: Episode) -> bool:
        found = [pattern for pattern in getattr(self._data, setting) if _matches(str(pattern), episode.name)]
        for pattern in found:
            self._unmatched.pop((setting, pattern), None)
        return bool(found)


def _matches(pattern: str, name: str) -> bool:
    """Whether a number, a range of numbers, or a part of a name names an episode."""
    if numbers := _NUMBERS.fullmatch(pattern):
        number = _LAST_NUMBER.search(_SUFFIX.sub("", name))
        return bool(number and int(numbers[1]) <= int(number[1]) <= int(numbers[2] or numbers[1]))
    # Whole words only, so that "demo_1" does not name demo_10, nor "run_a" rerun_a.
    word_start = r"(?<![^\W_])" if pattern[:1].isalnum() else ""
    as_glob = fnmatch.translate(pattern)
    as_words = rf"{re.escape(pattern)}(?![^\W_])"
    return bool(re.search(f"{word_start}(?:{as_glob}|{as_words})", name))
