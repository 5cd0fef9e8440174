"""Learning a profile's vocabulary from strings of cells, by merging as in BPE and pruning as in Unigram.

Each round tokenizes a sample in the fewest tokens, prunes the tokens that were used least, and merges the most
frequent pairs of neighbours. Unlike BPE, this takes a merge back once it no longer pays.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tokenloom.actions.kernels.motion import Integers
from tokenloom.actions.kernels.segment import build_trie, segment_rows
from tokenloom.actions.vocabulary import Profile, Token, as_arrays

_GROWTH = 1.5  # The vocabulary grows by this factor in each round, until it fills the budget.
_KEPT = 0.85  # The share of the vocabulary that survives a round's pruning.
_SURPLUS = (0.3, 0.25, 0.2, 0.15, 0.1, 0.05)  # The share of candidates beyond the budget, in the last rounds.


@dataclass(frozen=True)
class ChunkSample:
    """Chunks as padded rows of cells, each with its length and the number of its episode."""

    strings: np.ndarray
    lengths: Integers
    episodes: Integers


def learn_tokens(profile: Profile, draw: Callable[[int], ChunkSample], min_rounds: int) -> Profile:
    """Fill the profile's budget, going on from the tokens that it has. `draw` gives each round's sample."""
    fixed, learned = profile.fixed, list(profile.learned)
    room, sizes = profile.budget - len(fixed), [max(32, len(learned))]
    while sizes[-1] < room:
        sizes.append(min(room, int(sizes[-1] * _GROWTH)))
    sizes += [room] * (min_rounds - len(sizes) - len(_SURPLUS)) + [int(room * (1 + more)) for more in _SURPLUS]
    for round_number, size in enumerate([*sizes[1:], 0]):  # The last round only prunes.
        tokens = fixed + learned
        uses, pairs = _count(tokens, draw(round_number))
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


def _count(tokens: list[Token], sample: ChunkSample) -> tuple[np.ndarray, list[list[int]]]:
    """The score of each token, and the pairs of neighbouring tokens, best first."""
    trie = build_trie(np.zeros(len(tokens), np.int64), *as_arrays(tokens))
    ids, offsets = segment_rows(trie, sample.strings, sample.lengths)
    episodes = np.repeat(np.unique(sample.episodes, return_inverse=True)[1], np.diff(offsets))
    uses = np.zeros(len(tokens))
    used, scores = _scores(ids[ids >= 0], episodes[ids >= 0])
    uses[used] = scores
    both = (ids[:-1] >= 0) & (ids[1:] >= 0)
    pairs, scores = _scores((ids[:-1] * len(tokens) + ids[1:])[both], episodes[:-1][both])
    best = np.argsort(-scores, kind="stable")[: min(np.count_nonzero(scores > 1), 2 * len(tokens))]
    return uses, np.column_stack(np.divmod(pairs[best], len(tokens))).tolist()


def _scores(items: Integers, episodes: Integers) -> tuple[Integers, np.ndarray]:
    """Each distinct item, and its score: the sum over episodes of the square root of its count there.

    The chunks of one episode overlap, so repeats within an episode are weaker evidence than those across episodes.
    """
    count = int(episodes.max(initial=0)) + 1
    keys, times = np.unique(items * count + episodes, return_counts=True)
    firsts = np.flatnonzero(np.diff(keys // count, prepend=-1))
    return keys[firsts] // count, np.add.reduceat(np.sqrt(times), firsts) if len(keys) else times
