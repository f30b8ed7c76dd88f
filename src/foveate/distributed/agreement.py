"""The exchanges by which a group's ranks learn where they are, and that they run the same job."""

import hashlib
import os
import socket
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foveate.distributed.transport import Transport
from foveate.policy.priors import Digest

_WAVES = (0.0, 0.61, 1.37, 2.23, 2.91)
_ROUNDING = 1e-3


def gathered(transport: Transport, x: Tensor) -> Tensor:
    """Every rank's `x`, stacked."""
    return torch.stack(transport.uncounted.gather(x))


def first_text(transport: Transport, text: str, device: torch.device) -> str:
    """The first rank's `text`."""
    own = torch.tensor([*text.encode()], dtype=torch.uint8, device=device)
    sizes = gathered(transport, torch.tensor([len(own)], device=device))[:, 0].tolist()
    return bytes(transport.uncounted.gather(own, sizes=sizes)[0].tolist()).decode()


def digest(text: str) -> int:
    """A hash that is short enough to travel in a float64."""
    return int(hashlib.sha256(text.encode()).hexdigest()[:12], 16)


def surroundings(
    transport: Transport, device: torch.device, figures: Sequence[float] = ()
) -> tuple[tuple[int, ...], list[float]]:
    """Each rank's node, and the minimum of each of the `figures` over the ranks."""
    # Containers and namespaces can share a host name. torchrun tells their agents apart.
    node = digest(f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}")
    own = torch.tensor([node, *figures], dtype=torch.float64, device=device)
    names, *others = gathered(transport, own).T.tolist()
    known = list(dict.fromkeys(names))
    return tuple(map(known.index, names)), list(map(min, others))


def same_job(
    transport: Transport,
    settings: str,
    tensors: Mapping[str, Tensor],
    weights: Digest,
    device: torch.device,
) -> None:
    """Raise on every rank if any of them has other settings, shapes or weights.

    The values of weights are compared among the ranks that can read theirs.
    """
    shapes = repr([(name, tuple(x.shape), x.dtype) for name, x in tensors.items()])
    same_model = "load the same checkpoint and LoRAs on every rank"
    checks = [
        (settings, f"settings; here, {settings}"),
        (shapes, f"shapes; here, {shapes}"),
        (weights.parts, f"weights or LoRAs; {same_model}"),
        (weights.values, f"weights; {same_model}"),
    ]
    own = torch.tensor([digest(text) if text else 0 for text, _ in checks], device=device)
    for seen, (_, what) in zip(gathered(transport, own).T.tolist(), checks, strict=True):
        if len(set(seen) - {0}) > 1:
            raise ValueError(f"the ranks of a group were given different {what}")


def _sketch(x: Tensor) -> Tensor:
    """A tensor's norm and a few of its projections, which tell it from any other."""
    values = x.detach().flatten().float()
    place = (torch.arange(len(values), device=x.device) % 65521).float()
    return torch.stack([values.norm(), *((values * (place * w).cos()).sum() for w in _WAVES)])


def same_inputs(
    transport: Transport,
    tensors: Mapping[str, Tensor],
    news: Sequence[float],
    device: torch.device,
) -> Tensor:
    """Raise on every rank if their inputs differ. Returns every rank's `news`, on the CPU."""
    own = [_sketch(x).to(device, torch.float64) for x in tensors.values()]
    own.append(torch.tensor(news, dtype=torch.float64, device=device))
    sketches, heard = gathered(transport, torch.cat(own)).cpu().tensor_split([-len(news)], 1)
    sketches = sketches.view(len(sketches), len(tensors), 1 + len(_WAVES))
    apart = (sketches - sketches[0]).abs() > _ROUNDING * sketches[0, :, :1]
    for name, differs in zip(tensors, apart.any(2).any(0).tolist(), strict=True):
        if differs:
            raise ValueError(
                f"the ranks of a group were given different {name}; give every rank the same "
                "input, and a generator with the same seed"
            )
    return heard
