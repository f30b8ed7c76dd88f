"""What `foveate.calibrate` finds, and its file."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from foveate.ops.order import STRETCHES
from foveate.policy.config import Config
from foveate.policy.estimate import Accuracy
from foveate.policy.priors import Prior, PriorStep

_FORMAT = "foveate-calibration", 1
_FIGURES = "tolerance", "target", "psnr", "exact_psnr", "speedup"
# The names in the file of the fields of `PriorStep`.
_COLUMNS = "level", "stretch", "sizes", "alone", "shared", "rounding"

NEAR = 1.0
"""The decibels by which a check may miss its target. Prompts differ by more."""


@dataclass(frozen=True)
class Calibration:
    """A plan for one model and schedule, with what it reached. `apply` takes it, or its file.

    Attributes:
        tolerance: the largest that reached the `target` PSNR on the requests of the fit.
        psnr: what it reached on the last request, and `speedup` its estimated speed there.
        exact_psnr: between two videos of exact attention by different kernels.
        prior: its measurements, for Foveate's own use.
    """

    tolerance: float
    target: float
    psnr: float
    exact_psnr: float
    speedup: float
    prior: Prior = field(repr=False, compare=False)

    def __str__(self) -> str:
        text = (
            f"A tolerance of {self.tolerance:.3g} reached {self.psnr:.1f} dB at an estimated "
            f"{self.speedup:.1f}× the speed of dense, on the request that checked it. The "
            f"target was {self.target:.1f} dB, and two exact runs reach {self.exact_psnr:.1f}."
        )
        if self.psnr < self.target - NEAR:
            text += f" That falls {self.target - self.psnr:.1f} dB short."
        return text + " Nothing is gained at this target." * (self.speedup <= 1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as a .safetensors file, which says nothing of the machine or the prompts."""
        from foveate.files import write_tensors  # which needs safetensors

        prior = self.prior
        columns = dict(zip(_COLUMNS, zip(*prior.steps, strict=True), strict=True))
        arrays = {**columns, "levels": prior.sigmas}
        tensors = {name: torch.from_numpy(np.array(x, np.float64)) for name, x in arrays.items()}
        about = {name: getattr(self, name) for name in _FIGURES}
        about |= {"calls": prior.calls, "weights": prior.weights, "accuracy": prior.accuracy}
        write_tensors(Path(path), *_FORMAT, tensors, about=json.dumps(about))


def load(given: "Calibration | str | os.PathLike[str]") -> Calibration:
    if isinstance(given, Calibration):
        return given
    if not isinstance(given, (str, os.PathLike)):
        raise TypeError(
            f"calibration must be the result of calibrate, or its file, not {type(given).__name__}"
        )
    from foveate.files import read_metadata, read_tensors

    if not (path := Path(given)).is_file():
        raise FileNotFoundError(f"the calibration {path} does not exist")
    tensors, metadata = read_tensors(path, *_FORMAT), read_metadata(path, *_FORMAT)
    try:
        about, arrays = json.loads(metadata["about"]), {n: x.numpy() for n, x in tensors.items()}
        steps = tuple(map(PriorStep._make, zip(*(arrays[name] for name in _COLUMNS), strict=True)))
        if not all(np.isfinite(x).all() and (x >= 0).all() for x in arrays.values()):
            raise ValueError("a measurement is negative or not finite")
        layers, _ = steps[0].head_mse.shape
        shaped = all(by_layer.shape == (layers,) for by_layer in steps[0][3:])
        if not (shaped and set(arrays["stretch"]) <= set(STRETCHES) and about["calls"] >= 1):
            raise ValueError("its measurements do not fit together")
        steps = tuple(step._replace(stretch=float(step.stretch)) for step in steps)
        accuracy = Accuracy(*map(float, about["accuracy"])) if about.get("accuracy") else None
        calls, weights = int(about["calls"]), tuple(about["weights"])
        prior = Prior(steps, tuple(arrays["levels"]), calls, weights, accuracy)
        Config(tolerance=about["tolerance"])
        tolerance, target, psnr, exact, speedup = (float(about[name]) for name in _FIGURES)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    return Calibration(tolerance, target, psnr, exact, speedup, prior)


def with_calibration(
    given: "Calibration | str | os.PathLike[str] | None", settings: Mapping[str, object]
) -> tuple[Mapping[str, object], Prior | None]:
    """The `settings` with the calibration's tolerance, unless they have one, and its prior."""
    if given is None:
        return settings, None
    found = load(given)
    return {"tolerance": found.tolerance, **settings}, found.prior
