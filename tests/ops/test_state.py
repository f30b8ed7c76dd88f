import torch
from hypothesis import given
from hypothesis import strategies as st

from foveate.ops.state import State, merge


def state_of(logits, values):
    return State(logits.softmax(-1) @ values, logits.logsumexp(-1))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(sum), st.randoms())
def test_states_of_any_partition_merge_to_the_whole_in_any_order(sizes, random):
    logits = 20 * torch.randn(5, sum(sizes), dtype=torch.float64)
    values = torch.randn(sum(sizes), 3, dtype=torch.float64)
    parts = list(map(state_of, logits.split(sizes, 1), values.split(sizes)))
    random.shuffle(parts)
    cut = random.randint(1, len(parts))
    torch.testing.assert_close(merge(merge(*parts[:cut]), *parts[cut:]), state_of(logits, values))


def test_an_empty_state_changes_nothing_and_gives_no_nan_gradient():
    out = torch.randn(4, 3, requires_grad=True)
    lse = torch.tensor([0.5, -900.0, 900.0, -torch.inf], requires_grad=True)
    none = State(
        torch.zeros(4, 3, requires_grad=True), torch.full((4,), -torch.inf).requires_grad_()
    )
    state = State(out * lse.isfinite()[:, None], lse)
    merged = merge(none, state)
    torch.testing.assert_close(merged, state)
    gradients = torch.autograd.grad(merged, [out, lse, *none], [torch.ones(4, 3), torch.ones(4)])
    assert all(g.isfinite().all() for g in gradients)
    assert gradients[1].tolist() == [1, 1, 1, 0]
