"""`foveate.VideoAttention`, which stands in for the attention calls of any DiT."""

import math
from typing import Any

from torch import Tensor, nn

from foveate.models.processor import Processor
from foveate.ops.order import Grid, key_mask
from foveate.sparsity.plan import Plan


class _Block(Processor):
    UNPLANNED = "call VideoAttention.begin at the start of each forward pass"

    def __init__(self) -> None:
        super().__init__(None)
        self.text_mask: Tensor | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        text = 0 if self.text_mask is None else self.text_mask.shape[1]
        mask = key_mask(self.text_mask, q.shape[1] - text, q.shape[1])
        return self.attend(q, k, v, mask).unflatten(2, q.shape[2:])


class VideoAttention(nn.Module):
    """The self-attention of all of a model's blocks. It is dense until `foveate.apply(model)`.

    `attention[i]` is block i's call, from q, k and v to the output. All four are `[batch, tokens,
    heads, head_dim]`, with any text after the video. It has no parameters.
    """

    def __init__(self, blocks: int, heads: int, head_dim: int) -> None:
        super().__init__()
        for name, value in (("blocks", blocks), ("heads", heads), ("head_dim", head_dim)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a positive integer, not {value!r}")
        self._shape, self._blocks = (heads, head_dim), [_Block() for _ in range(blocks)]
        self._patch: Any = None

    def __getitem__(self, block: int) -> _Block:
        return self._blocks[block]

    def begin(
        self,
        x: Tensor,
        grid: Grid,
        *,
        noise: Tensor | float | None = None,
        text_mask: Tensor | None = None,
        branch: Any = None,
    ) -> Tensor:
        """Start a pass, and return this rank's rows of `x`.

        Args:
            x: the video's tokens `[batch, tokens, ...]`, in the raster order of `grid` (t, h, w).
            noise: the noise level, from 1 down to 0. Generation needs it to leave dense attention.
            text_mask: bool `[batch, text tokens]`, if the blocks attend jointly with text.
            branch: what tells guidance branches apart under reuse, such as the text or a name.
        """
        if len(grid) != 3 or x.ndim < 2 or math.prod(grid) != x.shape[1]:
            raise ValueError(f"x of shape {list(x.shape)} does not have the tokens of grid {grid}")
        for block in self._blocks:
            block.text_mask = text_mask
            block.plan, block.route = Plan(), None
        if self._patch is not None:
            self._patch.begin(x, (grid[0], grid[1], grid[2]), noise, text_mask, branch)
        return self.shard(x)

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's rows of anything else that has one for each token, such as positions."""
        return x if self._patch is None else self._patch.shard(x, dim)

    def end(self, x: Tensor) -> Tensor:
        """End the pass, and return all tokens of `x` `[batch, this rank's tokens, width]`."""
        return x if self._patch is None else self._patch.end(x)
