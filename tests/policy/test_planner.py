import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveate.policy import layout_costs
from foveate.policy.balance import shard_sizes
from foveate.policy.cluster import Cluster, reference_gpu
from foveate.policy.layout_costs import Block, Job
from foveate.policy.layouts import MEMORY_SHARE, choose
from foveate.policy.splits import Ring, all_splits, named_splits
from tests.distributed.traces import replay


def job_of(ranks, per_node, tokens, memory=80.0, between=25.0, backward=False):
    card = reference_gpu().model_copy(update={"memory_gib": memory})
    nodes = tuple(rank // per_node for rank in range(ranks))
    cluster = Cluster(between_gb=between, card=card)
    return Job(cluster, nodes, shard_sizes(tokens, ranks, 128), 1, 128, 2, backward=backward)


@given(
    st.sampled_from([2, 3, 4, 6]),
    st.integers(1, 4),
    st.sampled_from([5000, 75_600, 520_000]),
    st.sampled_from([1.0, 4.0, 80.0]),
    st.sampled_from([1.0, 25.0, 400.0]),
    st.lists(st.floats(0.02, 0.6), min_size=1, max_size=5),
    st.booleans(),
)
def test_the_plan_equals_exhaustive_search(ranks, per_node, tokens, memory, between, shares, dense):
    job = job_of(ranks, per_node, tokens, memory, between, backward=dense)
    block = Block(len(shares), None if dense else tuple(shares))
    plans = []
    for split in all_splits(ranks):
        each, fixed = (
            layout_costs.head_seconds(job, block, split),
            layout_costs.fixed_seconds(job, block, split),
        )
        for owners in itertools.product(range(split.columns), repeat=block.heads):
            time = max(
                sum(x for x, at in zip(each, owners, strict=True) if at == c) for c in owners
            )
            size = max(map(owners.count, owners)) * layout_costs.head_memory(job, block, split)
            plans.append((time + fixed, size))
    cap = max(MEMORY_SHARE * memory * 2**30, min(size for _, size in plans))
    chosen = choose(job, block, all_splits(ranks))
    assert chosen.seconds == pytest.approx(min(time for time, size in plans if size <= cap))
    assert chosen.memory <= cap and sorted(sum(chosen.owned, ())) == list(range(block.heads))


def test_the_plan_follows_the_links_and_the_sparsity():
    def layout(job, shares):
        return str(choose(job, Block(len(shares), shares), all_splits(len(job.nodes))).split)

    assert layout(job_of(8, 8, 75_600), (0.1,) * 8) == "heads"
    assert layout(job_of(8, 8, 520_000), (0.9, *[0.02] * 7)) != "heads"
    assert layout(job_of(16, 8, 520_000, between=5), (0.1,) * 8) in ("heads:8", "sequence:2")


def test_128_ranks_and_42_blocks_get_valid_plans():
    dice, job = random.Random(0), job_of(128, 8, 520_000, backward=True)
    for _ in range(42):
        block = Block(24, tuple(dice.uniform(0.02, 0.4) for _ in range(24)))
        split, owned, *_ = choose(job, block, all_splits(128))
        assert split.parts * len(owned) == 128 and sorted(sum(owned, ())) == list(range(24))


@given(st.integers(1, 48))
def test_each_split_has_a_name_and_gives_each_rank_one_place(ranks):
    for split in all_splits(ranks):
        assert named_splits(str(split), ranks) == (split,)
        assert [split.rank(*split.place(rank)) for rank in range(ranks)] == list(range(ranks))


@given(st.integers(1, 5), st.integers(1, 5))
def test_a_ring_brings_every_part_once(groups, size):
    for part in range(parts := groups * size):
        ring, stops = Ring(part, parts, size), list(itertools.product(range(groups), range(size)))
        assert sorted(ring.source(*stop) for stop in stops) == list(range(parts))
        assert all(Ring(ring.holder(*s), parts, size).source(*s) == part for s in stops)


@pytest.mark.parametrize(
    ("traces", "fault"),
    [
        ([[[("isend", 1, 4)], [("irecv", 1, 4)]], [[("isend", 0, 4)], [("irecv", 0, 4)]]], "dead"),
        ([[[("isend", 1, 4), ("isend", 1, 8)]], [[("irecv", 0, 8), ("irecv", 0, 4)]]], "sizes"),
        ([[[("all_reduce", (0, 1), 4)]], [[("all_gather", (0, 1), 4)]]], "dead"),
    ],
)
def test_the_replay_finds_what_would_hang_nccl(traces, fault):
    with pytest.raises(AssertionError, match=fault):
        replay(traces)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"between_gb": 0}, "between_gb is 0"),
        ({"node": [0]}, "unknown setting node"),
        ({"version": 2}, "upgrade Foveate"),
        ({"nodes": [0, 1]}, "lists the nodes of 2 ranks"),
    ],
)
def test_a_wrong_cluster_file_is_refused_by_name(tmp_path, fields, message):
    (tmp_path / "c").write_text(json.dumps({"format": "foveate-cluster", "version": 1, **fields}))
    with pytest.raises(ValueError, match=message):
        Cluster.load(tmp_path / "c").nodes_of((0, 1, 2))
