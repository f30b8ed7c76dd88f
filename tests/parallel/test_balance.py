import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveate.parallel.balance import assign, shard_sizes


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=7), st.integers(1, 3))
def test_every_head_has_one_rank_and_the_busiest_is_near_the_best_possible(loads, ranks):
    owned = assign(tuple(loads), ranks)
    assert len(owned) == ranks and sorted(sum(owned, ())) == list(range(len(loads)))
    best = min(
        max(sum(x for x, at in zip(loads, owners, strict=True) if at == r) for r in range(ranks))
        for owners in itertools.product(range(ranks), repeat=len(loads))
    )
    assert max(sum(loads[head] for head in heads) for heads in owned) <= 1.23 * best


def test_trades_mend_what_longest_first_leaves():
    assert assign((3, 3, 2, 2, 2), 2) in [((0, 1), (2, 3, 4)), ((2, 3, 4), (0, 1))]


def test_shards_differ_by_one_token_at_most():
    assert shard_sizes(103, 4) == (26, 26, 26, 25)
    with pytest.raises(ValueError, match="3 tokens cannot be divided among 4"):
        shard_sizes(3, 4)
