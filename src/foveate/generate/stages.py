"""Where the time of one video goes: before its transformer runs, meanwhile, and afterwards."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from foveate.integrations.apply import transformers_of


@dataclass
class Stages:
    """Times on one clock. `first` and `last` are those of the transformers' calls."""

    start: float
    first: float = 0.0
    last: float = 0.0
    end: float = 0.0

    def __str__(self) -> str:
        return (
            f"The prompt took {self.first - self.start:.1f} s, denoising "
            f"{self.last - self.first:.1f} s, and decoding {self.end - self.last:.1f} s"
        )


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def timed_stages(pipeline: Any) -> Iterator[Stages]:
    """A context around the making of one video."""
    stages = Stages(_now())

    def before(*_: object) -> None:
        stages.first = stages.first or _now()

    def after(*_: object) -> None:
        stages.last = _now()

    with ExitStack() as hooks:
        for model in transformers_of(pipeline).values():
            hooks.enter_context(model.register_forward_pre_hook(before))
            hooks.enter_context(model.register_forward_hook(after))
        yield stages
    stages.end = _now()
