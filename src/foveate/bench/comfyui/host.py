"""Starts ComfyUI as a library, and builds its models without checkpoints."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveate.devices import best_device, compute_dtype
from foveate.pipelines.comfyui_loras import WAN_NAMING

_WAN_PARTS = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "proj_out": "head.head",
    ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
    ".norm2.": ".norm3.",
}


def start(folder: Path) -> str:
    """Make ComfyUI importable with its default flags, and return its version."""
    if not (folder / "comfy" / "samplers.py").is_file():
        raise FileNotFoundError(f"{folder} is not ComfyUI's folder")
    sys.path.insert(0, str(folder))
    from comfy.cli_args import args

    args.cpu = best_device().type == "cpu"
    args.use_pytorch_cross_attention = True  # which is the default on a GPU
    import comfyui_version
    import utils.install_util  # noqa: F401  before `nodes` puts another `utils` first on the path

    return str(comfyui_version.__version__)


def empty_model(kind: str, config: Mapping[str, object], dtype: torch.dtype | None = None) -> Any:
    """A MODEL of a class in `comfy.supported_models`, on the GPU, whose weights are not set."""
    from comfy import model_patcher, supported_models

    device, described = best_device(), getattr(supported_models, kind)(dict(config))
    described.set_inference_dtype(dtype or compute_dtype(device), None)
    return model_patcher.ModelPatcher(described.get_model({}, device=device), device, device)


@torch.no_grad()
def random_model(
    kind: str, config: Mapping[str, object], seed: int = 0, dtype: torch.dtype | None = None
) -> Any:
    """As `empty_model`. As in a trained model, neighbouring timesteps have similar embeddings."""
    model = empty_model(kind, config, dtype)
    network, generator = model.model.diffusion_model, torch.Generator(model.load_device)
    generator.manual_seed(seed)
    for name, weight in network.named_parameters():
        size = 0.02 if "time" in name or "t_embedder" in name else 1.0
        size *= weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        weight.normal_("norm" in name and not name.endswith("bias"), size, generator=generator)
    for name, buffer in network.named_buffers():
        if name.endswith("inv_freq"):
            buffer.copy_(10000 ** -(torch.arange(len(buffer)) / len(buffer)))
    return model


def wan_from(transformer: Any, shift: float) -> Any:
    """The MODEL with the weights of diffusers' Wan for text to video."""
    own = transformer.config
    config = {name: own[name] for name in ("ffn_dim", "num_layers", "text_dim", "freq_dim")}
    config |= {"dim": own.num_attention_heads * own.attention_head_dim, "model_type": "t2v"}
    config |= {"num_heads": own.num_attention_heads, "image_model": "wan2.1"}
    model, weights = empty_model("WAN21_T2V", config), {}
    for name, weight in transformer.state_dict().items():
        for theirs, native in _WAN_PARTS.items():
            name = name.replace(theirs, native)
        weights[WAN_NAMING.name_of(name)] = weight
    model.model.diffusion_model.load_state_dict(weights)
    model.model.model_sampling.set_parameters(shift=shift)
    return model


def sample(
    model: Any,
    conditions: Sequence[Any],
    latents: Any,
    seed: int,
    steps: int,
    cfg: float = 1.0,
    sampler: str = "euler",
    callback: Callable[..., None] | None = None,
) -> Tensor:
    """Sample as the KSampler node does, with the `simple` scheduler."""
    import comfy.sample

    noise = comfy.sample.prepare_noise(latents, seed)
    options = {"callback": callback, "disable_pbar": True, "seed": seed}
    with torch.inference_mode():
        return comfy.sample.sample(
            model, noise, steps, cfg, sampler, "simple", *conditions, latents, **options
        )
