"""The bytes, seconds and memory of one block's attention under a split of the ranks.

This adds transfers to the kernels' `Costs`.
Every cost is charged to a head, on the rank that attends for it. A rank's time is then a sum over
its heads, which is what lets the planner assign them.
"""

import functools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from foveate.kernels import CENTRES, CUBE, GROUP, SAMPLE
from foveate.policy.balance import Owned
from foveate.policy.cluster import Cluster
from foveate.policy.shapes import Array
from foveate.policy.splits import Ring, Split

# How often a tensor's bytes are read or written around a transfer or a merge.
_COPIES_TO_EXCHANGE, _COPIES_TO_MERGE, _COPIES_TO_FETCH = 6, 10, 10


class Job(NamedTuple):
    """A pass through a model. `forwards` is 2 where activations are recomputed."""

    cluster: Cluster
    nodes: tuple[int, ...]
    shards: tuple[int, ...]
    batch: int
    head_dim: int
    itemsize: int
    text: int = 0
    forwards: int = 1
    backward: bool = False


class Block(NamedTuple):
    """One block's attention.

    Attributes:
        keep_ratios: each head's keep ratio, or None for dense attention.
        rank: of its predictors, if it selects by them.
        cap: the largest share of the remote keys that a rank fetches.
        independent_groups: for the splits that have run, what `union` took.
        far: under reuse, the share of steps at which other nodes' keys are computed. Whole keys
            then go round the ring, and `keep_ratios` stand for the mean work. Most bytes between
            nodes are then in INT8.
    """

    heads: int
    keep_ratios: tuple[float, ...] | None = None
    group: int = GROUP
    rank: int | None = None
    cap: float = 1.0
    independent_groups: tuple[tuple[Split, float], ...] = ()
    far: float | None = None


# Means of the default tolerance on the test bed, as the manual's benchmarks have them.
COMPUTED_STEPS = 0.42
_REUSED_WORK, _FAR_FETCHED, _ROUNDED_BYTES = 0.55, 0.99, 0.56


def reusing_block(heads: int) -> Block:
    """A mean computed step, for a layout that must last a whole request."""
    return Block(heads, (_REUSED_WORK,) * heads, far=_FAR_FETCHED)


def union(keep_ratios: Array, groups: float) -> Array:
    """The share of the remote keys that a part needs, if so many groups chose independently."""
    return 1 - (1 - keep_ratios.clip(0, 1)) ** groups


def independent_groups_for(keep_ratios: tuple[float, ...], fetched: float) -> float:
    """The inverse of `union`, from its mean over the heads."""
    low, high = 1e-3, 1e4
    for _ in range(24):
        middle = math.sqrt(low * high)
        fewer = union(np.array(keep_ratios), middle).mean() < fetched
        low, high = (middle, high) if fewer else (low, middle)
    return low


class _Geometry(NamedTuple):
    """For each rank. All but the first two are `[ranks, 2]`: inside its node, and beyond it."""

    tokens: Array  # of its part
    speeds: Array  # bytes a second
    row_peers: Array
    row_tokens: Array
    peers: Array  # in its column, as are the rest
    peer_tokens: Array
    peer_padded: Array
    ring_tokens: Array
    ring_gradients: Array


@functools.lru_cache(maxsize=256)
def _geometry(job: Job, split: Split) -> _Geometry:
    nodes, ranks = job.nodes, range(len(job.nodes))
    sizes = [sum(job.shards[rank] for rank in split.row(part)) for part in range(split.parts)]
    size, sums = split.ring(nodes), [[[0, 0] for _ in ranks] for _ in range(7)]
    for rank in ranks:
        part, column = split.place(rank)
        row_peers, row_tokens, peers, tokens, padded, around, back = (each[rank] for each in sums)
        for peer in set(split.row(part)) - {rank}:
            row_peers[nodes[peer] != nodes[rank]] += 1
            row_tokens[nodes[peer] != nodes[rank]] += job.shards[peer]
        far = [nodes[peer] != nodes[rank] for peer in split.column(column)]
        for other in set(range(split.parts)) - {part}:
            peers[far[other]] += 1
            tokens[far[other]] += sizes[other]
            padded[far[other]] += -(-sizes[other] // GROUP) * GROUP
        ring = Ring(part, split.parts, size)
        for offset in ring.offsets:
            for step in range(size):
                source = ring.source(offset, step)
                if source != part:
                    around[far[ring.before if step else source]] += sizes[source]
                if (taker := ring.after if step < size - 1 else source) != part:
                    back[far[taker]] += sizes[source]
    sharing, cluster = Counter(nodes), job.cluster
    speeds = [(cluster.inside_gb, cluster.between_gb / sharing[node]) for node in nodes]
    own = np.array([sizes[split.place(rank)[0]] for rank in ranks], dtype=float)
    return _Geometry(own, 1e9 * np.array(speeds), *np.array(sums, dtype=float))


def _bytes(job: Job, block: Block, split: Split) -> tuple[Array, Array]:
    """For a head on a rank: in the exchange of heads `[ranks, 2]`; of keys `[heads, ranks, 2]`."""
    at, row = _geometry(job, split), job.batch * job.head_dim * job.itemsize
    passes = job.forwards + job.backward
    exchange = passes * row * (4 * at.row_tokens + job.text * at.row_peers)
    text = (
        job.text
        * at.peers
        * (job.forwards * job.batch * (job.head_dim + 1) * 4 + job.backward * row)
    )
    keys = text + 2 * row * (passes * at.ring_tokens + job.backward * at.ring_gradients)
    if block.far is not None:
        left = 1, _ROUNDED_BYTES  # inside a node, and beyond it
        exchange, keys = exchange * left, keys * block.far * left
    if block.keep_ratios is None or block.far is not None or split.parts == 1:
        return exchange, np.broadcast_to(keys, (block.heads, *keys.shape))
    scored = (block.rank or job.head_dim) * job.itemsize
    sampled = min(1.0, SAMPLE / sum(job.shards))
    choosing = job.batch * (
        at.peer_tokens * (sampled * scored + 4 * (block.cap < 1))
        + at.peer_padded / block.group * (CENTRES * (scored + 4) + 4)
        + np.ceil(at.tokens / block.group)[:, None] * at.peer_padded / 8
    )
    # Neighbouring groups choose much the same keys. Until it is measured, this is a guess.
    groups = dict(block.independent_groups).get(split, math.sqrt(at.tokens.max() / block.group))
    wanted = union(np.array(block.keep_ratios), groups).clip(max=block.cap)[:, None, None]
    fetched = 2 * row * (wanted * at.peer_tokens + at.peer_padded / CUBE)
    asking = passes * job.batch * at.peer_padded / 8
    return exchange, text + choosing + asking + (passes + job.backward) * fetched


def traffic(job: Job, block: Block, split: Split, owned: Owned) -> tuple[float, float]:
    """The bytes that all ranks send, inside nodes and between them."""
    exchange, keys = _bytes(job, block, split)
    total = np.zeros(2)
    for column, heads in enumerate(owned):
        ranks = list(split.column(column))
        total += len(heads) * exchange[ranks].sum(0) + keys[list(heads or (0,))][:, ranks].sum(
            (0, 1)
        )
    return float(total[0]), float(total[1])


def head_seconds(job: Job, block: Block, split: Split) -> tuple[float, ...]:
    """What each head adds to the time of the slowest rank that could get it."""
    at, gpu, (exchange, keys) = _geometry(job, split), job.cluster.card, _bytes(job, block, split)
    costs = gpu.times(job.head_dim).costs(job.forwards, job.backward)
    passes, rates = job.forwards + job.backward, np.full(block.heads, costs.dense)
    if block.keep_ratios is not None:
        rates = costs.sparse(np.array(block.keep_ratios))
    fetches = block.keep_ratios is not None and block.far is None
    copies = 4 * _COPIES_TO_EXCHANGE * (split.columns > 1)
    copies += (split.parts - 1) * (_COPIES_TO_MERGE + _COPIES_TO_FETCH * fetches)
    copying = passes * copies * job.head_dim * job.itemsize / (1e9 * gpu.copy_gb)
    compute = job.batch * at.tokens * (rates[:, None] * (sum(job.shards) + job.text) + copying)
    # Keys travel while earlier ones are attended. Heads must arrive before any work starts.
    seconds = np.maximum(compute, (keys / at.speeds).sum(-1)) + (exchange / at.speeds).max(-1)
    return tuple(float(f"{each:.9g}") for each in seconds.max(1))


def fixed_seconds(job: Job, block: Block, split: Split) -> float:
    """Latencies and launches, which do not depend on the heads."""
    at, cluster = _geometry(job, split), job.cluster
    latencies = np.array([cluster.inside_latency_ms, cluster.between_latency_ms])
    exchange, keys = (((peers > 0) * latencies).max() for peers in (at.row_peers, at.peers))
    sparse = block.keep_ratios is not None
    rounds = (split.parts - 1) * (keys + sparse * cluster.card.call_ms) + 4 * sparse * keys
    return float((job.forwards + job.backward) * (2 * exchange + rounds) / 1000)


def costs_between_nodes(job: Job, split: Split) -> tuple[float, float]:
    """The times for one far group's keys, and for the exchange of heads, to reach a node.

    Both are over that of dense attention.
    """
    tokens, ranks = sum(job.shards), len(job.nodes)
    per_pair = job.cluster.card.times(job.head_dim).costs(1, False).dense
    dense = max(1e-12, per_pair * tokens**2 / ranks)
    row = job.head_dim * job.itemsize / (1e9 * job.cluster.between_gb) / dense
    exchanged = 4 * _geometry(job, split).row_tokens[:, 1].sum() / split.columns
    nodes = len(set(job.nodes))
    return 2 * tokens / nodes * row, float(exchanged / nodes * row)


def head_memory(job: Job, block: Block, split: Split) -> float:
    """The bytes that a rank holds for each of its heads while the block attends."""
    tokens = _geometry(job, split).tokens.max() + job.text
    # q, k, v and the output, with their gradients. Parts add keys in flight and float32 sums.
    tensors = (4 + 8 * (split.parts > 1)) * (1 + job.backward)
    bits = 0 if block.keep_ratios is None else sum(job.shards) / GROUP / 8
    return float(job.batch * tokens * (tensors * job.head_dim * job.itemsize + bits))
