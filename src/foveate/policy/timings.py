"""What `foveate doctor` has timed on one GPU. It replaces the cost model's cautious figures."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

_FORMAT = "foveate-costs", 1


class BackendTimes(NamedTuple):
    """The first two are as in `KernelCosts`.

    Attributes:
        overhead: the time of a call with no keys, over the one that the cost model expects.
    """

    per_key: float
    int8_saving: float
    overhead: float


@dataclass(frozen=True)
class Timings:
    """Times are multiples of that of PyTorch's fastest dense attention.

    Attributes:
        gpu: its name.
        dense_flops: what that attention sustains.
        backends: by name.
        dense_kernels: the time of each other dense kernel that was timed, by its name.
    """

    gpu: str
    dense_flops: float
    backends: Mapping[str, BackendTimes]
    dense_kernels: Mapping[str, float]

    def __post_init__(self) -> None:
        times = [self.dense_flops, *self.dense_kernels.values()]
        times += [x for each in self.backends.values() for x in (each.per_key, each.overhead)]
        savings = [each.int8_saving for each in self.backends.values()]
        for values, least, most in ((times, 0, math.inf), (savings, -math.inf, 1)):
            for value in values:
                if not (isinstance(value, int | float) and least < value < most):
                    raise ValueError(
                        f"times must be positive numbers and savings below 1, but it has {value!r}"
                    )

    def content(self) -> dict[str, Any]:
        return asdict(self) | {"backends": {n: x._asdict() for n, x in self.backends.items()}}

    @classmethod
    def of(cls, content: Mapping[str, Any]) -> Self:
        backends = {name: BackendTimes(**times) for name, times in content["backends"].items()}
        return cls(str(content["gpu"]), content["dense_flops"], backends, content["dense_kernels"])

    def save(self, path: Path) -> None:
        from foveate.files import write_json  # which needs safetensors

        write_json(path, *_FORMAT, self.content())

    @classmethod
    def load(cls, path: Path) -> Self:
        from foveate.files import read_json  # which needs safetensors

        if not path.is_file():
            raise FileNotFoundError(
                f"the costs file {path} does not exist; foveate doctor writes it"
            )
        content = read_json(path, *_FORMAT)
        try:
            return cls.of(content)
        except KeyError as error:
            raise ValueError(f"{path} cannot be used: it lacks {error}") from None
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{path} cannot be used: {error}") from None


class NamedTimings(NamedTuple):
    """`Timings`, with the name of the file that they came from."""

    file: str
    timings: Timings

    def __str__(self) -> str:
        return f"{self.file}, timed on {self.timings.gpu}"

    def as_text(self) -> str:
        return json.dumps([self.file, self.timings.content()])

    @classmethod
    def from_text(cls, text: str) -> Self:
        file, content = json.loads(text)
        return cls(file, Timings.of(content))
