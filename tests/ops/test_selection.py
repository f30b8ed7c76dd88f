import math

import numpy as np
import pytest
import torch

from foveate.kernels import SAMPLE
from foveate.ops.backends import backend_named
from foveate.ops.bits import pack, unpack
from foveate.ops.order import layout_of
from foveate.ops.selection import keep_for_mass, select
from tests import oracle
from tests.oracle import DEVICE, KERNELS

BACKENDS = ["reference", *KERNELS]


def chosen_by(q, k, grid, keep, backend):
    if backend == "hopper" and q.shape[-1] not in (32, 64, 128):
        pytest.skip("the Hopper kernels select at sizes 32, 64 and 128")
    layout = layout_of(grid, DEVICE)
    keep = torch.as_tensor(keep, device=DEVICE).view(1, -1, 1)
    return unpack(select(q, k, layout, keep, backend_named(backend))), layout


def inputs(grid, heads=1, dim=64):
    return oracle.randn(1, math.prod(grid), heads, dim, dtype=torch.float16, device=DEVICE, count=2)


def clustered(grid, heads, dim):
    """Queries of four kinds, in two pairs, scattered at random."""
    _, k = inputs(grid, heads, dim)
    far, near = torch.randn(2, 2, 1, heads, dim, device=DEVICE)
    side = torch.tensor([1, -1], device=DEVICE)[:, None, None]
    kinds = (2 * far + 0.4 * near * side).flatten(0, 1).half()
    kind_of = torch.randint(4, (math.prod(grid),), device=DEVICE)
    return kinds[kind_of][None], k, kinds.double(), kind_of


def test_bits_are_in_key_order_from_the_low_end():
    chosen = torch.zeros(64, dtype=torch.bool)
    chosen[[0, 31, 34]] = True
    assert pack(chosen).tolist() == [1 - 2**31, 4]
    assert torch.equal(unpack(pack(chosen)), chosen)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dim", [16, 32, 64, 96, 128])
def test_each_head_keeps_its_own_count_of_the_best_keys(backend, dim):
    """Sizes 16 and 32 stand for low-rank projections."""
    grid, tokens = (3, 7, 13), 273
    q, k, kinds, kind_of = clustered(grid, 2, dim)
    chosen, layout = chosen_by(q, k, grid, [0.1, 0.4], backend)
    assert chosen.sum(-1).tolist() == [[[27] * 3, [109] * 3]]
    order = layout.keys[:tokens].long()
    logits = torch.einsum("phd,khd->hpk", kinds, k[0, order].double()) / math.sqrt(dim)
    for group, rows in enumerate(order.split(128)):
        for head, scores in enumerate(logits.softmax(-1)[:, kind_of[rows].unique()].amax(1)):
            kept = chosen[0, head, group, :tokens]
            assert scores[kept].min() > 0.99 * scores[~kept].max()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_few_unlike_queries_get_their_keys_wherever_they_lie(backend):
    q, k = (x.detach() for x in inputs((1, 32, 32)))
    q = 0.05 * q + 2 * k[:, :1]
    q[:, [3, 40, 70]] = 2 * k[:, 999]
    chosen, layout = chosen_by(q, k, (1, 32, 32), 0.004, backend)
    assert {0, 999} <= set(layout.keys[chosen[0, 0, 0]].tolist())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fill", [0.0, 1.0, math.inf, -math.inf, math.nan])
def test_ties_infinities_and_nan_give_the_right_count_of_real_keys(backend, fill, monkeypatch):
    # Triton 3.9's interpreter raises on an argmax over nothing but NaN, where a GPU gives an index.
    monkeypatch.setattr(np, "nanargmax", np.argmax)
    q, k = inputs((1, 10, 20))
    chosen, _ = chosen_by(torch.full_like(q, fill), k.sign(), (1, 10, 20), 0.25, backend)
    assert (chosen.sum(-1) == 50).all() and not chosen[..., 200:].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tokens", [1, 127, 129])
def test_padding_is_never_selected_and_no_group_is_left_empty(backend, tokens):
    q, k = inputs((1, 1, tokens), heads=2)
    chosen, _ = chosen_by(q.abs(), -k.abs(), (1, 1, tokens), [1e-9, 1.0], backend)
    assert (chosen[0, 0].sum(-1) == 1).all()
    assert chosen[0, 1, :, :tokens].all() and not chosen[..., tokens:].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tied", [False, True])
def test_past_the_sample_size_the_share_is_met_closely(backend, tied):
    grid = (5, 30, 41)
    assert math.prod(grid) > SAMPLE
    q, k = inputs(grid)
    chosen, _ = chosen_by(q * (not tied), k, grid, 0.1, backend)
    shares = chosen.sum(-1) / math.prod(grid)
    assert (shares - 0.1).abs().max() < 0.015  # three binomial deviations
    # Tied groups all make the same draw, so their mean is no nearer.
    assert tied or abs(shares.mean() - 0.1) < 0.003


@pytest.mark.gpu
@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dim", [32, 64, 128, 256])
def test_kernels_and_reference_agree_on_a_long_video(dim, backend):
    q, k = (x.bfloat16() for x in clustered((21, 30, 52), 2, dim)[:2])
    kernel, reference = (chosen_by(q, k, (21, 30, 52), 0.1, b)[0] for b in (backend, "reference"))
    assert (kernel & reference).sum() > 0.985 * (kernel | reference).sum()


def test_mass_is_held_and_a_sharp_head_needs_fewer_keys():
    grid, tokens = (4, 16, 16), 1024
    place = torch.stack(torch.unravel_index(torch.arange(tokens), grid), 1).float()
    angles = place @ torch.randn(3, 32) / 6
    features = torch.cat([angles.sin(), angles.cos()], 1)[None, :, None]
    q = (features * torch.tensor([0.3, 4.0])[:, None]).to(DEVICE)
    k = features.expand_as(q).to(DEVICE)
    layout = layout_of(grid, DEVICE)
    keep = keep_for_mass(q, k, layout.keys, tokens, torch.tensor(0.9, device=DEVICE))
    assert keep[0, 1] < 0.5 * keep[0, 0]
    chosen, _ = chosen_by(q, k, grid, keep, "reference")
    order = layout.keys.long()
    weights = torch.einsum("bqhd,bkhd->bhqk", q[:, order], k[:, order]).div(8).softmax(-1)
    held = (weights * chosen.repeat_interleave(128, 2)).sum(-1).mean(-1)
    assert (held - 0.9).abs().max() < 0.015
