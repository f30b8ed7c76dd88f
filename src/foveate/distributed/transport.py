"""Transfers between some ranks of a process group.

They are point to point, so any subset can talk without a group of its own. All ranks post them in
one order and use no tags, as NCCL needs. NCCL runs them on its own stream, beside the compute.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import Tensor

from foveate.ops.rounding import empty_parcel, parcel, unpacked

Parcels = Sequence[tuple[int, Tensor]]
"""Contiguous tensors, each with the member that it goes to or comes from."""


@contextmanager
def patiently() -> Iterator[None]:
    """A context that turns a failure of communication into a message that names the cause."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ConnectionError(
            f"another rank has failed, or did not answer within the timeout: {error}"
        ) from error


@dataclass
class Pending:
    works: list[dist.Work]
    held: list[dist.P2POp]  # the buffers must outlive the transfer
    copies: list[tuple[Tensor, Tensor]]

    def wait(self) -> None:
        """Wait for the transfers. Under NCCL the current stream waits, and the CPU does not."""
        with patiently():
            for work in self.works:
                work.wait()
        for target, source in self.copies:
            same = source.dtype == target.dtype
            target.copy_(source if same else unpacked(source.to(target.device), target))


@dataclass(frozen=True)
class Transport:
    """`members` and `own` are ranks of `group`, counted from its rank `first`.

    `sent` counts bytes by their receiver. With `int8_members`, floats go in INT8.
    """

    group: dist.ProcessGroup
    members: tuple[int, ...]
    own: int
    first: int = 0
    sent: Counter[int] = field(default_factory=Counter)
    int8_members: frozenset[int] = frozenset()

    @classmethod
    def of(cls, group: dist.ProcessGroup, size: int | None = None) -> "Transport":
        """A transport among all ranks of `group`, or among this rank's `size` consecutive ones."""
        size, rank = size or dist.get_world_size(group), dist.get_rank(group)
        return cls(group, tuple(range(size)), rank % size, rank - rank % size)

    @property
    def global_ranks(self) -> tuple[int, ...]:
        return tuple(dist.get_global_rank(self.group, self.first + each) for each in self.members)

    @property
    def uncounted(self) -> "Transport":
        """The same transport, for bytes that the report should not count as attention's."""
        return replace(self, sent=Counter())

    @property
    def rank(self) -> int:
        return self.members.index(self.own)

    @property
    def count(self) -> int:
        return len(self.members)

    def among(self, some: Sequence[int]) -> "Transport":
        return replace(self, members=tuple(self.members[each] for each in some))

    def post(self, outgoing: Parcels, incoming: Parcels) -> Pending:
        """Start the transfers. Those with the same member are matched in the order given."""
        own, ops = self.rank, []
        to_self = ([x for peer, x in side if peer == own] for side in (incoming, outgoing))
        copies = list(zip(*to_self, strict=True))
        for call, parcels in ((dist.irecv, incoming), (dist.isend, outgoing)):
            for peer, x in parcels:
                if peer == own or not x.numel():
                    continue
                carried = x
                if self.members[peer] in self.int8_members and x.is_floating_point():
                    carried = parcel(x) if call is dist.isend else empty_parcel(x)
                if x.is_cuda and "nccl" not in dist.get_backend_config(self.group):
                    # gloo sends from the host only.
                    sends = call is dist.isend
                    carried = carried.cpu() if sends else torch.empty_like(carried, device="cpu")
                if call is dist.isend:
                    self.sent[self.members[peer]] += carried.nbytes
                elif carried is not x:
                    copies.append((x, carried))
                ops.append(
                    dist.P2POp(
                        call, carried, group=self.group, group_peer=self.first + self.members[peer]
                    )
                )
        with patiently():
            return Pending(dist.batch_isend_irecv(ops) if ops else [], ops, copies)

    def swap(self, outgoing: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Give each member its tensor, and take one of the given shape from each."""
        own = self.rank
        arrived = [outgoing[own].new_empty(shape) for shape in shapes]
        arrived[own] = outgoing[own]
        others = [peer for peer in range(self.count) if peer != own]
        sent = [(peer, outgoing[peer].contiguous()) for peer in others]
        self.post(sent, [(peer, arrived[peer]) for peer in others]).wait()
        return arrived

    def gather(self, x: Tensor, dim: int = 0, sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Every member's `x`. They may differ along `dim`, where they have `sizes`."""
        sizes = [x.shape[dim]] * self.count if sizes is None else sizes
        shapes = [(*x.shape[:dim], size, *x.shape[dim + 1 :]) for size in sizes]
        return self.swap([x.contiguous()] * self.count, shapes)
