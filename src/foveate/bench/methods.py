"""The ways to make a video faster that the benchmark compares, each at several settings."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
from diffusers import DiffusionPipeline, ModelMixin

from foveate import ranks
from foveate.bench import other_attention
from foveate.bench.other_attention import Excluded, Kernel
from foveate.integrations.apply import apply, attach
from foveate.pipelines.spec import SLOTS
from foveate.policy.config import PRESETS, Config
from foveate.policy.setup import Rules
from foveate.runtime import calibration
from foveate.runtime.handle import Handle
from foveate.runtime.model import Variant

FOVEATE, SMALL_CACHE, WITHOUT = "Foveate", "Foveate in 1 GiB", "Foveate without"
DISTILLED = "Distilled"
EASYCACHE, SOL, EASYCACHE_AND_SOL = "EasyCache", "Sol", "EasyCache and Sol"
STEP_CACHES = "SeaCache", "FirstBlockCache", "cache-dit", EASYCACHE
SPARK, SEACACHE_AND_SOL, SEACACHE_AND_SPARK = "Spark", "SeaCache and Sol", "SeaCache and Spark"
FEWER_STEPS, EXACT = "Fewer steps", "Another exact kernel"
PEERS = (
    *STEP_CACHES,
    SOL,
    EASYCACHE_AND_SOL,
    SPARK,
    SEACACHE_AND_SOL,
    SEACACHE_AND_SPARK,
    FEWER_STEPS,
)
BY_HEADS, FAR_GROUPS = "Foveate by heads", "DiTango's rule"
# Stored results and `--only` use these names, so "eight bits" cannot become "INT8".
_LABELS = {"int8": "eight bits", "last_step": "forecasts of the last step"}


class Method(NamedTuple):
    """`enabled` is a context in which a pipeline uses the method at this `setting`.

    The method takes the share `steps` of a request's steps.
    """

    name: str
    setting: str
    enabled: Callable[[Any], AbstractContextManager[Handle | Excluded | None]]
    steps: float = 1.0

    def __str__(self) -> str:
        return f"{self.name} {self.setting}"


def transformers_of(pipeline: DiffusionPipeline) -> list[ModelMixin]:
    return [model for slot in SLOTS if (model := getattr(pipeline, slot, None)) is not None]


def foveate_with(name: str, setting: str, config: Config, rules: Rules | None = None) -> Method:
    """A method that applies Foveate with these settings, over all ranks if there are several."""
    variant, group = Variant(rules or Rules()), ranks.everyone()
    return Method(name, setting, lambda pipeline: attach(pipeline, config, group, variant=variant))


def with_calibration(path: Path) -> Method:
    found = calibration.load(path)
    enabled = functools.partial(apply, calibration=found)
    return Method(f"{FOVEATE} calibrated", f"to {found.target:g} dB", enabled)


@contextmanager
def _diffusers_cache(config: object, pipeline: DiffusionPipeline) -> Iterator[None]:
    try:
        for model in transformers_of(pipeline):
            model.enable_cache(config)
        yield
    finally:
        for model in transformers_of(pipeline):
            if getattr(model, "is_cache_enabled", False):
                model.disable_cache()


@contextmanager
def _cache_dit(
    threshold: float, first: int, order: int, pipeline: DiffusionPipeline
) -> Iterator[None]:
    import cache_dit

    config = cache_dit.DBCacheConfig(
        Fn_compute_blocks=1, residual_diff_threshold=threshold, max_warmup_steps=first
    )
    taylor = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order) if order else None
    cache_dit.enable_cache(pipeline, cache_config=config, calibrator_config=taylor)
    try:
        yield
    finally:
        cache_dit.disable_cache(pipeline)


def sea_cache(threshold: float, first: int, run: int) -> Method:
    config = diffusers.SeaCacheConfig(threshold, retention_steps=first, max_consecutive_cached=run)
    setting = f"{threshold:g}, {first} first, runs of {run}"
    return Method("SeaCache", setting, functools.partial(_diffusers_cache, config))


def first_block_cache(threshold: float) -> Method:
    enabled = functools.partial(_diffusers_cache, diffusers.FirstBlockCacheConfig(threshold))
    return Method("FirstBlockCache", f"{threshold:g}", enabled)


def cache_dit(threshold: float, first: int, order: int) -> Method:
    setting = f"{threshold:g}, {first} first" + ", TaylorSeer" * bool(order)
    return Method("cache-dit", setting, functools.partial(_cache_dit, threshold, first, order))


def _other_attention(name: str, setting: str, kernel: Kernel, dense_share: float) -> Method:
    enabled = functools.partial(other_attention.replacing_attention, kernel, dense_share)
    return Method(name, setting, enabled)


def sol(tau: float, dense_share: float) -> Method:
    kernel = functools.partial(other_attention.sol, tau)
    return _other_attention(SOL, f"{tau:g} from {dense_share:.0%}", kernel, dense_share)


def spark(keep: float, dense_share: float) -> Method:
    kernel = functools.partial(other_attention.spark, keep)
    return _other_attention(SPARK, f"{keep:g} from {dense_share:.0%}", kernel, dense_share)


def stacked(cache: Method, attention: Method) -> Method:
    @contextmanager
    def enabled(pipeline: DiffusionPipeline) -> Iterator[Handle | Excluded | None]:
        with cache.enabled(pipeline), attention.enabled(pipeline) as excluded:
            yield excluded

    setting = f"{cache.setting}; {attention.setting}"
    return Method(f"{cache.name} and {attention.name}", setting, enabled)


def fewer_steps(share: float) -> Method:
    return Method(FEWER_STEPS, f"{share:.0%}", lambda _: nullcontext(), share)


def all_methods(tolerances: Iterable[float | str] = PRESETS) -> list[Method]:
    """Every method. The peers have their best settings on the prompts used to tune Foveate."""
    sea = (0.25, 1, 2), (0.35, 5, 4), (0.45, 3, 5), (0.7, 2, 6)
    small = functools.partial(Config, cache_gib=1.0, offload_gib=0.0)
    choices = [field.name for field in dataclasses.fields(Rules)]
    return [
        *(foveate_with(FOVEATE, str(each), Config(tolerance=each)) for each in tolerances),
        *(foveate_with(SMALL_CACHE, each, small(tolerance=each)) for each in PRESETS),
        foveate_with(WITHOUT, "a cache", Config(cache_gib=0.0, offload_gib=0.0)),
        foveate_with(WITHOUT, "sparse attention", Config(dispatch="dense", reuse=True)),
        *(
            foveate_with(
                WITHOUT,
                _LABELS.get(choice, choice.replace("_", " ")),
                Config(),
                Rules(**{choice: False}),
            )
            for choice in choices
        ),
        *(sea_cache(*each) for each in sea),
        *(first_block_cache(threshold) for threshold in (0.06, 0.1, 0.2)),
        *(cache_dit(*each) for each in ((0.12, 8, 1), (0.15, 4, 1), (0.3, 6, 0))),
        *(sol(*each) for each in ((1.3, 0.2), (0.3, 0.2), (1.3, 0.5), (1.3, 0.7))),
        *(spark(*each) for each in ((0.1, 0.2), (0.25, 0.2), (0.25, 0.0), (0.15, 0.5))),
        *(
            stacked(sea_cache(*cache), attention)
            for cache in (sea[0], sea[2])
            for attention in (sol(1.3, 0.5), spark(0.25, 0.2), spark(0.15, 0.5))
        ),
        *(fewer_steps(share) for share in (0.75, 0.5)),
        _other_attention(EXACT, "PyTorch's", other_attention.second_exact_kernel, 0.0),
    ]
