"""What a calibration has measured of each step, layer and head, and whether it holds here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SAME_LEVEL = 0.02


class Row(NamedTuple):
    """One step's measurements. The arrays are as in `attention.Layers`."""

    level: float
    stretch: float
    sizes: NDArray[np.float64]
    alone: NDArray[np.float64]
    shared: NDArray[np.float64]
    rounding: NDArray[np.float64]


@dataclass(frozen=True)
class Prior:
    """The measurements of a pipeline's transformers, which all have one shape.

    Attributes:
        rows: by falling noise level.
        levels: of all steps of the schedule.
        calls: of the model in a step.
        weights: a digest of each transformer's.
    """

    rows: tuple[Row, ...]
    levels: tuple[float, ...]
    calls: int
    weights: tuple[str, ...]

    def at(self, level: float) -> Row:
        """The last row that was measured by this level."""
        return [self.rows[0], *(row for row in self.rows if row.level > level - 1e-3)][-1]

    def doubt(self, weights: str | None, levels: Sequence[float]) -> str | None:
        """Why it may not hold for a model with this digest, which has these steps to go."""
        if weights is None:
            return "the weights cannot be compared"
        if weights not in self.weights:
            return "the weights or LoRAs are others"
        own = np.array(self.levels[-len(levels) :])
        if len(own) != len(levels) or np.abs(own - levels).max() > _SAME_LEVEL:
            return "the schedule is another"
        return None
