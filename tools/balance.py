"""Times each rank's share of one block's sparse attention on one GPU, for heads that are skewed.

    python tools/balance.py

Shares of keys are log-uniform from 2% to 40%. Each rank's heads and queries run over every part's
keys in turn, with selection, forward and backward. Transfers are not included.
"""

import math
import random
import time
from statistics import fmean

import torch

from foveate.devices import best_device, compute_dtype, device_name, milliseconds
from foveate.kernels import GROUP
from foveate.ops.order import Layout
from foveate.ops.selection import select
from foveate.parallel.balance import Owned, by_index, shard_sizes
from foveate.parallel.cluster import Cluster
from foveate.parallel.costs import Block, Job
from foveate.parallel.parts import in_order
from foveate.parallel.planner import choose
from foveate.parallel.sources import Source, Total
from foveate.parallel.splits import Split, all_splits

RANKS, HEAD_DIM = 8, 128


def skewed(heads: int, seed: int) -> tuple[float, ...]:
    dice = random.Random(seed)
    return tuple(math.exp(dice.uniform(math.log(0.02), math.log(0.4))) for _ in range(heads))


def rank_ms(sizes: list[int], part: int, shares: list[float]) -> float:
    device, size = best_device(), sizes[part]
    q, k, v = torch.randn(
        3, 1, sum(sizes), len(shares), HEAD_DIM, device=device, dtype=compute_dtype(device)
    )
    q, keep, queries = (
        q[:, :size],
        torch.tensor(shares, device=device)[:, None],
        in_order(size, device),
    )

    def share() -> None:
        chosen = select(q, k, Layout(queries, in_order(sum(sizes), device)), keep, "auto")
        words = chosen.split([-(-n // GROUP) * GROUP // 32 for n in sizes], 3)
        sources = [
            Source(
                size,
                keys,
                values,
                Layout(queries, in_order(keys.shape[1], device)),
                bits,
                True,
                "auto",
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


def main() -> None:
    job = Job(Cluster(), (0,) * 128, shard_sizes(520_000, 128, GROUP), 1, 256, 2, backward=True)
    job, start = job._replace(nodes=tuple(rank // 8 for rank in range(128))), time.perf_counter()
    for block in range(42):
        choose(job, Block(24, skewed(24, block)), all_splits(128))
    print(f"Planning 128 ranks and 42 blocks took {time.perf_counter() - start:.2f} s")
    print(device_name(best_device()))
    for heads, tokens in ((40, 75_600), (24, 118_800), (12, 75_600)):
        shards = shard_sizes(tokens, RANKS, GROUP)
        job = Job(Cluster(), (0,) * RANKS, shards, 1, HEAD_DIM, 2, backward=True)
        for seed in range(3):
            shares = skewed(heads, seed)
            split, owned, *_ = choose(job, Block(heads, shares), all_splits(RANKS))
            hybrid = choose(job, Block(heads, shares), (Split(2, RANKS // 2),))[:2]
            line = f"{heads} heads, {tokens} tokens, seed {seed}:"
            for name, plan in (
                (f"planned ({split})", (split, owned)),
                *[("heads:4", hybrid)] * (heads < 2 * RANKS),
                ("by index", (Split(1, RANKS), by_index(heads, RANKS))),
            ):
                each = times(job, shares, *plan)
                line += (
                    f" {name} {max(each):.1f} ms, {max(each) / fmean(each) - 1:+.1%} over the mean;"
                )
            print(line, flush=True)


if __name__ == "__main__":
    main()
