import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveate.policy.balance import assign, shard_sizes


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=7), st.integers(1, 3), st.integers(0, 4))
def test_every_head_has_one_rank_and_the_busiest_has_the_least_possible(loads, ranks, slack):
    most = -(-len(loads) // ranks) + slack
    owned = assign(tuple(loads), ranks, most)
    assert len(owned) == ranks and sorted(sum(owned, ())) == list(range(len(loads)))
    assert max(map(len, owned)) <= most
    best = min(
        max(sum(x for x, at in zip(loads, owners, strict=True) if at == r) for r in range(ranks))
        for owners in itertools.product(range(ranks), repeat=len(loads))
        if max(map(owners.count, owners)) <= most
    )
    assert max(sum(loads[head] for head in heads) for heads in owned) == pytest.approx(best)


def test_trades_mend_what_longest_first_leaves():
    loads = (3, 3, *[2] * 9)
    assert [sum(loads[head] for head in heads) for heads in assign(loads, 2, 11)] == [12, 12]


@given(st.integers(1, 5000), st.integers(1, 40), st.sampled_from([1, 128, 512]))
def test_shards_keep_whole_groups_and_differ_by_one_at_most(tokens, ranks, unit):
    sizes = shard_sizes(tokens, ranks, unit)
    groups = [-(-size // unit) for size in sizes]
    assert len(sizes) == ranks and sum(sizes) == tokens and max(groups) - min(groups) <= 1
    assert all(end % unit == 0 or end == tokens for end in itertools.accumulate(sizes))
