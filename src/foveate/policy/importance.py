"""How much a layer's attention adds to the residual stream, as far as its weights say.

A layer measures a head's squared error relative to its own output. The head's *stream gain* turns
that into an error of the residual stream: the error is scaled by the output projection, as the
model itself will scale it, and is compared with how much the layer's output varies. So a factor or
a constant can be moved from the values to that projection, which changes no video, and the product
of error and gain stays as it was.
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
        channels: `[layers, heads, head_dim]`, the square of each channel's output weights.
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
    return Importance(layers, _rounded(outputs), fitted.LEAST_STREAM_VARIANCE * layers)


def split_gains(gains: Array) -> tuple[Array, Array]:
    """Stream gains as two factors: the one that plans follow, and the rest. NaN is a usual gain.

    The estimate counts both. Plans follow a gain only as far as it is outside `USUAL_GAINS`.
    """
    known = np.where(np.isfinite(gains) & (gains > 0), gains, fitted.MEAN_GAIN)
    usual = known.clip(*fitted.USUAL_GAINS)
    return known / usual, usual


def mean_gains(gains: Array, squares: Array) -> Array:
    """`[layers]`, from the heads' `gains`, weighted by their squared errors if they have any."""
    weights = np.nan_to_num(squares, posinf=0).clip(0) + np.finfo(np.float32).tiny
    return (gains * weights).sum(1) / weights.sum(1)
