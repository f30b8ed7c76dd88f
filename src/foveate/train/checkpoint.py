"""Distributed checkpoints. A folder takes its name only once every rank's part is on the disk."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from foveate import files, ranks
from foveate.data import parts, runs
from foveate.progress import say
from foveate.runtime.handle import Handle
from foveate.train.batches import Cursors
from foveate.train.step import trainable

_FORMAT = "foveate-checkpoint", 1
_PROGRESS = "progress.json"
_SHARDS = "shards"
_DAMAGED = "{} is damaged; delete it to resume from the one before"
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Progress(NamedTuple):
    step: int
    cursors: Cursors


def _all(run: Path) -> list[Path]:
    found = (run / runs.CHECKPOINTS).glob("step-*")
    return sorted((f for f in found if f.name[5:].isdecimal()), key=lambda f: int(f.name[5:]))


def latest(run: Path) -> Path | None:
    return next(reversed(_all(run)), None)


def set_damaged_aside(run: Path) -> None:
    """Rename the newest checkpoints while they are damaged, if an earlier one is whole."""
    faults: dict[Path, ValueError] = {}
    for folder in reversed(_all(run)):
        try:
            parts.check(folder)
        except ValueError as error:
            faults[folder] = error
            continue
        for damaged, fault in faults.items():
            aside = damaged.with_name(f"damaged-{damaged.name}")
            shutil.rmtree(aside, ignore_errors=True)
            damaged.rename(aside)
            say(f"{fault}. That checkpoint is now {aside}, and the run resumes from {folder.name}")
        return
    if faults:
        raise ValueError(f"{next(iter(faults.values()))}, and no earlier checkpoint is whole")


def read_progress(folder: Path) -> Progress:
    stored = files.read_json(folder / _PROGRESS, *_FORMAT)
    if stored.keys() != set(Progress._fields):
        raise ValueError(_DAMAGED.format(folder))
    return Progress(**stored)


def _tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """What a checkpoint stores. Frozen weights are left out, since the base model has them."""
    tensors = {}
    for name, weight in trainable(model).items():
        tensors[f"weight/{name}"] = weight.detach()
        tensors |= {f"{moment}/{name}": optimizer.state[weight][moment] for moment in _MOMENTS}
    return tensors


@contextmanager
def _plainly(failure: type[Exception], what: str) -> Iterator[None]:
    """Turns the tracebacks of all ranks into a message of one line."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        raise failure(f"{what}: {next(iter(error.failures.values()))[0]}") from None


def save(
    run: Path,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    handle: Handle,
    progress: Progress,
    kept: int,
) -> None:
    tensors = _tensors(model, optimizer)
    local = [x.to_local() if isinstance(x, DTensor) else x for x in tensors.values()]
    if ranks.tally(not nn.utils.get_total_norm(local).isfinite())[0]:
        raise FloatingPointError(
            f"the weights are not finite at step {progress.step}; the last checkpoint is untouched"
        )
    folder = run / runs.CHECKPOINTS / f"step-{progress.step}"
    draft = folder.with_name(files.partial_name(folder.name))

    def commit() -> None:
        handle.save(draft)
        files.write_json(draft / _PROGRESS, *_FORMAT, progress._asdict())
        parts.record(draft)
        files.settle(draft)
        draft.rename(folder)
        files.flush(folder.parent)
        for old in _all(run)[:-kept]:
            shutil.rmtree(old.rename(old.with_name(files.partial_name(old.name))))

    try:
        if tensors:
            # PyTorch's default writer would make a pickle. This one also syncs its files.
            writer: Any = dcp.HuggingFaceStorageWriter(str(draft / _SHARDS), save_distributed=True)
            with _plainly(OSError, f"could not write {folder}; the last checkpoint is untouched"):
                dcp.save(tensors, storage_writer=writer)
        ranks.first(commit)
    finally:
        if ranks.rank() == 0:
            shutil.rmtree(draft, ignore_errors=True)


def load(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    """Restore the weights and the optimiser, on any number of ranks."""
    for weight in trainable(model).values():
        moments = {moment: torch.zeros_like(weight) for moment in _MOMENTS}
        optimizer.state[weight] = {
            **moments,
            "step": torch.tensor(float(step), device=weight.device),
        }
    if tensors := _tensors(model, optimizer):
        with _plainly(ValueError, _DAMAGED.format(folder)):
            dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(folder / _SHARDS)))
