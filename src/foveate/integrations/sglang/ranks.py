"""What the ranks of one of SGLang's requests exchange, so that they compute the same steps.

They hold the same latents and predictions, and so measure the same errors of forecasts. Only the
errors of attention differ, since each rank attends for its own heads or its own CFG branch.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foveate.runtime.call import SplitGuidance


class Ranks:
    """The ranks that share this one's request.

    Attributes:
        sequence: how many divide the tokens, and exchange them for heads in attention.
        ring: how many of those pass keys around instead.
        guidance: how many run different CFG branches.
    """

    def __init__(self) -> None:
        from sglang.multimodal_gen.runtime.distributed import parallel_state as state

        self._cfg_group = state.get_cfg_group()
        groups = state.get_sp_group(), state.get_tp_group(), self._cfg_group
        self._groups: list[Any] = [group for group in groups if group.world_size > 1]
        self.sequence, self.ring = state.get_sp_world_size(), state.get_ring_parallel_world_size()
        self.guidance: int = self._cfg_group.world_size
        self.count = math.prod(group.world_size for group in self._groups)

    def _reduced(self, values: list[float], operation: Any) -> list[float]:
        reduced = torch.tensor(values, dtype=torch.float64, device="cpu")
        for group in self._groups:
            dist.all_reduce(reduced, operation, group.cpu_group)
        return reduced.tolist()

    def agree(self, value: float) -> bool:
        """Whether every rank has the same `value`."""
        highest, lowest = self._reduced([value, -value], dist.ReduceOp.MAX)
        return highest == -lowest

    def pooled_errors(self, errors: tuple[float, float]) -> tuple[float, float]:
        """The root mean square over the ranks."""
        sums = self._reduced([error**2 for error in errors], dist.ReduceOp.SUM)
        predicted, measured = (math.sqrt(each / self.count) for each in sums)
        return predicted, measured

    def split_guidance(self, scale: float) -> SplitGuidance:
        """For two ranks, of which the first runs the conditional branch."""

        def total(x: Tensor) -> None:
            dist.all_reduce(x, group=self._cfg_group.device_group)

        return SplitGuidance(1 - scale if self._cfg_group.rank_in_group else scale, total)
