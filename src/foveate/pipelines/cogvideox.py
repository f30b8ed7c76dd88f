"""CogVideoX and CogVideoX 1.5. The model predicts v, on its scheduler's diffusion schedule."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from diffusers import AutoencoderKLCogVideoX, CogVideoXDDIMScheduler
from torch import Tensor
from torch.nn.functional import mse_loss

from foveate.integrations.models import COGVIDEOX
from foveate.integrations.spec import TIMESTEPS
from foveate.pipelines.sizes import largest_sides
from foveate.pipelines.spec import Example, PipelineSpec, Sampling, Tensors, Usual


class CogVideoXSpec(PipelineSpec):
    MODEL = COGVIDEOX
    PIPELINE = "CogVideoXPipeline"
    VAE = AutoencoderKLCogVideoX
    # Its VAE gives back other lengths than it was given, unless they are 8n + 1.
    LENGTHS = 9, 17, 33, 49
    SIZES = ((480, 720),)

    @cached_property
    def _scheduler(self) -> Any:
        return CogVideoXDDIMScheduler.from_pretrained(self.name, subfolder="scheduler")

    def latent_space(self) -> tuple[int, int, int]:
        config = self.vae_config[0]
        in_space = 2 ** (len(config["block_out_channels"]) - 1)
        return config["latent_channels"], int(config["temporal_compression_ratio"]), in_space

    def usual(self) -> Usual:
        config, in_space = self.transformer_config, self.latent_space()[2]
        sides = config["sample_height"] * in_space, config["sample_width"] * in_space
        if not config.get("patch_size_t"):
            return Usual((config["sample_frames"], *sides), 8, 50, 6.0)
        # Version 1.5's sample size is the most that its positions reach.
        return Usual(
            (config["sample_frames"], min(sides[0], 768), min(sides[1], 1360)), 16, 50, 6.0
        )

    def largest_sides(self) -> tuple[int, int]:
        return largest_sides(self.transformer_config, self.latent_space()[2])

    def dtype(self, device: torch.device) -> torch.dtype:
        """The 2B model, which has no rotary positions, was trained in float16."""
        is_2b = not self.transformer_config.get("use_rotary_positional_embeddings")
        return torch.float16 if is_2b and device.type == "cuda" else super().dtype(device)

    def load_vae(self) -> Any:
        vae = super().load_vae()
        vae.enable_tiling()
        return vae

    def _scaled(self, pipeline: Any) -> Any:
        """Tell a pipeline the VAE's compression, which it would guess if it has no VAE."""
        _, in_time, in_space = self.latent_space()
        pipeline.vae_scale_factor_temporal, pipeline.vae_scale_factor_spatial = in_time, in_space
        return pipeline

    def denoiser(self, transformers: Mapping[str, Any], dtype: torch.dtype) -> Any:
        return self._scaled(super().denoiser(transformers, dtype))

    def embed(self, pipeline: Any, caption: str) -> Tensors:
        length = self.transformer_config["max_text_seq_length"]
        options = {"do_classifier_free_guidance": False, "max_sequence_length": length}
        return {"value": pipeline.encode_prompt(caption, **options)[0][0]}

    def denoise(self, pipeline: Any, sampling: Sampling, **options: Any) -> Tensor:
        # Version 1.5 may add a frame in front, to fill a patch.
        latents = pipeline(**sampling.prompts(), **sampling.sizes(), **options).frames[0]
        return latents[-sampling.latents[1] :].transpose(0, 1)

    def noise_defaults(self) -> dict[str, float]:
        """A distribution of sigmas that is close to uniform over the timesteps."""
        return {"shift": 1.0, "spread": 1.7}

    def _mix(self, transformer: Any, example: Example) -> tuple[Tensor, Tensor, Tensor]:
        """The latents and the noise with their frames first and in whole patches; the timestep."""
        clean, noise = example.clean.transpose(1, 2), example.noise.transpose(1, 2)
        if missing := -clean.shape[1] % (transformer.config.patch_size_t or 1):
            clean = torch.cat([clean[:, :1].expand(-1, missing, -1, -1, -1), clean], 1)
            # Turned about, so that the added frames' noise is their own.
            noise = torch.cat([noise[:, -1:].flip(2, 3, 4).expand_as(clean[:, :missing]), noise], 1)
        return clean, noise, example.timestep().long().clamp(max=TIMESTEPS - 1)

    def inputs(self, transformer: Any, example: Example) -> dict[str, Any]:
        (clean, noise, timestep), rotary = self._mix(transformer, example), None
        if transformer.config.use_rotary_positional_embeddings:
            bare = self._scaled(self.pipeline_class(None, None, None, transformer, self._scheduler))
            sides = (side * bare.vae_scale_factor_spatial for side in clean.shape[3:])
            rotary = bare._prepare_rotary_positional_embeddings(
                *sides, clean.shape[1], clean.device
            )
        return {
            "hidden_states": self._scheduler.add_noise(clean, noise, timestep),
            "encoder_hidden_states": example.text,
            "timestep": timestep,
            "image_rotary_emb": rotary,
        }

    def loss(self, transformer: Any, example: Example) -> Tensor:
        velocity = self._scheduler.get_velocity(*self._mix(transformer, example))
        return mse_loss(self.predict(transformer, example), velocity)
