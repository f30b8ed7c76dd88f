"""Takes the systematic part out of sparse attention's error.

The tail errs alike for like queries, and such errors add up through the model where random ones
cancel. So each head's error is measured on a few exact queries, fitted as an affine function of
the query, and taken off all the others by `AttentionBackend.repair`.
"""

import torch
from torch import Tensor

from foveate.kernels import RIDGE
from foveate.ops.reference import wide


def fit(q: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """A ridge regression of `errors` on `q`, which are `[batch, queries, heads, d]`.

    It gives weights `[batch, heads, d, d]` and biases `[batch, heads, 1, d]`.
    """
    dim = q.shape[3]
    both = wide(torch.cat([q, errors], 3).transpose(1, 2).contiguous())
    means = both.mean(2, keepdim=True)
    both -= means
    spread, wanted = (both[..., :dim].mT @ both).split(dim, 3)
    diagonal = spread.diagonal(0, 2, 3)
    diagonal += RIDGE * diagonal.mean(2, keepdim=True).clamp(min=1e-20)
    # None of these three waits for the GPU, as `solve` would.
    lower = torch.linalg.cholesky_ex(spread).L
    half = torch.linalg.solve_triangular(lower, wanted, upper=False)
    weights = torch.linalg.solve_triangular(lower.mT, half, upper=True)
    return weights, means[..., dim:] - means[..., :dim] @ weights
