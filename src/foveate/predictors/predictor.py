"""Low-rank predictors of attention: two projections for each head, `[2, heads, head_dim, rank]`.

They project q and k after the rotary embedding, because the keys that matter depend on position.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from foveate.ops.order import spread_rows
from foveate.ops.reference import wide, without_autocast

_QUERIES, _KEYS = 512, 4096

Rows = Callable[[Tensor, int, int], Tensor]
"""`spread_rows`, wherever the video's tokens are."""


def _sample(rows: Rows, x: Tensor, count: int, turn: int) -> Tensor:
    """`[heads, count, head_dim]`, from one video of the batch."""
    return rows(x[turn % x.shape[0], None], count, turn)[0].transpose(0, 1)


@without_autocast
def moments(q: Tensor, k: Tensor, turn: int, rows: Rows = spread_rows) -> Tensor:
    """`[2, heads, head_dim, head_dim]`. Keys are centred, since softmax ignores their mean."""
    queries, keys = (wide(_sample(rows, x, _KEYS, turn)) for x in (q, k))
    both = torch.stack([queries, keys - keys.mean(1, keepdim=True)])
    return (both.mT @ both / both.shape[2]).float()


def fitted(moments: Tensor, rank: int) -> Tensor:
    """The projections whose logits have the least squared error, given `moments` `[..., 2, ...]`.

    The projected keys are white, so distances between projected queries are distances in logits.
    """
    moments, dim = moments.double().cpu(), moments.shape[-1]
    ridge = 1e-4 * moments.diagonal(0, -2, -1).mean(-1) + 1e-12
    eye = torch.eye(dim, device="cpu")
    of_q, of_k = torch.linalg.cholesky(moments + ridge[..., None, None] * eye).unbind(-4)
    left, values, right = torch.linalg.svd(of_q.mT @ of_k)
    pair = (of_k @ right.mT)[..., :rank], (of_q @ left / values[..., None, :])[..., :rank]
    # Of equal size, so that one learning rate suits both.
    balance = (pair[1].norm(dim=(-2, -1)) / pair[0].norm(dim=(-2, -1))).sqrt()[..., None, None]
    both = torch.stack([pair[0] * balance, pair[1] / balance], -4)
    return (both * (rank / dim) ** 0.25).float()


@without_autocast
def gradient(q: Tensor, k: Tensor, weights: Tensor, turn: int, rows: Rows = spread_rows) -> Tensor:
    """The gradient of the KL divergence from true to predicted attention, on a sample.

    It is written out because it runs inside an operator, where autograd is off. That also keeps
    it apart from the model's graph.
    """
    queries, keys = _sample(rows, q, _QUERIES, turn), _sample(rows, k, _KEYS, turn)
    keys = keys - keys.mean(1, keepdim=True)
    of_q, of_k = weights.to(q)
    low_q, low_k, scale = queries @ of_q, keys @ of_k, weights.shape[-1] ** -0.5
    true = (queries * q.shape[-1] ** -0.5 @ keys.mT).softmax(-1)
    d_logits = (low_q * scale @ low_k.mT).softmax(-1) - true
    both = queries.mT @ (d_logits @ low_k), keys.mT @ (d_logits.mT @ low_q)
    return torch.stack(both).float() * (scale / queries.shape[1])
