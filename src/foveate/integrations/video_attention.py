"""`foveate.VideoAttention`, which stands in for the attention calls of any DiT."""

import math
from typing import Protocol

from torch import Tensor, nn

from foveate.ops.attention import autocast_inputs
from foveate.ops.dense import dense_attention
from foveate.ops.order import Grid, key_mask
from foveate.runtime.operators import Layer

UNPLANNED = "call VideoAttention.begin at the start of each forward pass"


class Owner(Protocol):
    """What `foveate.apply` connects to a `VideoAttention`. The methods are as in that class."""

    def begin(
        self,
        x: Tensor,
        grid: Grid,
        noise: Tensor | float | None,
        text_mask: Tensor | None,
        branch: object,
    ) -> None: ...

    def shard(self, x: Tensor, dim: int) -> Tensor: ...

    def end(self, x: Tensor) -> Tensor: ...


class _Block:
    def __init__(self) -> None:
        self.layer: Layer | None = None
        self.begun = False
        self.text_mask: Tensor | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.layer is not None and not self.layer.is_exact:
            return self.layer(q, k, v, None)  # its pass has the mask
        if not self.begun:
            raise RuntimeError(UNPLANNED)
        text = 0 if self.text_mask is None else self.text_mask.shape[1]
        mask = key_mask(self.text_mask, q.shape[1] - text, q.shape[1])
        q, k, v = autocast_inputs(q, k, v)
        return dense_attention(q, k, v, mask)

    def __getstate__(self) -> dict[str, object]:
        """A copy of the model is plain."""
        return {**vars(self), "layer": None}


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
        self._owner: Owner | None = None

    def __getitem__(self, block: int) -> _Block:
        return self._blocks[block]

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_owner": None}

    def begin(
        self,
        x: Tensor,
        grid: Grid,
        *,
        noise: Tensor | float | None = None,
        text_mask: Tensor | None = None,
        branch: object = None,
    ) -> Tensor:
        """Start a pass, and return this rank's rows of `x`.

        Args:
            x: the video's tokens `[batch, tokens, ...]`, in the raster order of `grid` (t, h, w).
            noise: sigma, from 1 down to 0. Generation needs it to leave dense attention.
            text_mask: bool `[batch, text tokens]`, if the blocks attend jointly with text.
            branch: what tells CFG branches apart under reuse, such as the text or a name.
        """
        if len(grid) != 3 or x.ndim < 2 or math.prod(grid) != x.shape[1]:
            raise ValueError(f"x of shape {list(x.shape)} does not have the tokens of grid {grid}")
        for block in self._blocks:
            block.begun, block.text_mask = True, text_mask
        if self._owner is not None:
            self._owner.begin(x, (grid[0], grid[1], grid[2]), noise, text_mask, branch)
        return self.shard(x)

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's rows of anything else that has one for each token, such as positions."""
        return x if self._owner is None else self._owner.shard(x, dim)

    def end(self, x: Tensor) -> Tensor:
        """End the pass, and return all tokens of `x` `[batch, this rank's tokens, width]`."""
        return x if self._owner is None else self._owner.end(x)
