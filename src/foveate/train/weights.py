"""The model that a job trains: built or loaded, sharded, and written out for diffusers."""

import dataclasses
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from foveate import ranks
from foveate.data import parts, runs
from foveate.data.cache import load
from foveate.data.runs import Lora, Settings
from foveate.devices import compute_dtype
from foveate.files import partial_name, settle
from foveate.integrations.models import WAN
from foveate.pipelines import loras
from foveate.pipelines import weights as files
from foveate.pipelines.sources import mapped_model
from foveate.pipelines.spec import SLOTS, PipelineSpec
from foveate.policy.config import for_generation, is_dense
from foveate.runtime import stored
from foveate.runtime.handle import Handle
from foveate.train.corpus import Corpus
from foveate.train.presets import PRESETS
from foveate.train.settings import Job
from foveate.train.step import trainable, whole


def build(job: Job, corpus: Corpus, device: torch.device, frozen: bool = False) -> Any:
    """The model as the job begins with it. In a `frozen` one nothing learns.

    Under torchrun each block is sharded as it is read, so no rank ever holds the whole model.
    """
    settings, dtype, spec = job.settings, compute_dtype(device), corpus.encoder.spec
    mesh = None
    if ranks.joined() and settings.tune != "predictors":
        mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), device.type)
    # Inputs keep their precision, since the rotary tables and the timestep need float32.
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)

    def place(block: nn.Module) -> nn.Module:
        if mesh is None:
            return block.to(device)
        fully_shard(block, mesh=mesh, mp_policy=policy)
        return block

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        if job.base is None:
            widths = corpus.encoder.latents.channels, load(corpus.texts[""])["value"].shape[-1]
            model = files.new_transformer(PRESETS[settings.model].config(*widths), place)
        else:
            model = mapped_model(spec.MODEL.model_class, *job.start())
            model.requires_grad_(settings.tune == "full")
            if settings.tune == "lora":
                _add_lora(model, settings.lora, Path(settings.model) / runs.LORA)
            if frozen:
                model.requires_grad_(False)
            exact = model._keep_in_fp32_modules or ()
            for block in spec.MODEL.blocks(model).values():
                place(_cast(block, exact, dtype))
            _cast(model, exact, dtype)
    if mesh is None:
        model.to(device)
    else:
        fully_shard(model, mesh=mesh, reshard_after_forward=True)
    if settings.checkpointing:
        model.enable_gradient_checkpointing()
    if settings.compile and device.type == "cuda":
        files.compile_blocks(spec.MODEL.blocks(model).values())
    return model.train()


def _cast(module: nn.Module, exact: Collection[str], dtype: torch.dtype) -> nn.Module:
    """To `dtype`. Weights that learn, or that lie in a module named in `exact`, are float32."""
    for name, weight in module.named_parameters():
        in_full = weight.requires_grad or any(part in exact for part in name.split("."))
        if weight.dtype != (wanted := torch.float32 if in_full else dtype):
            weight.data = weight.data.to(wanted)
    return module


def _add_lora(model: Any, lora: Lora, start: Path) -> None:
    """It begins as the LoRA in the file `start`, if there is one."""
    from peft import LoraConfig, set_peft_model_state_dict

    names = [f".{name}" for name, _ in model.named_modules()]
    for target in lora.targets:
        if not any(name.endswith(f".{target}") for name in names):
            raise ValueError(f"lora.targets names {target}, which the model does not have")
    alpha: Any = lora.alpha or lora.rank
    model.add_adapter(LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules=list(lora.targets)))
    for weight in trainable(model).values():
        weight.data = weight.data.float()
    if start.is_file() and runs.is_run(start.parent):
        trained = {key.removeprefix("transformer."): x for key, x in load_file(start).items()}
        set_peft_model_state_dict(model, trained)


def export(run: Path, model: Any, handle: Handle, spec: PipelineSpec, settings: Settings) -> None:
    """Write what was trained, and beside it how its attention should run."""
    weights = {}
    for name, weight in trainable(model).items():
        gathered = whole(weight.detach())
        if ranks.rank() == 0:
            weights[name] = gathered.cpu()

    def write() -> None:
        config = for_generation(dataclasses.replace(handle.config, taper=0))
        if settings.tune == "predictors":
            # The model was not trained sparse, so it gets the defaults' protection.
            config = dataclasses.replace(config, dispatch="auto", keep=None, mass=None)
        with tempfile.TemporaryDirectory(prefix=partial_name(""), dir=run) as workshop:
            (draft := Path(workshop) / "new").mkdir()
            if not is_dense(config):
                prefix = f"{SLOTS[1]}." * (settings.transformer == 2)
                state = {prefix * (n != "version") + n: x for n, x in handle.state_dict().items()}
                stored.write(draft, config, state)
            if settings.tune == "full":
                files.save_transformer(spec, model, weights, draft / runs.TRANSFORMER)
            elif settings.tune == "lora":
                loras.save(spec, model, weights, draft / runs.LORA)
                if spec.MODEL is WAN:
                    (native := draft / runs.COMFYUI_LORA).parent.mkdir()
                    alpha = settings.lora.alpha or settings.lora.rank
                    loras.save_for_comfyui(weights, alpha, native)
            parts.record(draft)
            settle(draft)
            # A run without its trained part counts as unfinished. That part leaves first and comes
            # last, so a kill never leaves it beside another step's predictors.
            if (run / (trained := runs.TRAINED[settings.tune])).exists():
                (run / trained).rename(Path(workshop) / trained)
            for path in sorted(draft.iterdir(), key=lambda path: path.name == trained):
                shutil.rmtree(run / path.name, ignore_errors=True)
                path.replace(run / path.name)

    ranks.first(write)
