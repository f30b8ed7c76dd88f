"""Writes out what a job has trained, for diffusers and for ComfyUI."""

import dataclasses
import shutil
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

from foveate import ranks
from foveate.data import parts, runs
from foveate.data.runs import Settings
from foveate.files import partial_name, settle
from foveate.pipelines import comfyui_loras, loras
from foveate.pipelines.spec import SLOTS
from foveate.pipelines.weights import save_transformer
from foveate.policy.config import for_generation, is_dense
from foveate.progress import say
from foveate.runtime import stored
from foveate.runtime.handle import Handle
from foveate.train.adapters import ADAPTER
from foveate.train.step import trainable, whole


def export(
    run: Path,
    model: Any,
    handle: Handle,
    kind: type,
    settings: Settings,
    adapter: str = ADAPTER,
) -> None:
    """Write what was trained, and beside it how its attention should run.

    `kind` is the model's class in diffusers, which FSDP replaces.
    """
    weights = {}
    for name, weight in trainable(model).items():
        gathered = whole(weight.detach())
        if ranks.rank() == 0:
            weights[name] = gathered.cpu()

    def write() -> None:
        with tempfile.TemporaryDirectory(prefix=partial_name(""), dir=run) as workshop:
            (draft := Path(workshop) / "new").mkdir()
            _write_attention(draft, handle, settings)
            if settings.tune == "full":
                save_transformer(kind, model, weights, draft / runs.TRANSFORMER)
            elif settings.tune == "lora":
                lora = {name.replace(f".{adapter}.", "."): x for name, x in weights.items()}
                loras.save(lora, model.peft_config[adapter], draft / runs.LORA)
                _write_for_comfyui(draft, lora, kind, settings.lora)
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


def _write_attention(folder: Path, handle: Handle, settings: Settings) -> None:
    config = for_generation(dataclasses.replace(handle.config, taper=0))
    if settings.tune == "predictors":
        # The model was not trained sparse, so it gets the defaults' protection.
        config = dataclasses.replace(config, dispatch="auto", keep=None, mass=None)
    if not is_dense(config):
        prefix = f"{SLOTS[1]}." * (settings.transformer == 2)
        state = {prefix * (name != "version") + name: x for name, x in handle.state_dict().items()}
        stored.write(folder, config, state)


def _write_for_comfyui(
    folder: Path, weights: dict[str, Tensor], kind: type, lora: runs.Lora
) -> None:
    if (naming := comfyui_loras.NAMINGS.get(kind.__name__)) is None:
        return
    if unknown := comfyui_loras.uncovered_layers(weights):
        say(
            f"Foveate does not know ComfyUI's name for the layer {unknown[0]}, so ComfyUI may "
            "ignore that part of the LoRA"
        )
    (file := folder / parts.COMFYUI_LORA).parent.mkdir()
    comfyui_loras.save(naming, weights, (lora.alpha or lora.rank) / lora.rank, file)
