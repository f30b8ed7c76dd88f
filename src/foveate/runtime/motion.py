"""Watches the latents from step to step. `policy.sampler` says what their change means."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from foveate.policy import sampler
from foveate.policy.shapes import Array
from foveate.runtime.samples import common_part, mean_products


class Motion:
    """For one stream of latents, the video or its audio. It holds samples of them.

    Attributes:
        fit: of the last step, or None before there was one.
        follows: that step went where the predictions sent the latents.
        generated: bool `[videos, ..., 1]`, false for the positions that the host keeps or
            overwrites, as it does a given frame. None if there are none.
    """

    def __init__(self, latents: Tensor) -> None:
        self.latents, self._change = latents, torch.zeros_like(latents)
        self.fit: sampler.Fit | None = None
        self.follows = False
        self.generated: Tensor | None = None
        self._not_overwritten: Tensor | None = None
        self._guidances: list[Array] = []

    @property
    def is_still(self) -> bool:
        return self.fit is not None and self.fit.change == 0

    def guidance(self, branches: int) -> Array:
        """One fit can be off where a multistep solver meets predictions that change fast."""
        return np.median(self._guidances or [sampler.unguided(branches)], 0)

    def observe(
        self,
        latents: Tensor,
        predictions: Sequence[Tensor],
        width: float,
        rounding: float,
        stochastic: bool | None,
    ) -> None:
        """See the `latents` after a step of `width`, given each CFG branch's prediction for it."""
        own = [latents - self.latents, self.latents, self._change]
        self.latents, self._change = latents, own[0]
        rows = torch.stack(common_part([*own, *predictions]) or own)
        moved = rows[0].any(-1, keepdim=True)

        def fit_on(positions: Tensor | None) -> sampler.Fit:
            self.generated = moved if positions is None else moved & positions
            products = mean_products(rows * self.generated).cpu().numpy()
            return sampler.fit(products, width, rounding)

        # The positions are those of the step before, so that no choice of them can flatter the fit.
        fit = fit_on(self._not_overwritten)
        self.follows = sampler.follows(fit, self.fit, stochastic)
        if not stochastic and (self._not_overwritten is not None or not fit.explained):
            self._not_overwritten = _generated_positions(rows, rounding)
            if self._not_overwritten is not None and not fit.explained:
                fit = fit_on(self._not_overwritten)
                if self.fit is None:
                    self.follows = sampler.follows(fit, None, stochastic)
        self.fit = fit
        if fit.guidance is not None:
            self._guidances = [*self._guidances[-2:], fit.guidance]

    def worst_mean_square(self, difference: Tensor) -> Tensor:
        """Of a sample of a prediction's error: over the generated positions of the worst video."""
        squares = difference.square().mean(-1, keepdim=True)
        parts = None if self.generated is None else common_part([squares, self.generated])
        squares, counted = parts or (squares, torch.ones_like(squares))
        sums, counts = ((x * counted).flatten(1).sum(1) for x in (squares, 1))
        return (sums / counts.clamp(min=1)).max()


def _generated_positions(rows: Tensor, rounding: float) -> Tensor | None:
    """From the `rows` of a fit, `[rows, videos, ..., channels]`."""
    by_position = rows.flatten(1, -2).transpose(0, 1).double()
    found = sampler.generated_positions((by_position @ by_position.mT).cpu().numpy(), rounding)
    if found is None or found.all():
        return None
    return torch.from_numpy(found).to(rows.device).view(*rows.shape[1:-1], 1)
