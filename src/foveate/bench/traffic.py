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
from diffusers import DiffusionPipeline
from torch import Tensor

from foveate import ranks
from foveate.bench import methods
from foveate.bench.methods import BY_HEADS, FAR_GROUPS, FOVEATE, PEERS, WITHOUT, Method
from foveate.bench.videos import Bench
from foveate.generate.subjects import Case, Subject
from foveate.integrations.apply import attach
from foveate.policy.config import PRESETS, Config
from foveate.policy.plans import Rules
from foveate.runtime.handle import Handle
from foveate.runtime.report import Report
from foveate.runtime.runner import Variant


def _on_all_ranks(name: str, setting: str, config: Config, rules: Rules) -> Method:
    def enabled(pipeline: DiffusionPipeline) -> Handle:
        return attach(pipeline, config, ranks.everyone(), variant=Variant(rules))

    return Method(name, setting, enabled)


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
            Rules(forecasts=False, eight_bits=False),
        ),
    ]
    return [
        *(
            _on_all_ranks(name, preset, settings(tolerance=preset), rules)
            for name, settings, rules in ways
            for preset in PRESETS
        ),
        _on_all_ranks(WITHOUT, "eight bits", config(), Rules(eight_bits=False)),
        *(method for method in methods.all_methods() if method.name == "SeaCache"),
    ]


@contextmanager
def _everyones_threads() -> Iterator[None]:
    """For a rank that works while the others wait."""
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
        sides = [n for n in range(2, ranks.count()) if ranks.count() % n == 0]
        grids = [f"{kind}:{side}" for kind in ("heads", "sequence") for side in sides]
        for layout in ("heads", "sequence", *grids):
            config = Config(dispatch="dense", layout=layout, cluster=str(self.cluster))
            _, figures = self.make(case, _on_all_ranks("dense", layout, config, Rules()), 1)
            self._dense[layout] = figures["bytes"] / figures["blocks_run"]
        if not min(self._dense.values()):
            raise ValueError(f"{self.cluster} puts all ranks in one node; set ranks_per_node")

    def make(
        self, case: Case, method: Method | None, steps: int | None = None
    ) -> tuple[Tensor, dict[str, Any]]:
        making = functools.partial(super().make, case, method, steps)
        if method is None or method.name in PEERS:
            video, figures = ranks.first(_everyones_threads()(making))
            return video, figures | {"bytes": figures["blocks_run"] * min(self._dense.values())}
        video, figures = making()
        if method.name == FAR_GROUPS:  # its keys alone: DiTango has no probes to send
            ring = figures["blocks_run"] * self._dense["sequence"]
            figures["bytes"] = ring * figures["far_fetched"]
        return video, figures

    def reported(self, report: Report) -> dict[str, Any]:
        fetched, reused = (
            sum(each) for each in zip(*(x.groups for x in report.blocks), strict=True)
        )
        return super().reported(report) | {
            "bytes": ranks.tally(report.bytes_between_nodes)[0],
            "far_fetched": fetched / (fetched + reused) if fetched else None,
        }
