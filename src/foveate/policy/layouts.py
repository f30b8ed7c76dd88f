"""Chooses a block's split and its heads' ranks. A pure function, so all ranks hold one plan."""

import functools
from typing import NamedTuple

from foveate.policy import layout_costs
from foveate.policy.balance import Owned, assign
from foveate.policy.layout_costs import Block, Job
from foveate.policy.splits import Split

MEMORY_SHARE = 0.25
"""Of a GPU's memory, for one block's attention."""


class Choice(NamedTuple):
    """`owned` has each column's heads, and `loads` its seconds."""

    split: Split
    owned: Owned
    loads: tuple[float, ...]
    memory: float

    @property
    def seconds(self) -> float:
        return max(self.loads)


@functools.lru_cache(maxsize=4096)
def choose(job: Job, block: Block, splits: tuple[Split, ...]) -> Choice:
    """The fastest that keeps to the memory cap or, if none does, the one that needs the least."""
    cap = MEMORY_SHARE * job.cluster.card.memory_gib * 2**30
    sizes = {split: layout_costs.head_memory(job, block, split) for split in splits}
    fewest = {split: -(-block.heads // split.columns) for split in splits}
    cap = max(cap, min(fewest[split] * sizes[split] for split in splits))
    options = []
    for number, split in enumerate(splits):
        if fewest[split] * sizes[split] <= cap:
            each = layout_costs.head_seconds(job, block, split)
            fixed = layout_costs.fixed_seconds(job, block, split)
            options.append((fixed + max(sum(each) / split.columns, *each), number, each, fixed))
    best = None
    for at_least, number, each, fixed in sorted(options):
        if best is not None and at_least >= best.seconds:
            break
        split = splits[number]
        most = min(block.heads, max(fewest[split], int(cap // sizes[split])))
        owned = assign(each, split.columns, most)
        loads = tuple(fixed + sum(each[head] for head in heads) for heads in owned)
        if best is None or max(loads) < best.seconds:
            best = Choice(split, owned, loads, sizes[split] * max(map(len, owned)))
    assert best is not None
    return best
