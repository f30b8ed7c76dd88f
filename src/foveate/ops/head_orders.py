"""Gives each head the token order in which the queries of a group are most alike.

A group shares one selection of keys, so it errs less when its queries want the same keys. Heads
differ in that: some follow one place through all frames, and others attend within a frame. Each
order is judged by a sample of pairs of queries that it puts into the same group. The choice is made
on the device for every call, so nothing waits for it.
"""

import math

import torch
from torch import Tensor

from foveate.devices import resident
from foveate.kernels import GROUP
from foveate.ops.order import Grid, Layout, layout_of, spread

HEAD_STRETCHES = (1.0, 4.0, 0.25, 16.0, 1 / 16)
"""The orders that a head may take, as `cube_order` names them. The first one wins a tie."""

_PAIRS = 512  # with half as many, one head in five got another order than all its queries gave
_CPU = torch.device("cpu")


@resident
def _paired_rows(grid: Grid) -> Tensor:
    """A sample of the video's rows, followed by a partner of each in every order."""
    tokens = math.prod(grid)
    rows = spread(_PAIRS, tokens, _CPU)
    # Flipping low bits of a position leads to another one in the same group.
    flips = 1 + torch.arange(len(rows), device=_CPU) * 37 % (GROUP - 1)
    orders = (layout_of(grid, _CPU, stretch=each).keys[:tokens] for each in HEAD_STRETCHES)
    partners = [each[(each.argsort()[rows] ^ flips).clamp(max=tokens - 1)] for each in orders]
    return torch.cat([rows.int(), *partners])


def choose_stretches(video_q: Tensor, grid: Grid) -> Tensor:
    """`[heads]`: each one's index into `HEAD_STRETCHES`, from the queries of the video alone."""
    sampled = video_q.index_select(1, _paired_rows(video_q.device, grid))
    sampled = sampled.unflatten(1, (1 + len(HEAD_STRETCHES), -1))
    differences = sampled[:, 1:] - sampled[:, :1]
    precision = torch.promote_types(video_q.dtype, torch.float32)
    distances: Tensor = torch.linalg.vector_norm(differences, dim=-1, dtype=precision)
    return distances.square().sum((0, 2)).argmin(0)


@resident
def _all_orders(grid: Grid, text: int, text_first: bool) -> Tensor:
    mask = torch.ones(1, text, device=_CPU) if text else None
    layouts = (layout_of(grid, _CPU, mask, text_first, each) for each in HEAD_STRETCHES)
    return torch.stack([each.queries for each in layouts])


def with_stretches(layout: Layout, grid: Grid, stretches: Tensor) -> Layout:
    """`layout`, with each head's queries in the order that `choose_stretches` gave it."""
    text = 0 if layout.text_mask is None else layout.text_mask.shape[1]
    orders = _all_orders(stretches.device, grid, text, layout.text_start == 0)
    return layout._replace(queries=orders.index_select(0, stretches))
