"""A job's settings: the model's defaults or a run's own, then a TOML file, then flags."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from foveate.data import runs
from foveate.data.encoders import Builtin, Pretrained
from foveate.data.runs import Model, Recipe, Settings
from foveate.data.tables import read_text
from foveate.devices import best_device
from foveate.generate.additions import Additions
from foveate.integrations.models import KnownModel
from foveate.ops.attention import DEFAULT_KEEP
from foveate.pipelines import has_spec, known_model_in, spec_for
from foveate.pipelines.spec import PipelineSpec
from foveate.policy.config import PLACEMENT, is_dense
from foveate.train.adapters import check_takes_lora
from foveate.train.presets import PRESETS, default_preset

Given = dict[str, Any]
"""Settings as a TOML file holds them, with any left out."""

_RATES = {"full": 1e-5, "lora": 1e-4, "predictors": 0.0}
_DISTILLING_RATES = {"full": 1e-4, "lora": 1e-3}  # higher, since the target has no noise in it
# What may change when a run is resumed. A new count of ranks needs a new batch or accumulation.
_FREE = ("steps", "batch", "accumulate", "context", "checkpointing", "compile", "timeout", "log")
_FREE_KEYS = ("offload", "data.cache", *(f"attention.{name}" for name in (*PLACEMENT, "costs")))
# For a pipeline with no `PipelineSpec`. Its recorded calls use no setting that is about clips.
_WITHOUT_SPEC: Given = {
    "shift": 1.0,
    "spread": 1.0,
    "data": {"sizes": PipelineSpec.SIZES, "frames": PipelineSpec.LENGTHS},
    "checkpointing": True,
}
# A block would compile again for each length of prompt, and sample videos need a `Sampler`.
_FOR_WHOLE_PIPELINES: Given = {"compile": False, "log": {"sample_every": 0}}
_SPARSE: Given = {"keep": DEFAULT_KEEP, "selector": "learned", "dispatch": "sparse"}


class Job(NamedTuple):
    """`base` and `pipeline` are as in `Recipe`."""

    settings: Settings
    base: str | None
    pipeline: str | None

    def start(self) -> tuple[str, str]:
        """Where the transformer that it begins with lies."""
        return runs.find_model(str(self.base)).place(self.settings.transformer)

    def known_model(self) -> KnownModel:
        return known_model_in(self.pipeline, self.settings.transformer)

    @property
    def follows_spec(self) -> bool:
        """If not, diffusers loads its pipeline whole, and it can only distil on recorded calls."""
        return self.settings.sampling.follows_spec(self.pipeline)


def read_toml(path: Path) -> Given:
    """Paths in it are relative to the file."""
    try:
        given = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    for key in ("model", "encoders"):
        name = given.get(key)
        if isinstance(name, str) and name not in PRESETS and (path.parent / name).exists():
            given[key] = str(path.parent / name)
    if isinstance(attention := given.get("attention"), dict):
        for key in attention.keys() & {"cluster", "costs"}:
            attention[key] = str((path.parent / str(attention[key])).resolve())
    if isinstance(data := given.get("data"), dict) and isinstance(data.get("cache"), str):
        data["cache"] = str((path.parent / Path(data["cache"]).expanduser()).resolve())
    return given


def merged(base: Given, *others: Given) -> Given:
    """Later values win, and None counts as left out. `keep` and `mass` replace each other."""
    result = dict(base)
    for other in others:
        if other.get("keep") is not None or other.get("mass") is not None:
            result |= {name: None for name in ("keep", "mass") if name in result}
        for name, value in other.items():
            if isinstance(value, dict):
                below = result.get(name)
                result[name] = merged(below if isinstance(below, dict) else {}, value)
            elif value is not None:
                result[name] = value
    return result


def _find(name: Any) -> str | Model:
    """A preset's name, or a trained model."""
    if not isinstance(name, str):
        raise ValueError(f"model must be text, not {name!r}")
    if preset := next((key for key in PRESETS if key.lower() == name.lower()), None):
        return preset
    if "/" not in name and not Path(name).exists():
        raise ValueError(
            f"unknown model {name!r}; give a run, a folder, a hub id or one of the presets "
            + ", ".join(PRESETS)
        )
    return runs.find_model(name)


def _defaults(model: str | Model, tune: str) -> Given:
    if isinstance(model, str):
        return {**PRESETS[model].settings, "attention": _SPARSE}
    spec = spec_for(model.pipeline) if has_spec(model.pipeline) else None
    attention = dict(_SPARSE)
    if model.pipeline is not None and tune != "predictors":
        attention["dispatch"] = "auto"
    if model.recipe is None:
        found = spec.training_defaults() if spec else _WITHOUT_SPEC
        found = found | {"learning_rate": _RATES.get(tune, 0.0)}
    else:
        was = model.recipe.settings
        found = was.model_dump(include={"shift", "spread", "checkpointing", "data", "transformer"})
        in_recipe = {"frames", "height", "width"} if model.recipe.video else set()
        found["sampling"] = was.sampling.model_dump(exclude=in_recipe)
        found["data"]["cache"] = None
        found["learning_rate"] = 2e-4 if model.pipeline is None else _RATES.get(tune, 0.0)
    if spec and (spec.boundary is not None or spec.NEEDS_IMAGE):
        found["log"] = {"sample_every": 0}
    return {
        **found,
        "steps": 200 if tune == "predictors" else 1000,
        "attention": attention,
        "lora": {"targets": spec and spec.lora_targets()},
    }


def _for_distilling(defaults: Given, given: Given) -> Given:
    """Prompts are sampled at the first size and the longest length that are `given` for clips."""
    found = merged(defaults, {"attention": {"dispatch": "sparse", "taper": 100}, "weight_decay": 0})
    asked = Settings.parse(merged(found, given))
    found |= {"learning_rate": _DISTILLING_RATES[asked.tune], "decay_steps": 2 * asked.steps // 3}
    chosen = merged({}, given).get("data", {})
    size = (
        dict(zip(("height", "width"), asked.data.sizes[0], strict=True))
        if "sizes" in chosen
        else {}
    )
    size |= {"frames": max(asked.data.frames)} if "frames" in chosen else {}
    return merged(found, {"sampling": size})


def _for_sampling(pipeline: str | None, sampling: runs.Sampling) -> Given:
    """The defaults for distilling that depend on how the pipeline is run."""
    if not sampling.follows_spec(pipeline):
        return _FOR_WHOLE_PIPELINES
    # The model is called as often without its prompt as with it, or else never.
    return {"uncaptioned": 0.5 * (spec_for(pipeline).TAKES_NEGATIVE and sampling.guidance != 1)}


def settings_for_pipeline(name: str, given: Given) -> Settings:
    """The settings for distilling a LoRA in a pipeline that is loaded already."""
    defaults = (
        _WITHOUT_SPEC | _FOR_WHOLE_PIPELINES | {"model": name, "tune": "lora", "distil": True}
    )
    defaults |= {"learning_rate": 0.0, "attention": _SPARSE}
    settings = Settings.parse(merged(_for_distilling(defaults, given), given))
    _check_attention(settings)
    return settings


def new_job(given: Given) -> Job:
    model = _find(given.get("model") or default_preset(best_device()))
    name = model if isinstance(model, str) else model.name
    continued = (
        model.recipe.settings if isinstance(model, Model) and model.lora and model.recipe else None
    )
    tune = str(given.get("tune") or ("lora" if continued or given.get("distil") else "full"))
    defaults = _defaults(model, tune)
    if given.get("distil"):
        if isinstance(model, str) or tune == "predictors":
            raise ValueError("distilling needs a trained --model, and --tune lora or full")
        defaults = _for_distilling({**defaults, "model": name, "tune": tune}, given)
        sampling = Settings.parse(merged(defaults, given)).sampling
        defaults = merged(defaults, _for_sampling(model.pipeline, sampling))
    if given.get("fp8") or given.get("offload") == "all":
        defaults = {**defaults, "compile": False}
    if given.get("fp8") or given.get("offload", "none") != "none":
        defaults = {**defaults, "checkpointing": True}
    if continued:
        defaults = {**defaults, "tune": "lora", "lora": continued.lora.model_dump()}
    settings = Settings.parse(merged(defaults, given, {"model": name}))
    if isinstance(model, Model):
        if continued and (settings.tune, settings.lora) != ("lora", continued.lora):
            raise ValueError(f"{name} is a LoRA, which can only go on as one of its own shape")
        if settings.encoders is not None:
            raise ValueError("encoders is for presets; a trained model needs its own")
        if model.recipe is not None and model.recipe.settings.transformer != settings.transformer:
            raise ValueError(f"{name} trained the other transformer; start from its pipeline")
        runs.verify(model)
        job = Job(settings, model.weights, model.pipeline)
    elif settings.tune != "full":
        raise ValueError(f"tune={settings.tune!r} needs a trained model, and {name} is a preset")
    else:
        job = Job(settings, None, settings.encoders and runs.find_model(settings.encoders).pipeline)
    _check(job)
    return job


def _check(job: Job) -> None:
    settings = job.settings
    _check_attention(settings)
    _check_memory(settings)
    Additions(scheduler=settings.sampling.scheduler, shift=settings.sampling.shift)
    if job.follows_spec or not settings.distil:
        _check_for_spec(job)
    elif job.pipeline is None:
        raise ValueError("a model with the built-in codec takes no --pipeline or --argument")
    elif settings.log.sample_every:
        raise ValueError(
            "Foveate cannot make sample videos while training this pipeline; set log.sample_every=0"
        )
    known = job.known_model()
    if settings.tune == "lora":
        check_takes_lora(known.model_class)


def _check_memory(settings: Settings) -> None:
    if settings.moves_weights and settings.tune == "full":
        raise ValueError("--fp8 and --offload all are for frozen weights; add --tune lora")
    if settings.moves_weights and settings.compile:
        raise ValueError("with --fp8 or --offload all the blocks cannot compile; set compile=false")
    if (settings.fp8 or settings.offload != "none") and not settings.checkpointing:
        raise ValueError("--fp8 and --offload save memory only with checkpointing=true")


def _check_attention(settings: Settings) -> None:
    if settings.tune == "predictors" and (
        settings.attention.selector != "learned" or is_dense(settings.attention)
    ):
        raise ValueError("tune='predictors' needs selector='learned', and sparse attention")
    if settings.distil and (is_dense(settings.attention) or settings.short.steps):
        raise ValueError("distilling needs sparse attention, and no short steps, which are dense")


def _check_for_spec(job: Job) -> None:
    settings, data, spec = job.settings, job.settings.data, spec_for(job.pipeline)
    encoder = None if job.pipeline is None else Pretrained(job.pipeline)
    latents = (encoder or Builtin).latents
    plain = spec.boundary is None and not spec.NEEDS_IMAGE
    if settings.encoders is not None and not (plain and spec.MODEL is Builtin.spec.MODEL):
        raise ValueError("encoders must name a Wan text-to-video pipeline with one transformer")
    if settings.transformer == 2 and spec.boundary is None:
        raise ValueError("transformer=2 is for Wan 2.2's models with two; this one has one")
    if settings.log.sample_every and not plain:
        raise ValueError("log.sample_every must be 0 for a model with two transformers or an image")
    for frames in (*data.frames, settings.short.frames):
        for size in data.sizes:
            (encoder.check_size if encoder else latents.check)(frames, *size)
    if latents.in_time > 1 and (data.clip_frames or 0) > min(data.frames):
        raise ValueError(
            "data.clip_frames needs the built-in codec: a VAE's latents cannot be cut at any frame"
        )


def _flat(values: Given, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def check_resumable(run: Path, stored: Given, settings: Settings) -> None:
    """Raise if `settings` differ from the `stored` ones in anything that the weights depend on."""
    for (name, was), (_, now) in zip(_flat(stored), _flat(settings.model_dump()), strict=True):
        if was != now and name not in _FREE_KEYS and name.split(".")[0] not in _FREE:
            raise ValueError(
                f"{run} was started with {name}={was}, not {now}; repeat its settings or choose "
                "another folder"
            )


def resumed_job(run: Path, given: Given) -> Job:
    """The run's own settings. What is given must agree with them, or be free to change."""
    recipe = Recipe.load(run)
    stored, base, pipeline = recipe.settings.model_dump(), recipe.base, recipe.pipeline
    if given.get("model") is not None:
        model = _find(given["model"])
        given = {**given, "model": model if isinstance(model, str) else model.name}
        moved = base is not None and Path(base).is_absolute() and not Path(base).exists()
        if moved and isinstance(model, Model):
            stored["model"], base, pipeline = model.name, model.weights, model.pipeline
    if given.get("offload") == "all":
        stored["compile"] = False
    settings = Settings.parse(merged(stored, given))
    check_resumable(run, stored, settings)
    _check_memory(settings)
    job = Job(settings, base, pipeline)
    if recipe.base_digest and not Path(str(base)).exists():
        raise FileNotFoundError(f"{run} needs {base}, which is gone; give its new place as --model")
    if recipe.base_digest not in (None, base_digest(job)):
        raise ValueError(f"{base} has changed since {run} began from it, so that cannot resume")
    return job


def base_digest(job: Job) -> str | None:
    """The digest that `Recipe.base_digest` holds."""
    needed = job.base is not None and (job.settings.tune != "full" or job.settings.distil)
    return runs.identity_of(*job.start()) if needed else None
