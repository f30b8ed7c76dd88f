"""Where the video lies among the tokens of a pass, and how those are spread over the ranks."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from foveate.ops.order import Grid
from foveate.ops.placement import Placement, Text
from foveate.runtime.call import LAST

if TYPE_CHECKING:
    from foveate.distributed.division import Division


class TokenSequence:
    """The sequence of one forward pass. The arguments are as in `ModelCall` and `StepPlan`."""

    def __init__(
        self,
        grid: Grid,
        video_start: int | None,
        text_mask: Tensor | None,
        stretch: float,
        division: "Division | None",
    ) -> None:
        self.grid, self.video_start, self.text_mask = grid, video_start, text_mask
        self.stretch, self.division = stretch, division
        self.placements: dict[int, Placement] = {}
        self._text_rows: dict[int, int] = {}
        self._mask_hides_video: bool | None = None

    def tokens_before(self, others: int) -> int:
        """How many of the `others` in a sequence come before the video."""
        if others and self.video_start is None:
            raise ValueError(
                f"attention got {others} tokens besides the grid {self.grid}; set ModelSpec.video"
            )
        return others if self.video_start == LAST else min(self.video_start or 0, others)

    def shift(self, x: Tensor) -> int:
        """By how much to roll a sequence whose video lies in the middle, so that it comes first."""
        others = x.shape[1] - math.prod(self.grid)
        before = 0 if self.division or others <= 0 else self.tokens_before(others)
        return before if before < others else 0

    def placement(self, layer: int, k: Tensor, key_mask: Tensor | None) -> Placement:
        """Where a layer's tokens are, once they are rolled by `shift`."""
        if layer not in self.placements:
            self.placements[layer] = self._place(layer, k, key_mask)
        return self.placements[layer]

    def hides_video(self, key_mask: Tensor | None) -> bool:
        """Whether the mask of a layer that has its `placement` hides some of the video."""
        return key_mask is not None and bool(self._mask_hides_video)

    def _place(self, layer: int, k: Tensor, key_mask: Tensor | None) -> Placement:
        division = self.division
        rows = math.prod(self.grid) if division is None else division.gathered_rows(layer)
        if (count := k.shape[1] - rows) < 0:
            raise ValueError(f"attention got {k.shape[1]} tokens, fewer than the grid {self.grid}")
        before, mask, text = self.tokens_before(count), self.text_mask, None
        first = division is None and before == count
        if key_mask is not None:
            shown, mask = key_mask.roll(-before, 1).split([key_mask.shape[1] - count, count], 1)
            if self._mask_hides_video is None:  # this waits for the GPU, so it is read only once
                self._mask_hides_video = not (shown == 1).all()
        if count and mask is None:
            text = Text(k.new_ones(len(k), count, dtype=torch.bool), first, padded=False)
        elif count and mask is not None:
            text = Text(mask.to(k.device).expand(len(k), count).contiguous(), first)
        if division is not None:
            return division.placement(layer, text, k.device)
        earlier = self.placements.get(layer - 1)
        if earlier and earlier.device == k.device and text is None and earlier.text is None:
            return earlier  # which has its layout made
        return Placement(self.grid, self.stretch, text, k.device)

    def to_heads(self, layer: int, x: Tensor, shared: bool) -> Tensor:
        """As `Exchange.to_heads`. Ranks keep any other tokens after the video."""
        assert self.division is not None
        text = self._text_rows.setdefault(layer, x.shape[1] - self.division.rows)
        x = x.roll(-before, 1) if (before := self.tokens_before(text)) else x
        return self.division.exchange(layer, text).to_heads(x, shared)

    def to_tokens(self, layer: int, x: Tensor, shared: bool) -> Tensor:
        assert self.division is not None
        x = self.division.exchange(layer, self._text_rows[layer]).to_tokens(x, shared)
        return x.roll(before, 1) if (before := self.tokens_before(self._text_rows[layer])) else x
