"""Where the time of one video goes: before its transformer runs, meanwhile, and afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from foveate.devices import synchronized_time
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


@contextmanager
def timed_stages(pipeline: Any) -> Iterator[Stages]:
    """A context around the making of one video."""
    stages = Stages(synchronized_time())

    def before(*_: object) -> None:
        stages.first = stages.first or synchronized_time()

    def after(*_: object) -> None:
        stages.last = synchronized_time()

    with ExitStack() as hooks:
        for model in transformers_of(pipeline).values():
            hooks.enter_context(model.register_forward_pre_hook(before))
            hooks.enter_context(model.register_forward_hook(after))
        yield stages
    stages.end = synchronized_time()
