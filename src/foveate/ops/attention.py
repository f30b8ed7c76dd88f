"""`foveate.attention`: the public operator, and the checks on what it is given."""

from numbers import Integral, Real

import torch
from torch import Tensor

from foveate.ops.backends import AUTO, backend_named
from foveate.ops.dense import dense_attention
from foveate.ops.order import Grid, key_mask, layout_of
from foveate.ops.selection import keep_for_mass, select, select_and_attend, with_text_queries
from foveate.ops.sparse import attend, attend_in_int8, wants_gradients
from foveate.ops.tracing import is_traced

DEFAULT_KEEP = 0.1
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Grid,
    keep: float | None = None,
    mass: float | None = None,
    tail: bool = True,
    text_tokens: int = 0,
    text_first: bool = False,
    text_mask: Tensor | None = None,
    backend: str = "auto",
    int8: bool = False,
) -> Tensor:
    """Self-attention over a video, exact on each query group's critical keys.

    Args:
        q, k, v: `[batch, tokens, heads, head_dim]`, video tokens in (t, h, w) raster order.
        grid: the video's size in tokens, `(t, h, w)`.
        keep: share of the video's keys that a group attends exactly; 1.0 is dense attention.
            0.1 when neither this nor `mass` is given.
        mass: instead of `keep`, the share of attention mass to hold. Each head gets its own count.
        tail: estimate the other keys from pooled keys. False drops them.
        text_tokens: text tokens in the sequence. They attend every key, and every query attends
            them.
        text_first: the text comes before the video, not after it.
        text_mask: bool `[batch, text_tokens]`, false for text keys that are padding.
        backend: "auto", "reference", "hopper", "ampere", "triton" or "kitchen".
        int8: multiply q and k in INT8, which is faster and adds an error of about 1%. With
            `keep` and `tail` it also chooses the keys as generation does, which errs less. It has
            no backward pass.

    Returns:
        A tensor shaped like `q`.
    """
    _check_tensors(q, k, v)
    q, k, v = autocast_inputs(q, k, v)
    _check_dtypes(q, k, v)
    _check_grid(grid, text_tokens, q.shape[1])
    _check_text_mask(text_mask, text_tokens, q)
    check_budget(keep, mass)
    check_flag("tail", tail)
    chosen = backend_named(backend)
    check_flag("int8", int8)
    if int8 and wants_gradients(q, k, v):
        raise ValueError("int8 has no backward pass; call it under torch.no_grad()")
    if not chosen.has_backward and wants_gradients(q, k, v):
        raise ValueError(f"backend={backend!r} has no backward pass; call it under torch.no_grad()")
    if q.numel() == 0:
        return q + k + v

    grid = (grid[0], grid[1], grid[2])
    video = q.shape[1] - text_tokens
    if text_tokens == 0:
        text_mask = None
    if chosen is AUTO and not int8 and (keep == 1 or mass == 1):
        return dense_attention(q, k, v, key_mask(text_mask, 0 if text_first else video, q.shape[1]))
    if text_tokens > 0 and text_mask is None:
        text_mask = q.new_ones(q.shape[0], text_tokens, dtype=torch.bool)

    layout = layout_of(grid, q.device, text_mask, text_first)
    if mass is not None:
        held = _share(q, mass)[0]
        shares = keep_for_mass(q.detach(), k.detach(), layout.keys, video, held)[:, :, None]
    else:
        shares = _share(q, DEFAULT_KEEP if keep is None else keep)
    shares = with_text_queries(shares, layout)
    if int8 and tail and mass is None:
        return select_and_attend((q, k, v), layout, shares, True, chosen)
    selection = select(q, k, layout, shares, chosen)
    if int8:
        return attend_in_int8(q, k, v, selection, layout, tail, chosen)
    return attend(q, k, v, selection, layout, tail, chosen).out


def _share(q: Tensor, share: float) -> Tensor:
    if is_traced():  # a product, unlike a fill, lets the number change without a recompilation
        return q.new_ones(1, 1, 1, dtype=torch.float32) * share
    return q.new_full((1, 1, 1), float(share), dtype=torch.float32)


def autocast_inputs(*tensors: Tensor) -> list[Tensor]:
    """Under autocast, the tensors in its dtype, as PyTorch's own attention takes them."""
    kind = tensors[0].device.type
    if not torch.is_autocast_enabled(kind):
        return list(tensors)
    dtype = torch.get_autocast_dtype(kind)
    return [x.to(dtype) if x.dtype in _DTYPES[:3] else x for x in tensors]


def check_budget(keep: float | None, mass: float | None) -> None:
    if keep is not None and mass is not None:
        raise ValueError("give keep or mass, not both")
    for name, share in (("keep", keep), ("mass", mass)):
        if share is not None:
            check_share(name, share)


def check_share(name: str, share: float) -> None:
    if isinstance(share, bool) or not isinstance(share, (int, float, Real)):
        raise TypeError(f"{name} must be a number in (0, 1], not {type(share).__name__}")
    if not 0 < share <= 1:
        raise ValueError(f"{name} must be in (0, 1], not {share}")


def check_flag(name: str, flag: bool) -> None:
    if not isinstance(flag, bool):
        raise TypeError(f"{name} must be True or False, not {flag!r}")


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.ndim != 4:
            raise ValueError(
                f"{name} must have the shape [batch, tokens, heads, head_dim], not {list(x.shape)}"
            )
    if not q.shape == k.shape == v.shape:
        raise ValueError(
            f"q, k and v must have one shape, not {list(q.shape)}, {list(k.shape)} "
            f"and {list(v.shape)}"
        )
    if not q.device == k.device == v.device:
        raise ValueError(
            f"q, k and v must be on one device, not {q.device}, {k.device} and {v.device}"
        )


def _check_dtypes(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    if q.dtype not in _DTYPES:
        raise TypeError(f"the dtype must be bfloat16, float16, float32 or float64, not {q.dtype}")


def _is_whole(number: object) -> bool:
    return isinstance(number, (int, torch.SymInt, Integral)) and not isinstance(number, bool)


def _check_grid(grid: Grid, text_tokens: int, tokens: int) -> None:
    if not isinstance(grid, (tuple, list)) or not all(_is_whole(side) for side in grid):
        raise TypeError(f"grid must be three integers (t, h, w), not {grid!r}")
    if len(grid) != 3 or any(side < 1 for side in grid):
        raise ValueError(f"grid must be three positive integers (t, h, w), not {grid!r}")
    if not _is_whole(text_tokens):
        raise TypeError(f"text_tokens must be an integer, not {text_tokens!r}")
    if text_tokens < 0:
        raise ValueError(f"text_tokens must not be negative, and is {text_tokens}")
    video = grid[0] * grid[1] * grid[2]
    if video + text_tokens != tokens:
        raise ValueError(
            f"grid {tuple(grid)} has {video} tokens and text_tokens is {text_tokens}, but q has "
            f"{tokens} tokens; the layout is [batch, tokens, heads, head_dim]"
        )


def _check_text_mask(mask: Tensor | None, text_tokens: int, q: Tensor) -> None:
    if mask is None:
        return
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError("text_mask must be a bool tensor that is true for real text tokens")
    if mask.shape != (q.shape[0], text_tokens):
        raise ValueError(
            f"text_mask must have the shape [batch, text_tokens] = {[q.shape[0], text_tokens]}, "
            f"not {list(mask.shape)}"
        )
    if mask.device != q.device:
        raise ValueError(f"text_mask is on the device {mask.device}, and q is on {q.device}")
