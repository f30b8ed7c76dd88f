"""Loads a model for sampling, with the files and options that users add to a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.models.attention_dispatch import AttentionBackendName

from foveate.data import parts, runs
from foveate.devices import best_device
from foveate.generate.samplers import Sampler
from foveate.pipelines import loras, weights
from foveate.pipelines.loras import Lora
from foveate.pipelines.spec import SLOTS, PipelineSpec
from foveate.runtime import stored

_IN_FULL = "lora_", "norm", "embed", "proj_out"  # layers that stay out of 8 bits


@dataclass(frozen=True, kw_only=True)
class Loading:
    """The commands' options of these names. They are checked before any weights load."""

    transformer_file: Sequence[Path] = ()
    fp8: bool = False
    scheduler: str | None = None
    shift: float | None = None
    fps: float | None = None
    attention_backend: str | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        for path in self.transformer_file:
            if not path.is_file():
                raise FileNotFoundError(f"the transformer {path} does not exist")
            if path.suffix not in (".safetensors", ".gguf"):
                raise ValueError(
                    f"{path} is no .safetensors or .gguf file; a pickle could run code"
                )
        name = self.scheduler
        if name is not None and not (name.endswith("Scheduler") and hasattr(diffusers, name)):
            raise ValueError(
                f"--scheduler takes a class of diffusers, like UniPCMultistepScheduler, not {name}"
            )
        backends = [each.value for each in AttentionBackendName]
        if self.attention_backend not in (None, *backends):
            raise ValueError(f"--attention-backend must be one of {', '.join(backends)}")
        for flag, value in (("--shift", self.shift), ("--fps", self.fps)):
            if value is not None and not 0 < value < 1000:
                raise ValueError(f"{flag} must be above 0 and below 1000, not {value}")


def _scheduler(own: Any, name: str | None, shift: float | None) -> Any:
    """`own`, as another class or with another shift. Classes have different names for a flow."""
    kind, config = getattr(diffusers, name) if name else type(own), own.config
    if "flow" not in config.get("prediction_type", "flow"):
        if shift is not None or "FlowMatch" in kind.__name__:
            raise ValueError(
                "this model is no flow, so it takes no --shift and no flow's scheduler"
            )
        return kind.from_config(config)
    shift = shift or config["shift" if "FlowMatch" in type(own).__name__ else "flow_shift"]
    if "FlowMatch" in kind.__name__:
        return kind.from_config(config, shift=shift)
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    if not flow.keys() <= kind._get_init_keys(kind):
        raise ValueError(f"{name} cannot sample a flow; try UniPCMultistepScheduler")
    return kind.from_config(config, **flow)


def _from_file(spec: PipelineSpec, path: Path, place: tuple[str, str], dtype: torch.dtype) -> Any:
    """The transformer in a single file, with the configuration that lies at `place`."""
    options = {"config": place[0], "subfolder": place[1], "torch_dtype": dtype}
    if path.suffix == ".gguf":
        options["quantization_config"] = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
    model = spec.MODEL.model_class.from_single_file(str(path), **options)
    if absent := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise ValueError(f"{path} is not this model's transformer: it lacks {absent[0]}")
    return model


def _placed(lora: Lora, count: int) -> Lora:
    """With the transformers that it is for, of `count`."""
    if lora.transformers:
        return lora
    if (lora.folder / runs.RECIPE).is_file():
        return lora._replace(transformers=(runs.Recipe.load(lora.folder).settings.transformer,))
    return lora._replace(transformers=lora.named_expert() if count == 2 else (1,))


def load_sampler(name: str, *given: str | Path, image: bool = False, **options: Any) -> Sampler:
    """`name` is a run, a diffusers folder or a hub id, and `options` are those of `Loading`.

    The LoRAs that are `given` are as `Lora.parse` takes them.
    """
    loading, added = Loading(**options), [*map(Lora.parse, given)]
    model, device = runs.find_model(name), best_device()
    runs.verify(model)
    for lora in added:
        parts.check(lora.folder)
    encoder = runs.encoder_of(model.pipeline, Path(model.name), image)
    spec, files = encoder.spec, loading.transformer_file
    count, dtype = 1 if spec.boundary is None else 2, spec.dtype(device)
    if files and len(files) != count:
        raise ValueError(f"this model needs {count} of --transformer-file, high noise first")
    added = [_placed(x, count) for x in ([Lora(model.lora)] if model.lora else []) + added]

    transformers = {
        SLOTS[n]: _from_file(spec, files[n], model.place(n + 1), dtype)
        if files
        else weights.load_transformer(spec, *model.place(n + 1), dtype)
        for n in range(count)
    }
    sampler = Sampler(transformers, encoder, model.recipe)
    pipeline, sampler.fps = sampler.pipeline, loading.fps or sampler.fps
    if loading.scheduler or loading.shift:
        pipeline.scheduler = _scheduler(pipeline.scheduler, loading.scheduler, loading.shift)
    for number, lora in enumerate(added):
        loras.load(pipeline, lora, f"lora{number}")
    for transformer in transformers.values():
        if loading.fp8:
            skipped = (*_IN_FULL, *(transformer._skip_layerwise_casting_patterns or ()))
            transformer.enable_layerwise_casting(torch.float8_e4m3fn, dtype, skipped)
        if loading.attention_backend:
            transformer.set_attention_backend(loading.attention_backend)
        if loading.compile:
            weights.compile_blocks(spec.MODEL.blocks(transformer).values())
    pipeline.to(device)
    folders = Path(model.name), *(lora.folder for lora in added)
    sampler.saved = [folder for folder in folders if (folder / stored.NAME).is_file()]
    return sampler
