"""The files and options that users add to a checkpoint, for any pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.models.attention_dispatch import (
    AttentionBackendName,
    attention_backend,
    dispatch_attention_fn,
)

from foveate.data import runs
from foveate.devices import best_device
from foveate.integrations.apply import transformers_of
from foveate.integrations.models import KNOWN
from foveate.pipelines import loras, memory, weights
from foveate.pipelines.damage import naming_damage
from foveate.pipelines.loras import Lora
from foveate.pipelines.schedulers import rescheduled
from foveate.runtime import stored


def _backend_named(name: str) -> AttentionBackendName:
    if name not in (names := [each.value for each in AttentionBackendName]):
        raise ValueError(f"--attention-backend must be one of {', '.join(names)}")
    return AttentionBackendName(name)


def dense_kernel_named(name: str) -> Callable[..., torch.Tensor]:
    """diffusers' attention with the backend of this name."""
    backend = _backend_named(name)

    def attend(*inputs: torch.Tensor) -> torch.Tensor:
        try:
            with attention_backend(backend):
                return dispatch_attention_fn(*inputs)
        except RuntimeError as error:  # which is how diffusers says that a package is missing
            raise ValueError(f"--attention-backend {name} cannot run: {error}") from None

    return attend


@dataclass(frozen=True, kw_only=True)
class Additions:
    """The commands' options of these names. They are checked before any weights load."""

    lora: Sequence[Lora] = ()
    transformer_file: Sequence[Path] = ()
    fp8: bool = False
    scheduler: str | None = None
    shift: float | None = None
    fps: float | None = None
    attention_backend: str | None = None
    compile: bool = False
    offload: str = "auto"
    fast_decode: bool = True

    def __post_init__(self) -> None:
        for path in self.transformer_file:
            if not path.is_file():
                raise FileNotFoundError(f"the transformer {path} does not exist")
            if path.suffix not in (".safetensors", ".gguf"):
                raise ValueError(
                    f"{path} is not a .safetensors or .gguf file; a pickle could run code"
                )
        name = self.scheduler
        if name is not None and not (name.endswith("Scheduler") and hasattr(diffusers, name)):
            raise ValueError(
                f"--scheduler takes a class of diffusers, like UniPCMultistepScheduler, not {name}"
            )
        if self.attention_backend is not None:
            _backend_named(self.attention_backend)
        if self.fp8 and self.compile:
            raise ValueError("diffusers' FP8 layers cannot be compiled; drop --fp8 or --compile")
        if self.offload not in memory.OFFLOADS:
            raise ValueError(f"--offload must be one of {', '.join(memory.OFFLOADS)}")
        for flag, value in (("--shift", self.shift), ("--fps", self.fps)):
            if value is not None and not 0 < value < 1000:
                raise ValueError(f"{flag} must be above 0 and below 1000, not {value}")

    def placed_loras(self, count: int) -> list[Lora]:
        """The LoRAs, each with the transformers that it is for, in a model with `count` of them.

        It also checks that any transformer files are as many.
        """
        if self.transformer_file and len(self.transformer_file) != count:
            raise ValueError(
                f"this model needs {count} of --transformer-file: one for each transformer, with "
                "the high-noise one first"
            )
        return [_placed(lora, count) for lora in self.lora]

    def equip(self, pipeline: Any, dtype: torch.dtype) -> None:
        """Add everything to a pipeline that is on the host, and make it run on the best device."""
        models = transformers_of(pipeline).values()
        if self.scheduler or self.shift:
            pipeline.scheduler = rescheduled(pipeline.scheduler, self.scheduler, self.shift)
        for number, lora in enumerate(self.placed_loras(len(models))):
            with naming_damage(lora.path):
                loras.load(pipeline, lora, f"lora{number}")
        for model in models:
            self._equip(model, dtype)
        memory.place(pipeline, best_device(), self.offload)

    def _fuses_loras(self) -> bool:
        """A LoRA that was trained sparse is fused, or its layers would undo much of its gain.

        Weights that may be quantised are left alone, as their rounding would lose the LoRA.
        """
        folders = (lora.folder for lora in self.lora if (lora.folder / stored.NAME).is_file())
        is_sparse = any(stored.read_config(folder).dispatch == "trained" for folder in folders)
        return is_sparse and not (self.fp8 or self.transformer_file)

    def _equip(self, model: Any, dtype: torch.dtype) -> None:
        if self._fuses_loras() and getattr(model, "peft_config", None):
            model.fuse_lora()
            model.unload_lora()
        if self.fp8:
            memory.store_in_fp8(model, dtype)
        if self.attention_backend:
            model.set_attention_backend(self.attention_backend)
        if self.compile:
            weights.compile_blocks(KNOWN[type(model).__name__].blocks(model).values())


def _placed(lora: Lora, count: int) -> Lora:
    if lora.transformers:
        return lora
    if runs.is_run(lora.folder):
        return lora._replace(transformers=(runs.Recipe.load(lora.folder).settings.transformer,))
    return lora._replace(transformers=lora.named_expert() if count == 2 else (1,))
