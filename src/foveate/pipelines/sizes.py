"""The sizes that a transformer's tables of positions cover."""

from collections.abc import Mapping
from typing import Any

MOST_POSITIONS = 1024
"""Along each side, unless a model's configuration says otherwise."""


def largest_sides(config: Mapping[str, Any], in_space: int) -> tuple[int, int]:
    """Height and width in pixels. A latent position spans `in_space` of them."""
    if config.get("patch_size_t") and "sample_height" in config:  # CogVideoX 1.5
        return config["sample_height"] * in_space, config["sample_width"] * in_space
    side = config.get("rope_max_seq_len", MOST_POSITIONS) * 2 * in_space
    return side, side


def check_sides(most: tuple[int, int], height: int, width: int) -> None:
    if height > most[0] or width > most[1]:
        raise ValueError(
            f"this model has positions up to a height of {most[0]} and a width of {most[1]}, so it "
            f"cannot take the size {height}x{width}"
        )
