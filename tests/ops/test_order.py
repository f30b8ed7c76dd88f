import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from foveate.ops.order import cube_order, spread


def points(grid):
    return torch.stack(torch.unravel_index(cube_order(grid), grid), 1)


@given(st.tuples(st.integers(1, 9), st.integers(1, 20), st.integers(1, 20)))
@example((5, 7, 13))
@example((1, 6, 6))
@example((21, 30, 52))
@example((1, 1, 1))
def test_every_token_comes_once(grid):
    assert cube_order(grid).sort().values.tolist() == list(range(math.prod(grid)))


@pytest.mark.parametrize("cube", [(4, 2, 2), (4, 2, 4), (4, 4, 4), (8, 4, 4), (8, 4, 8)])
def test_every_run_of_a_regular_grid_is_a_cube(cube):
    runs = points((8, 16, 32)).view(-1, math.prod(cube), 3)
    sides = runs.amax(1) - runs.amin(1) + 1
    assert (sides == torch.tensor(cube)).all()


@pytest.mark.parametrize("grid", [(21, 30, 52), (21, 45, 80), (13, 30, 45)])
def test_groups_of_a_ragged_grid_are_about_as_compact_as_cubes(grid):
    groups = points(grid)[: math.prod(grid) // 128 * 128].view(-1, 128, 3).float()
    of_4_4_8 = sum((side**2 - 1) / 12 for side in (4, 4, 8))
    assert groups.var(1, correction=0).sum(1).mean() < 1.1 * of_4_4_8


@given(st.integers(1, 300), st.integers(1, 5000), st.integers(0, 10**6))
def test_a_spread_sample_is_distinct_and_in_range(count, among, turn):
    sample = spread(count, among, torch.device("cpu"), turn)
    assert len(sample) == min(count, among)
    assert (sample.diff() > 0).all() and sample[0] >= 0 and sample[-1] < among


def test_a_spread_sample_falls_on_every_phase_of_a_period():
    phases = (spread(4096, 65536, torch.device("cpu")) % 16).bincount(minlength=16)
    assert phases.min() > 200


@pytest.mark.parametrize(
    ("stretch", "sides"), [(1, [8, 4, 4]), (4, [16, 2, 4]), (16, [32, 2, 2]), (0.25, [2, 8, 8])]
)
def test_a_stretch_lengthens_groups_in_time(stretch, sides):
    places = torch.stack(torch.unravel_index(cube_order((32, 16, 16), stretch), (32, 16, 16)), 1)
    low, high = places.view(-1, 128, 3).aminmax(dim=1)
    assert (high - low + 1).prod(1).eq(128).all() and (high - low + 1)[0].tolist() == sides
