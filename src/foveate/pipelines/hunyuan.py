"""HunyuanVideo. The objective is flow matching, and guidance is an input to the model."""

from typing import Any

import torch
from diffusers import AutoencoderKLHunyuanVideo
from torch import Tensor

from foveate.integrations.models import HUNYUAN
from foveate.pipelines.damage import naming_damage
from foveate.pipelines.spec import Example, PipelineSpec, Sampling, Tensors, Usual


class HunyuanSpec(PipelineSpec):
    MODEL = HUNYUAN
    PIPELINE = "HunyuanVideoPipeline"
    VAE = AutoencoderKLHunyuanVideo
    TEXT_PARTS = (*PipelineSpec.TEXT_PARTS, "text_encoder_2", "tokenizer_2")
    TAKES_NEGATIVE = False

    def usual(self) -> Usual:
        return Usual((129, 720, 1280), 24, 50, 6.0)

    def load_pipeline(self, wanted: tuple[str, ...], dtype: torch.dtype, **given: Any) -> Any:
        if "tokenizer" in wanted:
            from transformers import PreTrainedTokenizerFast

            # The class that the checkpoint names would rebuild it as an older Llama's.
            with naming_damage(name := str(self.name)):
                saved = PreTrainedTokenizerFast.from_pretrained(name, subfolder="tokenizer")
            given = {"tokenizer": saved, **given}
        return super().load_pipeline(wanted, dtype, **given)

    def latent_space(self) -> tuple[int, int, int]:
        config = self.vae_config[0]
        ratios = config["temporal_compression_ratio"], config["spatial_compression_ratio"]
        return config["latent_channels"], *ratios

    def load_vae(self) -> Any:
        vae = super().load_vae()
        vae.enable_tiling()  # 720p does not fit any GPU whole
        return vae

    def embed(self, pipeline: Any, caption: str) -> Tensors:
        found = (x[0] for x in pipeline.encode_prompt(caption))
        return dict(zip(("value", "pooled", "mask"), found, strict=True))

    def denoise(self, pipeline: Any, sampling: Sampling, **options: Any) -> Tensor:
        return pipeline(
            latents=sampling.noise(),
            prompt_embeds=sampling.text["value"],
            pooled_prompt_embeds=sampling.text["pooled"],
            prompt_attention_mask=sampling.text["mask"],
            **options,
        ).frames[0]

    def inputs(self, transformer: Any, example: Example) -> dict[str, Any]:
        """The transformer's arguments. Guidance is 1, since a clip's target is not guided."""
        return {
            "hidden_states": example.noisy(),
            "timestep": example.timestep(),
            "encoder_hidden_states": example.text,
            "encoder_attention_mask": example.extra["mask"],
            "pooled_projections": example.extra["pooled"],
            "guidance": torch.full_like(example.level, 1000),
        }
