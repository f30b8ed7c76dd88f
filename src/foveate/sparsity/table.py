"""Where sparse attention pays on this card: times and memory, measured once and kept on disk."""

import functools
import hashlib
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.devices import device_name, milliseconds
from foveate.kernels import GROUP
from foveate.ops.attention import attention
from foveate.ops.dense import dense_attention
from foveate.ops.order import layout_of
from foveate.ops.selection import select
from foveate.ops.sparse import attend
from foveate.sparsity.budget import between
from foveate.version import __version__

_FORMAT = "foveate-speeds", 1
_SHARES = (0.05, 0.2, 0.5, 0.9)
_GAIN = 0.9  # sparse attention must be this much faster to be worth its error
SHORTEST, _LONGEST = 4096, 65536
_MOST_PAIRS = 2**35  # dense attention then takes tens of milliseconds, and launches do not count
_MEMORY = 0.25  # of the card


class Work(NamedTuple):
    """A block's attention. `lanes` is batch times heads."""

    backend: str
    device: torch.device
    dtype: torch.dtype
    lanes: int
    tokens: int
    head_dim: int
    backward: bool

    @property
    def selection_bytes(self) -> int:
        return self.lanes * math.ceil(self.tokens / GROUP) ** 2 * GROUP // 8


class Costs(NamedTuple):
    """`break_even` is the mean share of keys past which dense attention is faster, and `reused`
    the same with a selection that was made earlier."""

    break_even: float
    fits: bool = True
    reused: float = 0.0


def costs(work: Work) -> Costs:
    if work.tokens < SHORTEST:
        return Costs(0.0)
    if work.backend == "reference" or work.device.type != "cuda":
        return Costs(0.25)  # not timed, so that results on a CPU are the same everywhere
    sample = _nearest(work)
    total = torch.cuda.get_device_properties(work.device).total_memory
    return read(entry(sample), sample, work, total)


def _nearest(work: Work) -> Work:
    """One of a few sizes, and no larger than it need be: the gain only grows with the size."""
    tokens = GROUP * round(2 ** (round(2 * math.log2(min(work.tokens, _LONGEST))) / 2) / GROUP)
    return work._replace(lanes=min(work.lanes, _MOST_PAIRS // tokens**2), tokens=tokens)


def read(entry: dict[str, Any], sample: Work, work: Work, memory: int) -> Costs:
    """What an `entry` that was measured on `sample` says about `work`, on a card with `memory`."""
    limit = _GAIN * entry["dense_ms"]

    def break_even(times: list[float]) -> float:
        rising = [max(times[: index + 1]) for index in range(len(times))]
        return between(rising, _SHARES, limit) if rising[0] < limit else 0.0

    growth = work.lanes * work.tokens / (sample.lanes * sample.tokens)
    extra = max(0, entry["sparse_bytes"] - entry["dense_bytes"] - sample.selection_bytes) * growth
    fits = work.selection_bytes + extra <= _MEMORY * memory
    return Costs(break_even(entry["sparse_ms"]), fits, break_even(entry["reused_ms"]))


@functools.cache
def entry(work: Work) -> dict[str, Any]:
    """`measure(work)`, from the user's cache folder if it was measured before."""
    from foveate.files import read_json, write_json

    about = {
        **{name: str(value) for name, value in work._asdict().items()},
        "device": device_name(work.device),
        "software": f"foveate {__version__}, torch {torch.__version__}",
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser())
    path = home / "foveate" / f"speeds-{hashlib.sha256(str(about).encode()).hexdigest()[:16]}.json"
    try:
        stored = read_json(path, *_FORMAT)
        read(stored, work, work, 0)
        return stored
    except (OSError, ValueError, LookupError, TypeError):
        found = {**about, **measure(work)}
    try:
        write_json(path, *_FORMAT, found)
    except OSError as error:
        warnings.warn(f"Foveate will time this card again next time: {error}", stacklevel=2)
    return found


@torch.inference_mode(False)
def measure(work: Work) -> dict[str, Any]:
    """Milliseconds of dense attention and of each of a few shares, and the bytes they allocate."""
    shape, dice = (4, 1, work.tokens, work.lanes, work.head_dim), torch.Generator(work.device)
    upstream, *inputs = torch.randn(shape, generator=dice, dtype=work.dtype, device=work.device)
    inputs = [x.detach().requires_grad_(work.backward) for x in inputs]

    def allocated() -> int:
        # A running total, since resetting the peak would spoil the caller's own statistics.
        on_gpu = work.device.type == "cuda"
        return (
            torch.cuda.memory_stats(work.device)["allocated_bytes.all.allocated"] if on_gpu else 0
        )

    def timed(attending: Callable[..., Tensor]) -> tuple[float, int]:
        def call() -> None:
            out = attending(*inputs)
            if work.backward:
                torch.autograd.grad(out, inputs, upstream)

        call()
        before = allocated()
        call()
        needed = allocated() - before
        return milliseconds(call, work.device, seconds=0.05), needed

    grid = work.tokens // GROUP, 8, 16
    settings: dict[str, Any] = {"grid": grid, "backend": work.backend}

    def with_selection(share: float) -> Callable[..., Tensor]:
        layout, keep = (
            layout_of(grid, work.device),
            upstream.new_full((), share, dtype=torch.float32),
        )
        chosen = select(inputs[0], inputs[1], layout, keep, work.backend)
        return lambda q, k, v: attend(q, k, v, chosen, layout, True, work.backend).out

    with torch.enable_grad(), torch.cuda.device_of(upstream):
        dense = timed(dense_attention)
        sparse = [timed(functools.partial(attention, keep=s, **settings)) for s in _SHARES]
        # Training reuses nothing.
        reused = sparse if work.backward else [timed(with_selection(s)) for s in _SHARES]
    return {
        "dense_ms": dense[0],
        "dense_bytes": dense[1],
        "shares": _SHARES,
        "sparse_ms": [ms for ms, _ in sparse],
        "reused_ms": [ms for ms, _ in reused],
        "sparse_bytes": sparse[0][1],
    }
