"""Attention written as one masked softmax, for tests to compare with."""

import math

import pytest
import torch

from foveate.ops.bits import pack, unpack
from foveate.ops.order import layout_of

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
KERNELS = ["triton", pytest.param("hopper", marks=pytest.mark.hopper)]
INT8_KERNELS = [*KERNELS, pytest.param("ampere", marks=pytest.mark.gpu)]
# Triton's interpreter multiplies bfloat16 wrongly.
HALVES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
cpu_sampling = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU samples in 16 bits")


def randn(*shape, dtype=torch.float32, device="cpu", count=3):
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for _ in range(count)]


def error(x, exact):
    return float((x.detach().double() - exact.detach()).norm() / exact.detach().norm())


def dense(q, k, v, key_mask=None):
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
    if key_mask is not None:
        logits = logits.masked_fill(~key_mask[:, None, None], -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1), v)


def random_case(batch, heads, grid, share, device, text_mask=None, text_first=False):
    """A layout, and a selection that keeps each key with probability `share`."""
    layout = layout_of(grid, device, text_mask, text_first)
    shape = (batch, heads, len(layout.queries) // 128, len(layout.keys))
    return layout, pack((torch.rand(shape, device=device) < share) & (layout.keys >= 0))


def sparse_problem(k, v, selection, layout, tail, tokens):
    """Keys and values with the cubes' means appended, and the bias `[b, h, queries, keys]`."""
    batch, heads = selection.shape[:2]
    chosen, real = unpack(selection), layout.keys >= 0
    weight = torch.zeros(*chosen.shape[:3], k.shape[1], dtype=torch.float64, device=k.device)
    weight[..., layout.keys[real].long()] = chosen[..., real].double()
    if layout.text_mask is not None:
        text = slice(layout.text_start, layout.text_start + layout.text_mask.shape[1])
        weight[..., text] = layout.text_mask[:, None, None].double()
    if tail:
        cubes = [rows[rows >= 0].long() for rows in layout.keys.split(64) if rows[0] >= 0]
        left = torch.stack([len(rows) - weight[..., rows].sum(-1) for rows in cubes], -1)
        weight = torch.cat([weight, left], -1)
        k, v = (torch.cat([x, *(x[:, r].mean(1, keepdim=True) for r in cubes)], 1) for x in (k, v))
    group = torch.empty(tokens, dtype=torch.long, device=k.device)
    position = (layout.queries >= 0).nonzero()[:, 0]
    group[layout.queries[position].long()] = position // 128
    return k, v, weight[:, :, group].log().expand(batch, heads, -1, -1)


def sparse(q, k, v, selection, layout, tail):
    """The output and log-sum-exp. Products round to the inputs' dtype, as PyTorch's do."""
    k, v, bias = sparse_problem(k, v, selection, layout, tail, q.shape[1])
    wide = torch.promote_types(q.dtype, torch.float32)
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k).to(wide) / math.sqrt(q.shape[-1]) + bias.to(wide)
    out = torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1).to(v.dtype), v)
    return out, logits.logsumexp(-1).transpose(1, 2)


def with_gradients(function, inputs, upstream, dtype=None):
    """The outputs of `function`, then the gradients of its inputs."""
    inputs = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    upstream = [g.to(x.dtype) for g, x in zip(upstream, outputs, strict=True)]
    return [*outputs, *torch.autograd.grad(outputs, inputs, upstream)]
