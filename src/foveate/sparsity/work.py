"""The arithmetic of each part of the method, as a share of dense attention's."""

from foveate.kernels import CENTRES, CUBE, GROUP, SAMPLE
from foveate.sparsity.probe import PROBED

_CLUSTERING = 112  # products of a query in `centres`, as a count of keys attended


def sparse(keep: float) -> float:
    return keep + 1 / CUBE


def selection(tokens: int) -> float:
    """Scores need no values, so they cost half. The sample is scored twice more."""
    return CENTRES / GROUP / 2 * (1 + 2 * min(1, SAMPLE / tokens)) + _CLUSTERING / tokens


def probe(shares: tuple[float, ...], tokens: int) -> float:
    return min(1, PROBED / tokens) * (1 + sum(sparse(s) + selection(tokens) for s in shares))
