"""What a sampler did with the predictions, as seen from the latents that it returned.

The host says what a step is, but not how its branches are weighted, which parts of the latents it
overwrites, or when a callback edits them. A least-squares fit of the latents' change shows all
three. The fit is made from `products`: the mean products of these rows with each other.

    0: the change of the latents in this step      2: their change in the step before
    1: the latents before it                       3 on: each CFG branch's prediction
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveate.policy.shapes import Array

_PREDICTIONS = 3  # the first of their rows
_UNEXPLAINED = 0.1  # of the squared change; multistep solvers leave far less, and SDEs far more
_FASTEST = 4.0  # latents move at about their own size for a unit of sigma
_OVERSHOOT = 2.0  # or this many times as fast as predicted, where what they lead to is larger
_LARGEST_GUIDANCE = 50.0
_SUDDEN = 9.0  # the growth of the unexplained squared change that counts as an edit
_FEWEST_GENERATED = 0.02  # of the positions
_REWEIGHTINGS = 8
_CORRECTED = 0.5  # the most that a corrector moves latents at one sigma, relative to their size


class Fit(NamedTuple):
    """One step of the sampler.

    Attributes:
        guidance: the weight of each CFG branch, or None if the fit does not show it.
        smooth: the latents moved no further than a deterministic sampler moves them.
        explained: they moved by the predictions, with no noise added.
        unexplained: the mean square of the change that neither the fit nor rounding explains.
        change: the mean square of the whole change.
        width: the step's length in sigma.
    """

    guidance: Array | None
    smooth: bool
    explained: bool
    unexplained: float
    change: float
    width: float


def unguided(branches: int) -> Array:
    return np.eye(branches)[0]


def normalised(weights: Array) -> Array | None:
    """Weights of CFG branches with a sum of 1, or None if they cannot be such."""
    plausible = np.abs(weights).max(initial=0) < _LARGEST_GUIDANCE * abs(weights.sum())
    return weights / weights.sum() if plausible else None


def _least_squares(products: Array) -> Array:
    """The weights of the other rows whose sum is nearest to row 0."""
    return np.linalg.lstsq(products[1:, 1:], products[0, 1:], rcond=1e-7)[0].astype(float)


def fit(products: Array, width: float, rounding: float) -> Fit:
    """Explain one step of `width` in sigma, in which the latents were rounded by `rounding`."""
    if not np.isfinite(products).all():
        return Fit(None, False, False, np.inf, np.inf, width)
    change, slack = products[0, 0], rounding**2 * products[1, 1]
    predicted = np.diagonal(products)[_PREDICTIONS:].max(initial=0)
    squared_speed = max(_FASTEST**2 * products[1, 1], _OVERSHOOT**2 * predicted)
    smooth = bool(change <= width**2 * squared_speed + slack)
    if len(products) == _PREDICTIONS:
        return Fit(None, smooth, False, change, change, width)
    found = _least_squares(products)
    weights, unexplained = found[_PREDICTIONS - 1 :], change - found @ products[0, 1:] - slack
    guidance = normalised(weights)
    by_predictions = weights @ products[_PREDICTIONS:, _PREDICTIONS:] @ weights
    explained = smooth and guidance is not None
    explained = explained and bool(unexplained <= _UNEXPLAINED * change < by_predictions)
    return Fit(guidance, smooth, explained, max(unexplained, 0.0), change, width)


def is_within_step(relative_change: float, width: float) -> bool:
    """Whether latents that are asked about `width` after a step's start can be the same video's."""
    return relative_change <= _FASTEST * width + _CORRECTED


def was_edited(now: Fit, before: Fit | None) -> bool:
    """Whether something besides the sampler has changed the latents, and did not before."""
    if before is None or now.unexplained <= _UNEXPLAINED * now.change:
        return False
    usual = before.unexplained * max(1.0, (now.width / max(before.width, 1e-9)) ** 2)
    return now.unexplained > _SUDDEN * usual


def follows(now: Fit, before: Fit | None, stochastic: bool | None) -> bool:
    """Whether the latents went where the predictions sent them.

    A host's word that its sampler is deterministic counts for more than the fit, which rounding or
    a soft inpainting mask can spoil.
    """
    if stochastic is False:
        return now.smooth and not was_edited(now, before)
    return now.explained


def generated_positions(products: Array, rounding: float) -> NDArray[np.bool_] | None:
    """The positions that the sampler moved by the predictions, and the host did not overwrite.

    `products` is `[positions, rows, rows]`. The result is None if hardly any position qualifies.
    """
    change = products[:, 0, 0]
    if not (np.isfinite(products).all() and change.any()) or products.shape[1] == _PREDICTIONS:
        return None
    # The change before would explain a given region too, as that moves at a constant speed.
    rows = [0, 1, *range(_PREDICTIONS, products.shape[1])]
    flat = products[:, rows][:, :, rows].reshape(len(products), -1)
    slack, scale = rounding**2 * products[:, 1, 1], np.where(change > 0, change, np.inf)
    weights = 1 / scale
    for _ in range(_REWEIGHTINGS):  # which converges on the positions that one fit explains
        residual = np.append(1.0, -_least_squares((weights @ flat).reshape(len(rows), -1)))
        unexplained = (flat @ np.outer(residual, residual).ravel() - slack).clip(0) / scale
        weights = 1 / scale / (unexplained + _UNEXPLAINED / 10) ** 2
    generated = (change > 0) & (unexplained <= _UNEXPLAINED)
    return generated if generated.mean() >= _FEWEST_GENERATED else None


def guidance_of(products: Array) -> Array | None:
    """The weights of the CFG branches in a guided prediction, if a fit shows them.

    The rows of `products` are that prediction, the latents, and each branch's output.
    """
    return normalised(_least_squares(products)[1:]) if np.isfinite(products).all() else None
