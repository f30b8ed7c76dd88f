"""The nested token order, and where video and text tokens lie in a sequence."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.devices import resident
from foveate.kernels import GROUP
from foveate.ops.tracing import is_traced

Grid = tuple[int, int, int]

STRETCHES = (1.0, 4.0, 16.0, 0.25)
"""The token orders that a model may take, as `cube_order` names them. Stored states index them."""


class Layout(NamedTuple):
    """Which rows of q form each group, and which rows of k and v form each cube.

    The orders are int32 row numbers, padded with -1 to whole groups. `queries` names every row of
    q once. Where no gradient is needed it may be `[heads, rows]`, which gives each head its own
    groups, with the padding in the same places.

    `keys` names the keys that can be selected; the other rows of k are text keys, which
    start at `text_start` and are attended where `text_mask` `[batch, text tokens]` is true. A
    float32 mask gives each of them a weight instead, by which its softmax term is multiplied.
    """

    queries: Tensor
    keys: Tensor
    text_mask: Tensor | None = None
    text_start: int = 0

    @property
    def groups(self) -> int:
        """How many there are of queries, the text's included."""
        return self.queries.shape[-1] // GROUP

    @property
    def video_queries(self) -> Tensor:
        """The order of the video's queries, which come before those of the text."""
        return self.queries[..., : self.keys.shape[0]]

    @property
    def video_start(self) -> int:
        """The row of the video's first token."""
        return 0 if self.text_mask is None or self.text_start else self.text_mask.shape[1]

    def video(self, x: Tensor) -> Tensor:
        """The rows of `x` `[batch, tokens, ...]` that are not text."""
        if self.text_mask is None:
            return x
        return x[:, : self.text_start] if self.text_start else x[:, self.video_start :]


def key_mask(text_mask: Tensor | None, text_start: int, tokens: int) -> Tensor | None:
    """`[batch, tokens]` for dense attention: the text's mask, and true for the video."""
    if text_mask is None:
        return None
    return pad(text_mask, (text_start, tokens - text_start - text_mask.shape[1]), value=True)


def cube_order(grid: Grid, stretch: float = 1.0) -> Tensor:
    """Raster indices, ordered so that every aligned run of 2^n tokens is compact in the video.

    Each run is halved across its longest side, and of equal sides time goes last, since frames are
    most alike. Sides that are powers of two give exact cubes: 8×4×4 for 128 tokens, 4×4×4 for 64.
    Other grids give near-cubes, with no padding between them. `stretch` makes runs that many
    times as long in time as they are wide: at 16, 128 tokens are 32×2×2.
    """
    tokens = int(math.prod(grid))  # the sides may be NumPy's
    position = torch.arange(tokens, device="cpu")
    coordinates = torch.stack(torch.unravel_index(position, [*map(int, grid)]), 1)
    order = position
    weights = torch.tensor([0.999, stretch, stretch], dtype=torch.float64, device="cpu")
    for level in range((tokens - 1).bit_length(), 1, -1):
        run = position >> level
        points = coordinates[order]
        filled = torch.cat([points, points[-1:].expand(-tokens % (1 << level), 3)])
        low, high = filled.view(-1, 1 << level, 3).aminmax(dim=1)
        axis = ((high - low + 1) * (high > low) * weights).argmax(1)[run]
        along = points.gather(1, axis[:, None])[:, 0]
        order = order[(run * max(grid) + along).argsort(stable=True)]
    return order


def in_groups(order: Tensor) -> Tensor:
    """An order `[..., rows]` as `[..., groups, GROUP]`."""
    return order.unflatten(-1, (-1, GROUP))


def rows_by_head(x: Tensor, order: Tensor) -> Tensor:
    """`[batch, heads, rows, ...]`: the rows of `x` in an order. Padding gives row 0."""
    heads = torch.arange(x.shape[2], device=x.device)[:, None]
    return x[:, order.clamp(min=0), heads]


def whole_groups(rows: Tensor) -> Tensor:
    """`rows` as an order: int32, padded with -1."""
    return pad(rows.to(torch.int32), (0, -rows.shape[0] % GROUP), value=-1)


@resident
def first_rows(count: int) -> Tensor:
    """The order of so many rows that are in order already."""
    return whole_groups(torch.arange(count, device="cpu"))


def spread(count: int, among: int, device: torch.device, turn: int = 0) -> Tensor:
    """`count` distinct positions below `among`, one from each of `count` equal stretches.

    The place within a stretch is scrambled, so that no period of the video can hide from the
    sample. Each `turn` gives other places.
    """
    count = min(count, among)
    stretch = torch.arange(count + 1, device=device)
    edges = stretch * among // count
    mixed = (stretch[:-1] + turn * count + 1) * 2654435761 % 2**31
    return edges[:-1] + (mixed * mixed >> 24) % edges.diff()


@resident
def spread_once(count: int, among: int, turn: int = 0) -> Tensor:
    """`spread` as int32, for a result that is asked for often."""
    return spread(count, among, torch.device("cpu"), turn).int()


def spread_rows(video: Tensor, count: int, turn: int) -> Tensor:
    """`count` tokens from all over `video` `[batch, tokens, ...]`, other ones at each `turn`."""
    return video[:, spread(count, video.shape[1], video.device, turn)]


@resident
def _order(grid: Grid, stretch: float, start: int, text: int) -> Tensor:
    text_rows = torch.arange(text, device="cpu") + (0 if start else math.prod(grid))
    return torch.cat([whole_groups(cube_order(grid, stretch) + start), whole_groups(text_rows)])


@torch.library.custom_op("foveate::video_order", mutates_args=())
def video_order(
    device: torch.device, grid: Sequence[int], stretch: float, start: int, text: int
) -> Tensor:
    """The order of a video whose tokens begin at row `start`, and then of `text` other rows."""
    return _order(device, tuple(grid), stretch, start, text).clone()


@video_order.register_fake
def _(device: torch.device, grid: Sequence[int], stretch: float, start: int, text: int) -> Tensor:
    groups = (math.prod(grid) + GROUP - 1) // GROUP + (text + GROUP - 1) // GROUP
    return torch.empty(groups * GROUP, dtype=torch.int32, device=device)


def layout_of(
    grid: Grid,
    device: torch.device,
    text_mask: Tensor | None = None,
    text_first: bool = False,
    stretch: float = 1.0,
) -> Layout:
    """The layout of self-attention over a video and its text. Text queries get the last groups."""
    order = video_order if is_traced() else _order
    text = 0 if text_mask is None else text_mask.shape[1]
    video = order(device, grid, stretch, text if text_first else 0, 0)
    if text_mask is None:
        return Layout(video, video)
    start = 0 if text_first else grid[0] * grid[1] * grid[2]
    return Layout(
        order(device, grid, stretch, text if text_first else 0, text), video, text_mask, start
    )
