"""What the jobs need to know of Wan beyond its attention: its parts, its files, its objective."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler, WanPipeline
from torch import Tensor, nn

from foveate.models.wan import TIMESTEPS, TRANSFORMER

PIPELINE = WanPipeline
VAE = AutoencoderKLWan
PATCH = 2
MOST_POSITIONS = 1024
VIDEO = 81, 480, 832
FPS = 16
SAMPLING = 50, 5.0
"""Steps and guidance."""

LORA_TARGETS = ("to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2")
_TEXT_TOKENS = 512
_SHAPES = ((480, 832), (832, 480), (624, 624))


def latent_space(vae_config: dict[str, Any]) -> tuple[int, int, int]:
    """Channels, and the compression in time and in space."""
    defaults = {"z_dim": 16, "scale_factor_temporal": 4, "scale_factor_spatial": 8}
    channels, in_time, in_space = (vae_config.get(key, value) for key, value in defaults.items())
    return channels, in_time, in_space


def load_transformer(name: str, dtype: torch.dtype) -> Any:
    model, found = TRANSFORMER.from_pretrained(
        name, subfolder="transformer", dtype=dtype, use_safetensors=True, output_loading_info=True
    )
    if found["missing_keys"]:
        raise ValueError(f"the transformer of {name} lacks {sorted(found['missing_keys'])[0]}")
    return model


def new_transformer(config: dict[str, int], place: Callable[[nn.Module], nn.Module]) -> Any:
    """A block at a time, each handed to `place`, so that the whole is never in one memory."""
    single = {**config, "num_layers": 1}
    model = TRANSFORMER(**single)
    place(model.blocks[0])
    while len(model.blocks) < config["num_layers"]:
        model.blocks.append(place(TRANSFORMER(**single).blocks[0]))
    model.register_to_config(num_layers=config["num_layers"])
    return model


def save_transformer(model: Any, weights: dict[str, Tensor], folder: Path) -> None:
    """`weights` are whole, and `model` may be sharded."""
    with torch.device("meta"):
        plain = TRANSFORMER.from_config(model.config)
    plain.load_state_dict(weights, assign=True)
    plain.save_pretrained(folder)


def save_lora(model: Any, weights: dict[str, Tensor], file: Path) -> None:
    from peft import get_peft_model_state_dict

    PIPELINE.save_lora_weights(
        file.parent,
        get_peft_model_state_dict(model, weights, save_embedding_layers=False),
        weight_name=file.name,
        transformer_lora_adapter_metadata=model.peft_config["default"].to_dict(),
    )


def load_lora(pipeline: Any, path: Path, name: str) -> None:
    """Add the LoRA in a file or a folder to those that are active."""
    if path.is_file() and path.suffix != ".safetensors":
        raise ValueError(f"the LoRA {path} is not a .safetensors file; a pickle could run code")
    folder, file = (path, None) if path.is_dir() else (path.parent, path.name)
    try:
        pipeline.load_lora_weights(folder, name, weight_name=file, use_safetensors=True)
    except (RuntimeError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is not a LoRA for this model: {str(error)[:200]}") from None
    if name not in (loaded := pipeline.get_list_adapters().get("transformer", [])):
        raise ValueError(f"{path} has no LoRA for the transformer")
    pipeline.set_adapters(loaded)


def denoiser(transformer: Any, name: str | None, dtype: torch.dtype) -> Any:
    """The pipeline `name` around `transformer`, without the parts that encode and decode."""
    if name is None:
        return PIPELINE(None, None, None, FlowMatchEulerDiscreteScheduler(shift=5.0), transformer)
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer"))
    return PIPELINE.from_pretrained(
        name, transformer=transformer, **absent, dtype=dtype, use_safetensors=True
    )


def load_text_pipeline(name: str, dtype: torch.dtype) -> Any:
    absent = dict.fromkeys(("vae", "transformer", "transformer_2"))
    pipeline = PIPELINE.from_pretrained(name, **absent, dtype=dtype, use_safetensors=True)
    if pipeline.text_encoder is None or pipeline.tokenizer is None:
        raise ValueError(f"{name} has no text encoder, or no tokenizer")
    return pipeline


def embed_caption(pipeline: Any, caption: str) -> Tensor:
    options = {"do_classifier_free_guidance": False, "max_sequence_length": _TEXT_TOKENS}
    return pipeline.encode_prompt(caption, **options)[0][0]


def load_vae(name: str) -> Any:
    # Wan's VAE loses detail in 16 bits.
    return VAE.from_pretrained(name, subfolder="vae", dtype=torch.float32, use_safetensors=True)


def _statistics(vae: Any, like: Tensor) -> Tensor:
    return like.new_tensor([vae.config.latents_mean, vae.config.latents_std])[..., None, None, None]


def encode_video(vae: Any, video: Tensor) -> Tensor:
    latents = vae.encode(video.permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist.mode()[0]
    mean, deviation = _statistics(vae, latents)
    return (latents - mean) / deviation


def decode_video(vae: Any, latents: Tensor) -> Tensor:
    mean, deviation = _statistics(vae, latents.float())
    pixels = vae.decode((latents * deviation + mean)[None]).sample[0].permute(1, 2, 3, 0)
    if not pixels.isfinite().all():
        raise FloatingPointError("the VAE gave values that are not finite")
    return ((pixels + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def check_trainable(name: str) -> None:
    if PIPELINE.load_config(name).get("boundary_ratio") is not None:
        raise ValueError(f"{name} has two transformers, and training supports one")


def training_defaults(name: str) -> dict[str, Any]:
    """Wan's usual sizes with a half and a quarter of each, and the shift that `name` samples at."""
    unit = PATCH * latent_space(VAE.load_config(name, subfolder="vae"))[2]
    sizes = [[side // part // unit * unit for side in s] for s in _SHAPES for part in (1, 2, 4)]
    scheduler = FlowMatchEulerDiscreteScheduler.load_config(name, subfolder="scheduler")
    return {
        "shift": scheduler.get("flow_shift", scheduler.get("shift", 1.0)),
        "spread": 1.0,
        "checkpointing": True,
        "data": {"sizes": sizes, "frames": [5, 17, 33, 49, 81], "fps": FPS},
    }


def noise_levels(normal: Tensor, shift: float, spread: float) -> Tensor:
    """A logit-normal level `t`, shifted as in sampling to `shift t / (1 + (shift - 1) t)`."""
    return (spread * normal + math.log(shift)).sigmoid()


def flow_loss(
    transformer: nn.Module, clean: Tensor, noise: Tensor, level: Tensor, text: Tensor
) -> Tensor:
    """Flow matching: from a mix at the noise `level` `[batch]`, predict noise minus video."""
    noisy = torch.lerp(clean, noise, level.view(-1, 1, 1, 1, 1))
    (velocity,) = transformer(noisy, level * TIMESTEPS, text, return_dict=False)
    return nn.functional.mse_loss(velocity.float(), noise - clean)
