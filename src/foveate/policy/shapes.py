"""The sizes of a model call, and what the policy knows of the device that runs it."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveate.devices import Architecture
from foveate.kernels import GROUP
from foveate.ops.backends import AttentionBackend
from foveate.policy.timings import Timings

Array = NDArray[np.float64]


class CallShape(NamedTuple):
    """A model and its input.

    Attributes:
        parameters: the count of one layer's weights.
        tokens: of one video. `text` counts the other tokens in its sequence.
    """

    layers: int
    heads: int
    head_dim: int
    parameters: float
    batch: int
    tokens: int
    text: int
    itemsize: int

    @property
    def dense_flops(self) -> int:
        """Of one layer's dense self-attention."""
        return 4 * self.batch * self.tokens**2 * self.heads * self.head_dim

    def selection_bytes(self, heads: int, queries: int) -> int:
        groups, cubes = math.ceil(queries / GROUP), math.ceil(self.tokens / GROUP)
        return self.batch * heads * groups * cubes * GROUP // 8


class Device(NamedTuple):
    """`flops` is what its dense attention sustains. It and `memory` are None on a CPU.

    `timings` are those of a file that the user has given.
    """

    backend: AttentionBackend
    flops: float | None = None
    memory: float | None = None
    architecture: Architecture = Architecture.HOPPER
    timings: Timings | None = None
