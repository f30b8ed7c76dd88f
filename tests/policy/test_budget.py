import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveate.policy.budget import allot, divide, ladder, resample

SHARES = ladder(0.1)


@given(
    st.lists(st.lists(st.floats(0, 4), min_size=len(SHARES), max_size=len(SHARES)), min_size=1),
    st.floats(0.01, 1),
)
def test_the_chosen_shares_meet_the_tolerance(by_head, tolerance):
    found = allot(SHARES, [[1.0] * len(by_head), *zip(*by_head, strict=True)], tolerance)
    squares = [
        0 if s == 1 else e[SHARES.index(s)] for s, e in zip(found.keep, by_head, strict=True)
    ]
    assert found.error == pytest.approx(math.sqrt(sum(squares) / len(by_head)))
    assert found.error <= tolerance + 1e-9


def test_keys_go_to_the_head_where_they_remove_most_error():
    squares = [[1, 1, 1], [0.001, 0.5, 0.02], [0.0, 0.01, 0.019], [0.0, 0.0, 0.018]]
    assert allot([0.1, 0.2, 0.4], squares, 0.11).keep == (0.1, 0.2, 0.1)


def test_a_measurement_that_is_not_finite_keeps_every_key():
    assert allot([0.1], [[1.0, 1.0], [0.0, math.nan]], 0.5).keep == (1.0, 1.0)


def test_a_ladder_is_short_however_low_it_starts():
    assert ladder(1e-9)[:2] == (1e-9, 0.05) and len(ladder(1e-9)) < 10


@given(
    st.lists(st.lists(st.floats(0, 4), min_size=len(SHARES), max_size=len(SHARES)), min_size=1),
    st.floats(0.1, 0.99),
)
def test_divided_shares_have_the_mean_asked_for(by_head, mean):
    found = divide(SHARES, [[1.0] * len(by_head), *zip(*by_head, strict=True)], mean)
    assert sum(found.keep) / len(by_head) == pytest.approx(mean)
    assert all(0.1 <= share <= 1 for share in found.keep)


def test_a_mean_is_divided_in_favour_of_the_head_that_gains():
    squares = [[1, 1], [0.5, 0.02], [0.2, 0.019], [0.0, 0.018]]
    found = divide([0.1, 0.2, 0.4], squares, 0.2)
    assert found.keep == pytest.approx((0.3, 0.1)) and found.error == pytest.approx(0.06**0.5)


def test_resampled_errors_fall_to_nothing_at_every_key():
    assert resample([0.2, 0.6], [[4.0], [2.0]], [0.1, 0.4, 0.8]) == [
        [4.0],
        [pytest.approx(3.0)],
        [pytest.approx(1.0)],
    ]
