"""How the sensitivity follows from the roughness and the size of a video."""

import random

import pytest

from foveate.policy.estimate import sensitivity_of


@pytest.mark.parametrize(
    ("roughness", "needed"),
    [
        pytest.param([(0.82, 0.25), (0.77, 0.20)], 1.26, id="rough bed, 40 steps with CFG"),
        pytest.param([(0.80, 0.21), (0.73, 0.14)], 1.09, id="the same, another prompt"),
        pytest.param([(0.86, 0.26), (0.77, 0.21)], 0.87, id="rough bed, 8 steps from an image"),
        pytest.param([(0.83, 0.51), (0.69, 0.42)], 0.61, id="smooth bed, 20 steps"),
    ],
)
def test_a_small_videos_roughness_does_not_mislead_its_estimate(roughness, needed):
    """These were measured at 4,160 tokens. `needed` makes the estimate equal the true error."""
    assert 1 / 1.6 < sensitivity_of(roughness, 4160) / needed < 1.6


def test_the_roughness_counts_more_as_the_video_grows_up_to_480p():
    def spread(tokens):
        return sensitivity_of([(0.8, 0.3)], tokens) / sensitivity_of([(0.8, 0.15)], tokens)

    sizes = sorted(random.Random(0).sample(range(100, 32_760), 20))
    spreads = [spread(tokens) for tokens in (*sizes, 32_760)]
    assert spreads == sorted(set(spreads)) and spreads[0] > 1 and spreads[-1] > 2
    assert spread(75_600) == spread(None) == spread(32_760)
