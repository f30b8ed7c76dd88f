"""The video benchmark on several ranks: fidelity against the bytes that go between nodes.

Bytes do not depend on the card, so CPU processes can stand in for nodes.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from foveate import ranks
from foveate.bench import methods
from foveate.bench.methods import (
    BY_HEADS,
    FAR_GROUPS,
    FOVEATE,
    PEERS,
    WITHOUT,
    Method,
    foveate_with,
)
from foveate.bench.videos import Bench, Made
from foveate.generate.subjects import Case, Subject
from foveate.policy.config import PRESETS, Config
from foveate.policy.setup import Rules
from foveate.policy.splits import all_splits
from foveate.runtime.report import Report


def all_methods(cluster: Path) -> list[Method]:
    config = functools.partial(Config, reuse=True, cluster=str(cluster))
    by_sequence = functools.partial(config, layout="sequence")
    ways = [
        (FOVEATE, config, Rules()),
        (BY_HEADS, functools.partial(config, layout="heads"), Rules()),
        (f"{FOVEATE} by sequence", by_sequence, Rules()),
        (
            FAR_GROUPS,
            functools.partial(by_sequence, dispatch="dense"),
            Rules(forecasts=False, int8=False),
        ),
    ]
    return [
        *(
            foveate_with(name, preset, settings(tolerance=preset), rules)
            for name, settings, rules in ways
            for preset in PRESETS
        ),
        foveate_with(WITHOUT, "eight bits", config(), Rules(int8=False)),
        *(method for method in methods.all_methods() if method.name == "SeaCache"),
    ]


@contextmanager
def _everyones_threads() -> Iterator[None]:
    """Give one rank the CPU threads of all, while the others wait for it."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(before * ranks.count(), os.cpu_count() or 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Traffic(Bench):
    """Dense videos and SeaCache's are the same in any layout, so the first rank makes them alone.

    They are charged, for each block that ran, what the dense layout with the fewest bytes sends.
    """

    def __init__(self, cluster: Path, subject: Subject, compiles: bool) -> None:
        super().__init__(subject, compiles)
        self.cluster = cluster
        self._dense: dict[str, float] = {}

    def warm_up(self, case: Case, method: Method | None) -> None:
        """Count what a dense block sends in each layout."""
        if method is not None:
            return
        for layout in map(str, all_splits(ranks.count())):
            config = Config(dispatch="dense", layout=layout, cluster=str(self.cluster))
            figures = self.make(case, foveate_with("dense", layout, config), 1).figures
            self._dense[layout] = figures["bytes"] / figures["blocks_run"]
        if not min(self._dense.values()):
            raise ValueError(f"{self.cluster} puts all ranks in one node; set ranks_per_node")

    def make(self, case: Case, method: Method | None, steps: int | None = None) -> Made:
        making = functools.partial(super().make, case, method, steps)
        if method is None or method.name in PEERS:
            made = ranks.first(_everyones_threads()(making))
            made.figures["bytes"] = made.figures["blocks_run"] * min(self._dense.values())
            return made
        made = making()
        if method.name == FAR_GROUPS:  # its keys alone: DiTango has no probes to send
            ring = made.figures["blocks_run"] * self._dense["sequence"]
            made.figures["bytes"] = ring * made.figures["far_fetched"]
        return made

    def reported(self, report: Report) -> dict[str, Any]:
        fetched = sum(block.groups[0] for block in report.blocks)
        reused = sum(block.groups[1] for block in report.blocks)
        return super().reported(report) | {
            "bytes": ranks.tally(report.bytes_between_nodes)[0],
            "far_fetched": fetched / (fetched + reused) if fetched else None,
        }
