"""Times each rank's share of one layer's sparse attention on one GPU, for heads that are skewed.

Shares of keys are log-uniform from 2% to 40%. Each rank's heads and queries run over every part's
keys in turn, with selection, forward and backward. Transfers are not included.
"""

import math
import random
from collections.abc import Iterator
from statistics import fmean

import torch

from foveate.devices import best_device, compute_dtype, milliseconds
from foveate.distributed.parts import in_order
from foveate.kernels import GROUP
from foveate.ops.backends import AUTO
from foveate.ops.order import Layout
from foveate.ops.selection import select
from foveate.ops.sources import Source, Total
from foveate.policy.balance import Owned, by_index, shard_sizes
from foveate.policy.cluster import Cluster
from foveate.policy.layout_costs import Block, Job
from foveate.policy.layouts import choose
from foveate.policy.splits import Split, all_splits

RANKS, HEAD_DIM = 8, 128


def skewed(heads: int, seed: int) -> tuple[float, ...]:
    dice = random.Random(seed)
    return tuple(math.exp(dice.uniform(math.log(0.02), math.log(0.4))) for _ in range(heads))


def rank_ms(sizes: list[int], part: int, shares: list[float]) -> float:
    device, size = best_device(), sizes[part]
    if not (size and shares):
        return 0.0
    q, k, v = torch.randn(
        3, 1, sum(sizes), len(shares), HEAD_DIM, device=device, dtype=compute_dtype(device)
    )
    q, keep, queries = (
        q[:, :size],
        torch.tensor(shares, device=device)[:, None],
        in_order(size, device),
    )

    def share() -> None:
        chosen = select(q, k, Layout(queries, in_order(sum(sizes), device)), keep, AUTO)
        words = chosen.split([-(-n // GROUP) * GROUP // 32 for n in sizes], 3)
        sources = [
            Source(
                size,
                keys,
                values,
                Layout(queries, in_order(keys.shape[1], device)),
                bits,
                True,
                AUTO,
            )
            for keys, values, bits in zip(k.split(sizes, 1), v.split(sizes, 1), words, strict=True)
        ]
        total = Total(q, size)
        for source in sources:
            total.add(*source.forward(q))
        out, lse = total.of(text=False)
        for source in sources:
            source.backward(q, (out.to(q.dtype), lse, total.peak), q)

    share()
    return milliseconds(share, device, 0.06)


def times(job: Job, shares: tuple[float, ...], split: Split, owned: Owned) -> list[float]:
    sizes = [sum(job.shards[rank] for rank in split.row(part)) for part in range(split.parts)]
    places = map(split.place, range(RANKS))
    return [rank_ms(sizes, part, [shares[h] for h in owned[column]]) for part, column in places]


def imbalances(heads: int, tokens: int, draws: int = 3) -> Iterator[tuple[float, float]]:
    """For each random draw, how much slower the slowest rank is than the mean rank.

    Each pair has the figure for the planner's assignment of heads, and for one by index.
    """
    shards = shard_sizes(tokens, RANKS, GROUP)
    job = Job(Cluster(), (0,) * RANKS, shards, 1, HEAD_DIM, 2, backward=True)
    for seed in range(draws):
        shares = skewed(heads, seed)
        split, owned, *_ = choose(job, Block(heads, shares), all_splits(RANKS))
        plans = (split, owned), (Split(1, RANKS), by_index(heads, RANKS))
        planned, plain = (times(job, shares, *plan) for plan in plans)
        yield max(planned) / fmean(planned) - 1, max(plain) / fmean(plain) - 1
