"""Wan 2.1 and 2.2, from text or from an image. The objective is flow matching."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler
from torch import Tensor

from foveate.integrations.models import WAN
from foveate.pipelines.spec import PATCH, Example, PipelineSpec, Sampling, Tensors, Usual

_TEXT_TOKENS = 512


class WanSpec(PipelineSpec):
    MODEL = WAN
    PIPELINE = "WanPipeline"
    VAE = AutoencoderKLWan

    def usual(self) -> Usual:
        if self.config.get("expand_timesteps"):
            return Usual((121, 704, 1280), 24, 50, 5.0)
        if self.boundary is None:
            return Usual((81, 480, 832), 16, 50, 5.0)
        return Usual((81, 480, 832), 16, 40, *((3.5, 3.5) if self.NEEDS_IMAGE else (4.0, 3.0)))

    @property
    def has_image_encoder(self) -> bool:
        return (self.config.get("image_encoder") or [None])[0] is not None

    def lora_targets(self) -> tuple[str, ...]:
        of_images = ("add_k_proj", "add_v_proj") * self.has_image_encoder
        return *super().lora_targets(), "ffn.net.0.proj", "ffn.net.2", *of_images

    def latent_space(self) -> tuple[int, int, int]:
        get = self.vae_config[0].get
        return get("z_dim", 16), get("scale_factor_temporal", 4), get("scale_factor_spatial", 8)

    def statistics(self, vae: Any, like: Tensor) -> Tensor:
        both = like.new_tensor([vae.config.latents_mean, vae.config.latents_std])
        return both[..., None, None, None]

    def denoiser(self, transformers: Mapping[str, Any], dtype: torch.dtype) -> Any:
        if self.name is None:
            scheduler = FlowMatchEulerDiscreteScheduler(shift=5.0)
            return self.pipeline_class(None, None, None, scheduler, **transformers)
        return super().denoiser(transformers, dtype)

    def embed(self, pipeline: Any, caption: str) -> Tensors:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": _TEXT_TOKENS}
        return {"value": pipeline.encode_prompt(caption, **options)[0][0]}

    def denoise(self, pipeline: Any, sampling: Sampling, **options: Any) -> Tensor:
        return pipeline(latents=sampling.noise(), **sampling.prompts(), **options).frames[0]

    def given_first_frame(self, example: Example) -> Tensor:
        """A model for both text and images gets the first frame in half of its windows."""
        return example.extra["coin"] > 0

    def _free(self, example: Example) -> Tensor:
        """`[batch, 1, t, h, w]`: 0 in a frame that is given, and 1 elsewhere."""
        free = torch.ones_like(example.clean[:, :1])
        if free.shape[2] > 1:
            free[:, :, 0] = ~self.given_first_frame(example).view(-1, 1, 1, 1)
        return free

    def inputs(self, transformer: Any, example: Example) -> dict[str, Any]:
        noisy, timestep, images = example.noisy(), example.timestep(), example.extra.get("image")
        if "condition" in example.extra:
            noisy = torch.cat([noisy, example.extra["condition"][:, :, : noisy.shape[2]]], 1)
        if self.config.get("expand_timesteps"):  # each token has its own, 0 in a given frame
            noisy = example.clean.lerp(noisy, free := self._free(example))
            timestep = free[..., ::PATCH, ::PATCH].flatten(1) * timestep[:, None]
        return {
            "hidden_states": noisy,
            "timestep": timestep,
            "encoder_hidden_states": example.text,
            "encoder_hidden_states_image": None if images is None else images.flatten(0, -3),
        }

    def loss(self, transformer: Any, example: Example) -> Tensor:
        if not self.config.get("expand_timesteps"):
            return super().loss(transformer, example)
        error = self.predict(transformer, example) - (example.noise - example.clean)
        squares = (error.square() * (free := self._free(example))).flatten(1).mean(1)
        return (squares / free.flatten(1).mean(1)).mean()  # each window counts alike


class WanImageSpec(WanSpec):
    PIPELINE = "WanImageToVideoPipeline"
    NEEDS_IMAGE = True
    IMAGE_PARTS = "image_encoder", "image_processor"

    def denoiser(self, transformers: Mapping[str, Any], dtype: torch.dtype) -> Any:
        return self.load_pipeline(self.IMAGE_PARTS, dtype, vae=self.load_vae(), **transformers)

    @property
    def needs_last_frame(self) -> bool:
        return bool(self.transformer_config.get("pos_embed_seq_len"))

    def check_pictures(self, names: Collection[str]) -> None:
        if "image" not in names:
            raise ValueError("this model makes a video from an image; give --image")
        if "last_image" not in names and self.needs_last_frame:
            raise ValueError("this model needs a last frame too; give --last-image")
        first_alone = self.has_image_encoder or self.config.get("expand_timesteps")
        if "last_image" in names and first_alone and not self.needs_last_frame:
            raise ValueError("this model takes a first frame alone; leave out --last-image")

    def conditions(self, encoder: Any, video: Tensor) -> Tensors:
        """The conditions that the pipeline would make from a clip's first and last frames."""
        if self.config.get("expand_timesteps"):
            return {}
        given = [0, -1] if self.needs_last_frame else [0]
        # The other frames are grey. The mask has a channel for each frame of a latent.
        pixels = torch.zeros(video.shape, device=encoder.device)
        pixels[given] = video[given].to(encoder.device) / 127.5 - 1
        latents = self.encode(encoder.vae, pixels)
        mask = latents.new_zeros(self.latent_space()[1], *latents.shape[1:])
        mask[-1, -1] = self.needs_last_frame
        mask[:, 0] = 1
        found = {"condition": torch.cat([mask, latents])}
        if self.has_image_encoder:
            images = encoder.part(self.IMAGE_PARTS).encode_image([*video[given].numpy()])
            found["image"] = images.squeeze(0)
        return found

    def denoise(self, pipeline: Any, sampling: Sampling, **options: Any) -> Tensor:
        return super().denoise(
            pipeline, sampling, **sampling.pictures, **sampling.sizes(), **options
        )

    def given_first_frame(self, example: Example) -> Tensor:
        return torch.ones_like(example.level, dtype=torch.bool)
