"""A model of the user's own, which a `ModelSpec` describes."""

import math

import pytest
import torch
from torch import nn

import foveate
from tests import oracle

GRID = 3, 9, 11
VIDEO = math.prod(GRID)
SPEC = {"attentions": "layers.*.mix", "latents": "x", "grid": lambda *_: GRID}
SPEC |= {"video": lambda _, given: given["before"], "noise": lambda _, given: given["t"]}


class Processor:
    def __call__(self, mix, x, mask):
        q, k, v = (p(x).unflatten(2, (2, -1)).transpose(1, 2) for p in (mix.q, mix.k, mix.v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **mix.options)
        return out.transpose(1, 2).flatten(2)


class Layer(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.mix = mix = nn.Module()
        mix.q, mix.k, mix.v = (nn.Linear(32, 32) for _ in range(3))
        mix.heads, mix.processor, mix.options = 2, Processor(), options

    def forward(self, x, mask):
        return x + self.mix.processor(self.mix, x, mask)


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layers = nn.ModuleList(Layer(options) for _ in range(2))

    def forward(self, x, t, before, mask=None):
        for layer in self.layers:
            x = layer(x, mask)
        return x


def results(model, x, before, mask):
    x = x.clone().requires_grad_()
    out = model(x, 0.5, before, None if mask is None else mask[:, None, None])
    return out, *torch.autograd.grad((out * x.detach()).sum(), x)


@pytest.mark.parametrize(("before", "after"), [(0, 7), (7, 0), (130, 9)])
def test_other_tokens_are_exact_wherever_they_lie_and_their_mask_is_honoured(before, after):
    model, x = Model(), torch.randn(2, before + VIDEO + after, 32)
    mask = torch.rand(x.shape[:2]) < 0.6
    mask[:, before : before + VIDEO] = True
    want, spec = results(model, x, before, mask), foveate.ModelSpec(**SPEC)
    with foveate.apply(model, spec=spec, keep=0.9999, dispatch="sparse"):
        assert max(map(oracle.error, results(model, x, before, mask), want)) < 1e-5

    del model.layers[1]
    want = results(model, x, before, mask)[0]
    with foveate.apply(model, spec=spec, keep=0.1, dispatch="sparse", tail=False):
        differs = (results(model, x, before, mask)[0] - want).abs().amax((0, 2)) > 1e-4
    assert differs.nonzero().flatten().tolist() == list(range(before, before + VIDEO))


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize(
    ("options", "masked", "why"),
    [
        ({}, True, "its mask hides some of the video"),
        ({"is_causal": True}, False, "its mask is not one of keys alone"),
        ({"scale": 1.0}, False, "it has dropout, or a scale of its own"),
    ],
)
def test_what_the_kernels_cannot_express_stays_dense(options, masked, why, trains):
    model, x = Model(**options), torch.randn(1, 4 + VIDEO + 3, 32)
    mask = (torch.rand(1, 1, 1, x.shape[1]) < 0.5) if masked else None
    want, spec = model(x, 0.5, 4, mask), foveate.ModelSpec(**SPEC)
    with (
        foveate.apply(model, spec=spec, dispatch="sparse") as handle,
        torch.set_grad_enabled(trains),
    ):
        assert oracle.error(model(x, 0.5, 4, mask), want) < 1e-6
    assert [block.dense_calls for block in handle.report().blocks] == [{why: 1}] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attentions": ()}, "set ModelSpec.attentions"),
        ({"attentions": "layers.*"}, "can use foveate.VideoAttention"),
        ({"latents": "sample"}, "no argument sample"),
        ({"grid": "thw"}, "axes such as"),
        ({"grid": "bcthw"}, "lacks the axes"),
        ({"video": "middle"}, "'first', 'last' or a function"),
        ({"video": None}, "4 tokens besides the grid"),
    ],
)
def test_a_wrong_spec_is_told_what_to_set(changes, message):
    model = Model()
    with pytest.raises(ValueError, match=message):
        foveate.apply(model, spec=foveate.ModelSpec(**SPEC | changes), dispatch="sparse")
        model(torch.randn(1, 4 + VIDEO, 32), 0.5, 4)
