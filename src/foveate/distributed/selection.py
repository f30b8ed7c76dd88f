"""Selection among keys that lie on several ranks, with the result that one process would get.

Keys stay where they are. All parts share the sample that sets the thresholds, each sends its mean
queries to the others, and a key's owner marks it for every group.
"""

import math

import torch
from torch import Tensor

from foveate.distributed.parts import Parts, in_order
from foveate.distributed.transport import Transport
from foveate.kernels import CENTRES, GROUP
from foveate.ops.bits import any_group, pack, unpack
from foveate.ops.scoring import Criteria, importance
from foveate.ops.selection import sampled
from foveate.ops.selector import Selector


def words_of(parts: Parts) -> list[int]:
    """How many words of a selection stand for each part's keys."""
    return [-(-size // GROUP) * GROUP // 32 for size in parts.sizes]


def select_across(
    transport: Transport,
    parts: Parts,
    q: Tensor,
    k: Tensor,
    selector: Selector,
    keep: Tensor,
    cap: float,
) -> Tensor:
    """This part's groups' selection among all parts' keys, laid end to end in whole groups.

    `selector` and `keep` `[..., heads, 1]` are for this rank's heads. With a `cap` below 1, the
    groups together select at most that share of the other parts' keys.
    """
    own, device, (batch, _, heads, _) = transport.rank, q.device, q.shape
    size, groups = parts.sizes[own], [-(-size // selector.group) for size in parts.sizes]
    q, k = selector.scoring(q[:, : max(1, size)], k[:, : max(1, size)])
    positions, order = sampled(math.prod(parts.grid), device), in_order(max(1, size), device)
    sample = parts.key_sample(own, device).collect(transport, k)
    rows, scoring = in_order(len(positions), device)[: len(positions)], selector.scoring_rows(order)
    keep = keep.expand(batch, heads, len(scoring))
    found = selector.backend.aim(q, scoring.flatten(), sample, rows, positions, keep)

    def of_all(x: Tensor, dim: int, each: int) -> Tensor:
        sizes = [each * count for count in groups]
        return torch.cat(transport.gather(x.narrow(dim, 0, sizes[own]), dim, sizes), dim)

    means, normalisers = of_all(found.means, 1, CENTRES), of_all(found.normalisers, 2, CENTRES)
    criteria = Criteria(means, normalisers, of_all(found.thresholds, 2, 1))
    marked = criteria.thresholds.new_empty(batch, heads, sum(groups), 0)
    if size:
        marked = selector.backend.mark(criteria, k, order, size, parts.positions(own, device))
    shapes = [(batch, heads, groups[own], words) for words in words_of(parts)]
    selection = torch.cat(transport.swap(marked.split(groups, 2), shapes), 3)
    if cap >= 1:
        return selection
    return selection & _allowed(transport, parts, criteria, groups, k[:, :size], selection, cap)


def _allowed(
    transport: Transport,
    parts: Parts,
    criteria: Criteria,
    groups: list[int],
    k: Tensor,
    selection: Tensor,
    cap: float,
) -> Tensor:
    """A bit mask of this part's own keys, and of the selected remote keys that weigh most."""
    own, padded = transport.rank, [32 * words for words in words_of(parts)]
    runs = [CENTRES * count for count in groups]
    pieces = criteria.means.split(runs, 1), criteria.normalisers.split(runs, 2)
    weights = k.new_zeros(transport.count, k.shape[0], k.shape[2], padded[own], dtype=torch.float32)
    for part, (means, normalisers) in enumerate(zip(*pieces, strict=True)):
        if part != own and groups[part] and k.shape[1]:
            weights[part, :, :, : k.shape[1]] = importance(means, normalisers, k)
    weight = torch.cat(transport.swap(list(weights), [(*weights.shape[1:3], n) for n in padded]), 2)
    weight.masked_fill_(~unpack(any_group(selection)), -1.0)
    mine = slice(sum(padded[:own]), sum(padded[: own + 1]))
    weight[..., mine] = -1.0
    most = int(cap * (sum(parts.sizes) - parts.sizes[own]))
    allowed = torch.zeros_like(weight, dtype=torch.bool).scatter_(
        2, weight.topk(most).indices, True
    )
    allowed[..., mine] = True
    return pack(allowed)[:, :, None]
