"""A run's folder before training starts: whether it may be written, and its lock."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from foveate import ranks
from foveate.data import runs
from foveate.files import remove_partial
from foveate.progress import say
from foveate.train import checkpoint

_LOCK = ".lock"


def check_free(run: Path) -> None:
    """Raise if a new run in this folder would overwrite something."""
    begun = (run / _LOCK).exists() or (run / runs.RECIPE).exists()
    if run.is_file() or (not begun and any(run.glob("[!.]*"))):
        raise FileExistsError(f"{run} holds other files and is not a run; choose another folder")
    if any((run / name).exists() for name in (runs.TRANSFORMER, runs.LORA)):
        raise FileExistsError(
            f"{run} has a model and no checkpoint to resume; choose another folder"
        )


def say_progress(run: Path, steps: int) -> None:
    """Say where a run with a checkpoint resumes. It cannot go back to fewer `steps`."""
    if (last := checkpoint.latest(run)) is not None:
        if (done := checkpoint.read_progress(last).step) > steps:
            raise ValueError(f"{run} has taken {done} steps already, more than {steps}")
        say(f"{run} is at step {done} of {steps}")


@contextmanager
def held(run: Path) -> Iterator[None]:
    """The first rank holds the run's lock. The system frees it if that process dies."""
    lock = filelock.FileLock(run / _LOCK, timeout=0)

    def take() -> None:
        run.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise BlockingIOError(f"another process is training {run}") from None
        for folder in (run, run / runs.CHECKPOINTS, run / runs.SAMPLES):
            remove_partial(folder)

    ranks.first(take)
    try:
        ranks.first(lambda: checkpoint.set_damaged_aside(run))
        yield
    finally:
        lock.release()
