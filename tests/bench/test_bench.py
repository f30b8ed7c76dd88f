import dataclasses

import pytest
import torch
from torch.nn.attention import SDPBackend

from foveate.bench import contenders, operator, peers
from foveate.ops.backends import AUTO
from tests.oracle import DEVICE

GRID = (5, 9, 20)


@pytest.fixture
def case():
    inputs = tuple(torch.randn(3, 1, 900, 2, 16))
    return contenders.Case(inputs, GRID, torch.tensor([1, 4]))


class WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 1.1 * gradient)


@pytest.mark.parametrize(
    ("spoil", "name"),
    [
        (lambda q, k, v: (q, k, v.roll(1, 1)), "output"),
        (lambda q, k, v: (q, k, v * torch.nan), "output"),
        (lambda q, k, v: (q, WrongGradient.apply(k), v), "dK"),
    ],
)
def test_a_wrong_kernel_is_not_timed(case, spoil, name):
    right = contenders.dense(case, SDPBackend.FLASH_ATTENTION)
    wrong = dataclasses.replace(right, run=lambda *x: right.run(*spoil(*x)))
    with pytest.raises(operator.WrongResultError, match=f"its {name} is off"):
        operator.measure(wrong, torch.zeros(1))


@pytest.mark.parametrize("make", [peers.flex_blocks, peers.flex_window])
def test_flex_masks_hold_the_keys_that_they_claim(case, make, monkeypatch):
    def by_its_blocks(mask):
        def table(counts, indices):
            listed = torch.arange(indices.shape[-1]) < counts[..., None]
            blocks = torch.zeros_like(listed).scatter_(-1, indices.long(), listed)
            return blocks.repeat_interleave(128, -1).repeat_interleave(128, -2)

        token = torch.arange(896)
        allowed = table(mask.kv_num_blocks, mask.kv_indices) & mask.mask_mod(
            token, 0, token[:, None], token
        )
        allowed |= table(mask.full_kv_num_blocks, mask.full_kv_indices)
        shares.append(float(allowed.float().mean()))
        return lambda *x: torch.nn.functional.scaled_dot_product_attention(*x, attn_mask=allowed)

    shares = []
    monkeypatch.setattr(peers, "_flex", by_its_blocks)
    peer = make(case, 0.3)
    q, k, v = (x[:, :, -1:] for x in peer.inputs)
    got = peer.run(*peer.inputs)[:, peer.rows, -1:]
    torch.testing.assert_close(got, peer.expect(q[:, peer.rows], k, v))
    assert shares == [pytest.approx(peer.share, abs=0.01)]


def test_ratios_are_to_dense_attention_and_the_yardstick_has_an_error():
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    inputs = tuple(torch.randn(3, 1, 900, 2, 64, device=DEVICE, dtype=dtype))
    dense, *rows, yardstick = operator.run_case(inputs, GRID, [0.2], False, True, print)
    ours, kernel = (row for row in rows if row["name"] in (operator.OPERATOR, operator.KERNEL))
    assert ours["forward_ratio"] == pytest.approx(dense["forward_ms"] / ours["forward_ms"])
    assert ours["share"] == pytest.approx(0.2) and dense["error"] < 0.01
    assert 0 < ours["error"] < kernel["error"] > yardstick["error"] > 0


def test_eight_bits_are_checked_and_timed_forward_only(case):
    rounding = contenders.operator(case, 0.3, AUTO, int8=True)
    row = operator.measure(rounding, torch.ones(1))
    assert row["forward_ms"] > 0 and "backward_ms" not in row
    wrong = dataclasses.replace(rounding, run=lambda q, k, v: rounding.run(q, k, v.roll(1, 1)))
    with pytest.raises(operator.WrongResultError, match="its output is off"):
        operator.measure(wrong, torch.ones(1))
