import torch
from hypothesis import given
from hypothesis import strategies as st

from foveate.ops.rounding import empty_parcel, parcel, rounded


@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([0, 1e-3, 1, 1e4]),
)
def test_a_parcel_errs_by_half_a_step_of_its_run(shape, dtype, size):
    x = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * size).to(dtype)
    got, room = rounded(x), empty_parcel(x)
    assert (got.shape, got.dtype) == (x.shape, dtype)
    assert (parcel(x).shape, parcel(x).dtype) == (room.shape, room.dtype)
    for run, arrived in zip(*(y.double().flatten().split(128) for y in (x, got)), strict=True):
        assert (arrived - run).abs().max() <= run.abs().max() * (0.5 / 127 + torch.finfo(dtype).eps)
