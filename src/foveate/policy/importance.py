"""How much a layer's attention adds to the residual stream, as far as its weights say.

An error of attention is scaled by the output projection, as the model itself will scale it, and is
then compared with how much the layer's output varies. So a factor or a constant can be moved from
the values to that projection, which changes no video, and the measured error stays as it was.
"""

from typing import NamedTuple

import numpy as np

from foveate.policy import fitted
from foveate.policy.shapes import Array

_LEVELS_PER_OCTAVE = 8  # so that no plan depends on the device that summed the weights


class Importance(NamedTuple):
    """A layer whose weights cannot be read is taken to have projections with a gain of 1.

    Attributes:
        layers: `[layers]`, each one's squared gain over that of the layers around it.
        channels: `[layers, heads, head_dim]`, the size of each channel's output weights.
        floors: `[layers]`, the least variance that an error is compared with.
    """

    layers: Array
    channels: Array
    floors: Array

    @classmethod
    def uniform(cls, layers: int, heads: int) -> "Importance":
        """For a host that shows only q, k and v."""
        return cls(np.ones(layers), np.ones((layers, heads, 1)), np.zeros(layers))


def _rounded(values: Array) -> Array:
    known = np.where(np.isfinite(values), values, 1.0).clip(1e-20)
    return np.exp2((np.log2(known) * _LEVELS_PER_OCTAVE).round() / _LEVELS_PER_OCTAVE)


def importance_of(values: Array, outputs: Array) -> Importance:
    """From the mean square weight of each channel in the two projections, times their fan-in.

    Both are `[layers, heads, head_dim]`, and NaN in a layer whose weights are not known.
    """
    gains, numbers = (values * outputs).mean((1, 2)), np.arange(len(values))
    # The residual stream grows with depth, so distant layers do not compare.
    near = (np.abs(numbers[:, None] - numbers) <= fitted.NEIGHBOURS) & np.isfinite(gains)
    with np.errstate(all="ignore"):
        layers = _rounded(gains / (np.where(near, gains, 0).sum(1) / near.sum(1)))
    return Importance(layers, np.sqrt(_rounded(outputs)), fitted.LEAST_STREAM_VARIANCE * layers)
