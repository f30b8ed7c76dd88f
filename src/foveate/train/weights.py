"""The model that a job trains: built or loaded, and placed on one GPU or sharded over several."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from foveate import ranks
from foveate.data import runs
from foveate.data.cache import load
from foveate.devices import best_device, compute_dtype
from foveate.integrations.models import KnownModel
from foveate.pipelines import weights as files
from foveate.pipelines.memory import store_in_fp8
from foveate.pipelines.sources import mapped_model
from foveate.train import memory
from foveate.train.adapters import add_lora
from foveate.train.corpus import Corpus
from foveate.train.presets import PRESETS
from foveate.train.settings import Job


class Running(NamedTuple):
    """The settings of these names, which say how a model's steps are run."""

    checkpointing: bool = True
    compile: bool = False
    fp8: bool = False
    offload: str = "none"


def build(job: Job, corpus: Corpus, device: torch.device, frozen: bool = False) -> Any:
    """The model as the job begins with it. In a `frozen` one nothing learns.

    Under torchrun each block is sharded as it is read, so no rank ever holds the whole model.
    """
    settings, dtype, known = job.settings, compute_dtype(device), job.known_model()
    running = Running(**settings.model_dump(include={*Running._fields}))
    mesh = None
    if ranks.joined() and settings.tune != "predictors":
        mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), device.type)
    # Inputs keep their precision, since the rotary tables and the timestep need float32.
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)

    def place(block: nn.Module) -> nn.Module:
        if mesh is None:
            return block if settings.moves_weights else block.to(device)
        fully_shard(block, mesh=mesh, mp_policy=policy)
        return block

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        if job.base is None:
            assert corpus.encoder is not None
            widths = corpus.encoder.latents.channels, load(corpus.texts[""])["value"].shape[-1]
            model = files.new_transformer(PRESETS[settings.model].config(*widths), place)
        else:
            model = mapped_model(known.model_class, *job.start())
            model.requires_grad_(settings.tune == "full")
            if settings.tune == "lora":
                add_lora(model, known, settings.lora)
                _continue_lora(model, Path(settings.model))
            if frozen:
                model.requires_grad_(False)
            exact = model._keep_in_fp32_modules or ()
            for block in known.blocks(model).values():
                place(_cast(block, exact, dtype))
            _cast(model, exact, dtype)
    if mesh is not None:
        fully_shard(model, mesh=mesh, reshard_after_forward=True)
    return made_ready(model, known, running, None if mesh is not None else device)


def made_ready(model: Any, known: KnownModel, running: Running, device: torch.device | None) -> Any:
    """The model, set up for its training steps. `device` is None if it is sharded."""
    blocks = known.blocks(model).values()
    if running.fp8:
        store_in_fp8(model, compute_dtype(best_device()))
    if device is not None and running.offload == "all":
        memory.to_device_streamed(model, blocks, device)
    elif device is not None:
        model.to(device)
    if running.fp8 or running.offload != "none":
        memory.recompute_blocks(model, inputs_on_host=running.offload != "none")
    elif running.checkpointing:
        model.enable_gradient_checkpointing()
    if running.compile and best_device().type == "cuda":
        files.compile_blocks(blocks)
    return model.train()


def _cast(module: nn.Module, exact: Collection[str], dtype: torch.dtype) -> nn.Module:
    """Cast to `dtype`. Trainable weights, and those of modules named in `exact`, are float32."""
    for name, weight in module.named_parameters():
        in_full = weight.requires_grad or any(part in exact for part in name.split("."))
        if weight.dtype != (wanted := torch.float32 if in_full else dtype):
            weight.data = weight.data.to(wanted)
    return module


def _continue_lora(model: Any, run: Path) -> None:
    """Make the model's new LoRA begin as that of `run`, if that is a run with one."""
    from peft import set_peft_model_state_dict

    if runs.is_run(run) and (run / runs.LORA).is_file():
        trained = load_file(run / runs.LORA).items()
        set_peft_model_state_dict(
            model, {key.removeprefix("transformer."): x for key, x in trained}
        )
