"""Learning a profile's tokens from strings of cells.

Each round spells a sample in the fewest tokens, drops the tokens that this used least, and adds the
neighbours that it put together most. Unlike BPE, that takes back a merge once it no longer pays.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tokenloom.actions.cover import build_trie, cover_rows
from tokenloom.actions.motion import Integers
from tokenloom.actions.profile import Profile, Token, as_arrays

_GROWTH = 1.5
_KEPT = 0.85
_SURPLUS = (0.3, 0.25, 0.2, 0.15, 0.1, 0.05)  # Candidates beyond the budget, in the last rounds.


@dataclass(frozen=True)
class Sample:
    """Chunks as rows of cells. Rows of one episode overlap, and are no independent evidence."""

    strings: np.ndarray
    lengths: Integers
    episodes: Integers


def learn(profile: Profile, draw: Callable[[int], Sample], least_rounds: int) -> Profile:
    """Fill the profile's budget, going on from the tokens that it has. `draw` gives each round's sample."""
    fixed, learned = profile.fixed, list(profile.learned)
    room, sizes = profile.budget - len(fixed), [max(32, len(learned))]
    while sizes[-1] < room:
        sizes.append(min(room, int(sizes[-1] * _GROWTH)))
    sizes += [room] * (least_rounds - len(sizes) - len(_SURPLUS)) + [int(room * (1 + more)) for more in _SURPLUS]
    for turn, size in enumerate([*sizes[1:], 0]):
        tokens = fixed + learned
        uses, pairs = _count(tokens, draw(turn))
        order = np.argsort(-uses[len(fixed) :], kind="stable")[: int(_KEPT * min(size, room)) if size else room]
        learned = [learned[index] for index in order if uses[len(fixed) + index] > 1]
        known = {*fixed, *learned}
        for first, second in pairs:
            if len(learned) >= size:
                break
            if (token := (tokens[first] + tokens[second])[: profile.span]) not in known:
                known.add(token)
                learned.append(token)
    return replace(profile, learned=tuple(learned))


def _count(tokens: list[Token], sample: Sample) -> tuple[np.ndarray, list[list[int]]]:
    """The worth of each token, and the pairs of neighbours, the worthiest first."""
    trie = build_trie(np.zeros(len(tokens), np.int64), *as_arrays(tokens))
    ids, offsets = cover_rows(trie, sample.strings, sample.lengths)
    episodes = np.repeat(np.unique(sample.episodes, return_inverse=True)[1], np.diff(offsets))
    uses = np.zeros(len(tokens))
    used, worth = _worth(ids[ids >= 0], episodes[ids >= 0])
    uses[used] = worth
    both = (ids[:-1] >= 0) & (ids[1:] >= 0)
    pairs, worth = _worth((ids[:-1] * len(tokens) + ids[1:])[both], episodes[:-1][both])
    best = np.argsort(-worth, kind="stable")[: min(np.count_nonzero(worth > 1), 2 * len(tokens))]
    return uses, np.column_stack(np.divmod(pairs[best], len(tokens))).tolist()


def _worth(items: Integers, episodes: Integers) -> tuple[Integers, np.ndarray]:
    """Each distinct item, and the sum over episodes of the root of how often it occurs there."""
    count = int(episodes.max(initial=0)) + 1
    keys, times = np.unique(items * count + episodes, return_counts=True)
    firsts = np.flatnonzero(np.diff(keys // count, prepend=-1))
    return keys[firsts] // count, np.add.reduceat(np.sqrt(times), firsts) if len(keys) else times
