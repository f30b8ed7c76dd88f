"""What the sampler does with the model's outputs, as seen from the latents that it returns."""

from typing import NamedTuple

import numpy as np

from foveate.policy.plans import Array

_UNEXPLAINED = 0.1  # of the squared movement; multistep solvers leave far less, and SDEs far more
_FASTEST = 4.0  # latents move at about their own size for a unit of noise
_LARGEST_GUIDANCE = 50.0


class Motion(NamedTuple):
    """`guidance` has the weight of each branch. `StepInfo` describes the others."""

    guidance: Array
    smooth: bool
    follows: bool


def unguided(branches: int) -> Array:
    return np.eye(branches)[0]


def fit(products: Array, branches: int, width: float, rounding: float) -> Motion:
    """Explain one step of `width` in noise, in which the latents were rounded by `rounding`.

    `products` has the mean products of the latents' change, the latents before it, their change
    before that and, if the shapes agree, the outputs that each of the `branches` was answered with.
    """
    if not np.isfinite(products).all():
        return Motion(unguided(branches), False, False)
    moved, slack = products[0, 0], rounding**2 * products[1, 1]
    smooth = bool(moved <= (_FASTEST * width) ** 2 * products[1, 1] + slack)
    if len(products) == 3:
        return Motion(unguided(branches), smooth, False)
    found = np.linalg.lstsq(products[1:, 1:], products[0, 1:], rcond=1e-7)[0]
    weights, unexplained = found[2:], moved - found @ products[0, 1:]
    if not np.abs(weights).max() < _LARGEST_GUIDANCE * abs(weights.sum()):
        return Motion(unguided(branches), smooth, False)
    by_outputs = weights @ products[3:, 3:] @ weights
    follows = unexplained <= _UNEXPLAINED * moved + slack and by_outputs > _UNEXPLAINED * moved
    return Motion(weights / weights.sum(), smooth, smooth and bool(follows))
