import pytest
import torch

import foveate
from foveate.ops.backends import AUTO
from foveate.ops.bits import unpack
from foveate.ops.order import layout_of
from foveate.ops.placement import View
from foveate.ops.probe import probe
from foveate.ops.selector import Selector, project
from foveate.ops.sparse import attend
from foveate.predictors import predictor
from foveate.predictors.profiler import SHARES, Profile, measure
from tests import oracle

CPU = torch.device("cpu")


@pytest.mark.parametrize("grid", [(4, 16, 16), (5, 7, 13), (1, 6, 6)])
def test_the_probe_measures_the_operators_error(grid):
    q, k, v = torch.randn(3, 2, torch.Size(grid).numel(), 2, 16)
    squares = probe(View(q, k, v, layout_of(grid, CPU), Selector(AUTO)), (0.1, 0.5), True, 0)
    exact = oracle.dense(q, k, v)
    errors = [foveate.attention(q, k, v, grid=grid, keep=s) - exact for s in (0.1, 0.5)]
    want = torch.stack([exact, *errors]).square().sum((1, 2, 4))
    torch.testing.assert_close(squares, want.float(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("grid", [(4, 16, 16), (5, 7, 13)])
def test_a_profile_agrees_with_the_whole_attention_matrix(grid):
    tokens, layout = torch.Size(grid).numel(), layout_of(grid, CPU)
    q, k, v = torch.randn(3, 1, tokens, 2, 16)
    q[:, :, 1] *= 4
    profile = Profile.of(measure(View(q, k, v, layout, Selector(AUTO)), [layout] * 4, 0.1, True, 0))

    order = layout.keys[:tokens]
    weights = torch.einsum("qhd,khd->hqk", q[0, order].double() / 4, k[0, order].double()).softmax(
        -1
    )
    critical = (weights.sort(descending=True).values.cumsum(-1) < 0.9).sum(-1) + 1
    assert profile.sparsity[0] == pytest.approx(1 - critical.double().mean(1) / tokens, abs=0.02)
    masses = torch.stack([part.sum(1) for part in weights.split(128, 1)], 1) / tokens
    selection = Selector(AUTO).select((q, k, k), layout, torch.tensor([[0.1]]))
    chosen = unpack(selection)[0, ..., :tokens]
    held, row = (masses * chosen).sum((1, 2)), SHARES.index(0.1)
    assert profile.held[row] == pytest.approx(held, rel=1e-4)
    best = masses.topk(round(0.1 * tokens)).values.sum((1, 2))
    assert profile.best[row] == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize("alike", [False, True])
def test_groups_share_a_selection_only_if_that_adds_little_error(alike):
    grid, (q, k, v) = (4, 16, 16), torch.randn(3, 1, 1024, 2, 16)
    layout = layout_of(grid, CPU)
    # Each group's queries look one way. Neighbouring groups look elsewhere, or all are alike.
    ways = 2 * torch.randn(1 if alike else 8, 2, 16).expand(8, -1, -1)
    q[0, layout.queries] = ways.repeat_interleave(128, 0)
    view = View(q, k, v, layout, Selector(AUTO))
    sharing = Profile.of(measure(view, [layout] * 4, 0.1, True, 0)).sharing

    def squared_error(group):
        selector = Selector(AUTO, group=group)
        selection = selector.select((q, k, k), layout, torch.tensor([[0.1]]))
        out = attend(q, k, v, selector.for_kernels(selection, layout), layout, True, AUTO).out
        return float((out - oracle.dense(q, k, v)).square().sum())

    want = [squared_error(128) / squared_error(group) for group in (256, 512)]
    assert sharing[:, 0].tolist() == pytest.approx(want, rel=0.01)
    assert (sharing >= 0.9).flatten().tolist() == [alike] * 4


def test_the_predictors_gradient_is_that_of_the_kl_divergence():
    q, k = torch.randn(2, 1, 300, 2, 16, dtype=torch.float64)
    weights = torch.randn(2, 2, 16, 4, dtype=torch.float64, requires_grad=True)
    true = torch.einsum("bqhd,bkhd->bhqk", q, k).div(4).softmax(-1)
    guess = torch.einsum("bqhd,hdr,bkhe,her->bhqk", q, weights[0], k, weights[1]).div(2)
    loss = -(true * guess.log_softmax(-1)).sum() / 300
    got = predictor.gradient(q, k, weights.detach(), 0)
    torch.testing.assert_close(got, torch.autograd.grad(loss, weights)[0].float())


def test_the_first_fit_recovers_attention_of_low_rank():
    q = torch.randn(1, 500, 2, 4) @ torch.randn(4, 16) / 2
    k = torch.randn(1, 500, 2, 16) + 3
    weights = predictor.fitted(predictor.moments(q, k, 0), 4)
    low = project(q, weights[0]), project(k, weights[1])
    guess = torch.einsum("bqhd,bkhd->bhqk", *low).div(2).softmax(-1)
    assert (
        oracle.error(guess, torch.einsum("bqhd,bkhd->bhqk", q, k).div(4).softmax(-1).double())
        < 0.01
    )


@pytest.mark.parametrize("group", [256, 512])
@pytest.mark.parametrize("grid", [(4, 16, 16), (5, 7, 13), (1, 1, 513), (1, 6, 6)])
def test_a_larger_group_is_scored_by_its_own_queries(grid, group):
    order = layout_of(grid, CPU).queries
    for number, rows in enumerate(Selector(AUTO, group=group).scoring_rows(order)):
        real = rows[rows >= 0].tolist()
        assert real and set(real) <= set(order[number * group :][:group].tolist())
        assert len(set(real)) == len(real)
