"""One call's inputs, and what both families of attention kernels derive from them first."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels import CUBE
from foveate.kernels.pool import pool
from foveate.kernels.rows import count_bits


class Call(NamedTuple):
    """The arguments of `ops.sparse.attend`, which describes them."""

    q: Tensor
    k: Tensor
    v: Tensor
    selection: Tensor
    query_order: Tensor
    key_order: Tensor
    text_mask: Tensor | None
    text_start: int
    tail: bool


class Shared(NamedTuple):
    """Keys that every group attends: the `pooled` means of the tail's cubes, then the text.

    k and v are `[batch, keys, heads, d]`. `weights` `[batch, keys]` says how many tokens each
    stands for; a kernel subtracts from a cube's weight the keys that the group selected in it.
    """

    k: Tensor
    v: Tensor
    weights: Tensor
    pooled: int


class Work(NamedTuple):
    """An item is one group of one head. `counts` gives its keys, `schedule` the order of work."""

    call: Call
    shared: Shared
    counts: Tensor
    schedule: Tensor


@triton.jit(do_not_specialize=["words"])
def _count(selection: tl.tensor, counts: tl.tensor, words: tl.tensor) -> None:
    item = tl.program_id(0).to(tl.int64)
    total = tl.zeros([1024], tl.int32)
    for start in range(0, words, 1024):
        word = start + tl.arange(0, 1024)
        total += count_bits(tl.load(selection + item * words + word, word < words, other=0))
    tl.store(counts + item, tl.sum(total))


def count_selected(selection: Tensor) -> Tensor:
    """`[batch, heads, groups]`, the keys that each group selected."""
    counts = selection.new_empty(selection.shape[:3])
    _count[(counts.numel(),)](selection, counts, selection.shape[3])
    return counts


def _longest_first(counts: Tensor) -> Tensor:
    # Long items go first, so that none is left to finish alone. A head's items stay together,
    # unless they stand far out as text queries do, so that its keys stay in L2.
    usual = counts.sum(2, keepdim=True, dtype=torch.float32) / counts.shape[2]
    cost = torch.where(counts > 2 * usual, counts, usual)
    return cost.flatten().argsort(descending=True, stable=True)


def _shared(call: Call, longest_value: Tensor | None) -> Shared:
    batch = call.k.shape[0]
    parts = []
    if call.tail or longest_value is not None:
        mean_v, sizes = pool(call.v, call.key_order, longest_value)
    if call.tail:
        parts.append((pool(call.k, call.key_order)[0], mean_v, sizes.expand(batch, -1)))
    if (mask := call.text_mask) is not None:
        text_k, text_v = (
            x.narrow(1, call.text_start, mask.shape[1]).masked_fill(~mask[:, :, None, None], 0)
            for x in (call.k, call.v)
        )
        parts.append((text_k, text_v, mask.float()))
    if not parts:
        parts.append((call.k[:, :0], call.v[:, :0], call.k.new_empty(batch, 0).float()))
    k, v, weights = (
        (torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]).contiguous()
        for pieces in zip(*parts, strict=True)
    )
    return Shared(k, v, weights, call.key_order.shape[0] // CUBE if call.tail else 0)


def prepare(call: Call, longest_value: Tensor | None = None) -> Work:
    """`longest_value` `[batch, cubes, heads]`, if given, receives each cube's largest norm in v."""
    call = call._replace(selection=call.selection.contiguous())
    shared = _shared(call, longest_value)
    counts = count_selected(call.selection)
    return Work(call, shared, counts, _longest_first(counts))
