import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.core.seeds import derive_seed, permute


@given(st.integers(1, 3000), st.integers(0, 2**63 - 1))
def test_permute_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, seed)) == list(range(size))


def test_every_entry_lands_everywhere_about_equally_often():
    counts = np.zeros((6, 6))
    for trial in range(3000):
        counts[np.arange(6), permute(np.arange(6), 6, derive_seed(trial))] += 1
    assert np.abs(counts - 500).max() < 80  # Four standard deviations.


def test_the_order_is_fixed_for_good():
    """Stored runs resume by these numbers."""
    assert derive_seed(0, "step", 1, 2) == 5800909883515933550
    assert permute(np.arange(4), 10**12, 7).tolist() == [702510951975, 255066210333, 771103670233, 82057919077]
