"""The settings of `foveate.apply`."""

import dataclasses
import math
import os
import re
from dataclasses import dataclass
from numbers import Real

from foveate.ops.attention import check_budget, check_flag, check_share
from foveate.ops.backends import backend_named

PRESETS = {"careful": 0.07, "balanced": 0.12, "fast": 0.3}
"""Names for a tolerance in generation."""

_TRAINING_PRESETS = {"careful": 0.035, "balanced": 0.07, "fast": 0.2}

_CHOICES: dict[str, tuple[object, ...]] = {
    "selector": ("pooled", "learned"),
    "dispatch": ("auto", "sparse", "dense", "trained"),
    "rank": (32, 64),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """How `foveate.apply` runs a model's self-attention.

    Attributes:
        keep: share of the keys that a query group attends exactly, as a mean over heads; 1.0 is
            dense attention. Under `dispatch="auto"` it is the least that a head keeps.
        mass: instead of `keep`, the share of attention mass to hold; each head gets its own count.
        tail: estimate the other keys. False drops them.
        selector: how keys are chosen. "pooled" needs no training. "learned" trains predictors, and
            a block runs dense until its own are ready.
        rank: the size of a predictor's projections.
        recall: the share of the best possible mass at which a block's predictors are ready.
        taper: in training, the steps over which each head's share of keys falls to its target.
        dispatch: "auto" runs dense wherever sparse is slower or errs too much. "sparse" and
            "dense" force it. "trained" is for a model that was trained with "sparse": it attends
            as it did then, and `tolerance` is spent on forecasts and on sharing between CFG
            branches.
        tolerance: the relative error to expect in a video's final latents, or one of the presets
            "careful", "balanced" and "fast". In training, that of a block's attention.
        reuse: use results of earlier denoising steps, to forecast whole steps and to complete
            sparse attention. By default it is on for long sequences, under `dispatch="trained"`
            and under "auto" without `mass`.
        cache_gib: what the attention cache may take on each GPU. By default, 40% of what the
            weights leave.
        offload_gib: what it may keep in host memory beyond that. By default, twice as much.
        backend: "auto", "hopper", "ampere", "triton", "kitchen" or "reference".
        layout: with a group, what its ranks exchange: "auto", "heads" or "sequence". With
            "heads:4" each 4 consecutive ranks exchange heads, and those sets exchange keys;
            "sequence:4" is the reverse.
        cluster: a file that describes the nodes and their links, in place of what is detected.
        remote_keys: the largest share of other ranks' keys that a rank fetches. The tail covers the
            rest, so the result then depends on the layout.
        split_guidance: in generation, run each CFG branch on half of the ranks.
        costs: a file from `foveate doctor`, whose times of this GPU replace the built-in ones.
    """

    keep: float | None = None
    mass: float | None = None
    tail: bool = True
    selector: str = "pooled"
    rank: int = 32
    recall: float = 0.9
    taper: int = 0
    dispatch: str = "auto"
    tolerance: float | str = "balanced"
    reuse: bool | None = None
    cache_gib: float | None = None
    offload_gib: float | None = None
    backend: str = "auto"
    layout: str = "auto"
    cluster: str | None = None
    remote_keys: float | None = None
    split_guidance: bool = False
    costs: str | None = None

    def __post_init__(self) -> None:
        check_budget(self.keep, self.mass)
        check_flag("tail", self.tail)
        check_share("recall", self.recall)
        if type(self.taper) is not int or self.taper < 0:
            raise ValueError(f"taper must be a count of steps, 0 or more, not {self.taper!r}")
        if not isinstance(self.tolerance, str):
            check_share("tolerance", self.tolerance)
        elif self.tolerance not in PRESETS:
            listed = ", ".join(PRESETS)
            raise ValueError(
                f"tolerance must be a number or one of {listed}, not {self.tolerance!r}"
            )
        for name in ("cache_gib", "offload_gib"):
            size = getattr(self, name)
            number = isinstance(size, Real) and not isinstance(size, bool)
            if size is not None and not (number and 0 <= size < math.inf):
                raise ValueError(f"{name} must be a number of GiB, 0 or more, not {size!r}")
        backend_named(self.backend)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices or isinstance(value, float):
                listed = ", ".join(map(str, choices))
                raise ValueError(f"{name} must be one of {listed}, not {value!r}")
        check_flag("split_guidance", self.split_guidance)
        if self.remote_keys is not None:
            check_share("remote_keys", self.remote_keys)
        if not re.fullmatch(r"auto|(heads|sequence)(:[1-9][0-9]{0,5})?", str(self.layout)):
            raise ValueError(
                f"layout must be auto, heads, sequence, heads:N or sequence:N, not {self.layout!r}"
            )
        for name in ("cluster", "costs"):
            if (path := getattr(self, name)) is not None:
                if not isinstance(path, (str, os.PathLike)):
                    raise TypeError(f"{name} must be a file's path, not {type(path).__name__}")
                object.__setattr__(self, name, os.fspath(path))
        if self.reuse is not None:
            check_flag("reuse", self.reuse)
        if self.reuse and self.mass is not None:
            raise ValueError("reuse=True cannot be combined with mass; give keep instead")


def error_budget(config: Config) -> float:
    """The relative error that generation may leave in the final latents."""
    return PRESETS[config.tolerance] if isinstance(config.tolerance, str) else config.tolerance


def allowed_error(config: Config) -> float:
    """The relative error that training allows in a layer's attention."""
    named = isinstance(config.tolerance, str)
    return _TRAINING_PRESETS[str(config.tolerance)] if named else float(config.tolerance)


PLACEMENT = ("layout", "cluster", "split_guidance")
"""The settings that say where work runs, and do not change its result."""


def portable(config: Config) -> Config:
    """`config`, for any machine."""
    names = *PLACEMENT, "backend", "cache_gib", "offload_gib", "costs"
    return dataclasses.replace(config, **{name: getattr(Config, name) for name in names})


def is_dense(config: Config) -> bool:
    return config.dispatch == "dense" or config.keep == 1 or config.mass == 1


def forces_sparse(config: Config) -> bool:
    return config.dispatch in ("sparse", "trained")


def for_generation(trained_with: Config) -> Config:
    """The settings for a model whose weights have adapted to its attention in training."""
    if trained_with.dispatch != "sparse":
        return trained_with
    return dataclasses.replace(trained_with, dispatch="trained")


def changed(config: Config, **settings: object) -> Config:
    """`config` with `settings`, in which `keep` and `mass` replace each other."""
    known = [field.name for field in dataclasses.fields(Config)]
    if unknown := sorted(set(settings) - set(known)):
        raise TypeError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(known)}")
    if settings.get("keep") is not None or settings.get("mass") is not None:
        settings = {"keep": None, "mass": None, **settings}
    return dataclasses.replace(config, **settings)  # type: ignore[arg-type]  # checked when made
