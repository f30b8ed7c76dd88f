"""Agreement between the processes of a job. With one process, each function is trivial."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

TIMEOUT = 1800.0
_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
_Result = TypeVar("_Result")


def joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if joined() else 0


def count() -> int:
    return dist.get_world_size() if joined() else 1


def everyone() -> Any:
    """The group of all ranks, or None for one process."""
    return dist.group.WORLD if count() > 1 else None


@contextmanager
def launched(timeout: float | None = None, share_gpu: bool = False) -> Iterator[None]:
    """Join the other ranks if torchrun started this process. `timeout` bounds every wait.

    With `share_gpu`, all use the first GPU. NCCL allows that if each claims a host of its own, and
    then sends through sockets on loopback.
    """
    if joined() or "WORLD_SIZE" not in os.environ:
        yield
        return
    backend = "gloo"
    if torch.cuda.is_available():
        local = 0 if share_gpu else int(os.environ.get("LOCAL_RANK", 0))
        if share_gpu:
            os.environ.update(_LOOPBACK, NCCL_HOSTID=f"rank{os.environ['RANK']}", LOCAL_RANK="0")
        if local >= torch.cuda.device_count():
            raise ValueError(f"more processes than GPUs ({torch.cuda.device_count()}) on this node")
        torch.cuda.set_device(local)
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout or TIMEOUT))
    if "nccl" in backend:  # all ranks must be in NCCL's first call, and a transfer has only some
        dist.all_reduce(torch.zeros(1, device="cuda"))
    yield
    # Not after an error: the other ranks may be inside a collective, and this would wait for them.
    dist.destroy_process_group()


def _carried(x: Tensor, on_host: bool) -> Tensor:
    backends = dist.get_backend_config()
    use_gpu = "nccl" in backends and not (on_host and "cpu:" in backends)
    return x.to("cuda" if use_gpu else "cpu", copy=True).contiguous()


def total(x: Tensor) -> Tensor:
    """The sum of every rank's `x`."""
    if count() == 1:
        return x
    carried = _carried(x, on_host=False)
    dist.all_reduce(carried)
    return carried.to(x.device)


def tally(*numbers: float) -> list[float]:
    """The sums of every rank's `numbers`. It avoids waiting for a GPU where it can."""
    if count() == 1:
        return list(numbers)
    carried = _carried(torch.tensor(numbers, dtype=torch.float64, device="cpu"), on_host=True)
    dist.all_reduce(carried)
    return carried.tolist()


def each(job: Callable[[], _Result]) -> list[_Result]:
    """Every rank's result of `job`. An error on one rank is raised on all."""
    if count() == 1:
        return [job()]
    try:
        outcome: tuple[Any, Exception | None] = job(), None
    except Exception as error:
        outcome = None, error
    outcomes: list[Any] = [None] * count()
    dist.all_gather_object(outcomes, outcome)
    for _, failure in [outcome, *outcomes]:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def first(job: Callable[[], _Result]) -> _Result:
    """Run `job` on the first rank, and give every rank its result or its error."""
    return each(lambda: job() if rank() == 0 else None)[0]  # type: ignore[return-value]
