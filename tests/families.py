"""Whole pipelines of every family, with tiny random weights."""

import diffusers
import torch
import transformers
from PIL import Image

from foveate.integrations.models import KNOWN
from tests import wans
from tests.integrations import test_hunyuan

SIZE = {"height": 48, "width": 80, "num_frames": 9}
IMAGE = Image.radial_gradient("L").convert("RGB").resize((80, 48))
_SMALL = {"intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}


def wan_parts(**changes):
    return {**wans.whole_pipeline().components, **changes}


def wan_two():
    return diffusers.WanPipeline(**wan_parts(transformer_2=wans.transformer()), boundary_ratio=0.8)


def wan_image(**changes):
    config = transformers.CLIPVisionConfig(hidden_size=8, image_size=16, patch_size=8, **_SMALL)
    sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    return diffusers.WanImageToVideoPipeline(
        **wan_parts(
            transformer=wans.transformer(
                in_channels=36, image_dim=8, added_kv_proj_dim=32, **changes
            )
        ),
        image_encoder=transformers.CLIPVisionModel(config),
        image_processor=transformers.CLIPImageProcessor(**sizes),
    )


def wan_first_and_last():
    return wan_image(pos_embed_seq_len=10)


def wan_per_token():
    return diffusers.WanImageToVideoPipeline(**wan_parts(), expand_timesteps=True)


def hunyuan():
    tokenizer, words = wan_parts()["tokenizer"], {"vocab_size": 5, "hidden_size": 8, **_SMALL}
    marks = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return diffusers.HunyuanVideoPipeline(
        transformers.LlamaModel(transformers.LlamaConfig(**words)),
        tokenizer,
        test_hunyuan.transformer(),
        diffusers.AutoencoderKLHunyuanVideo(
            block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
        ),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        transformers.CLIPTextModel(transformers.CLIPTextConfig(**words, **marks)),
        tokenizer,
    )


def cogvideox(**changes):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
    sample = {"sample_height": 6, "sample_width": 10, "sample_frames": 9}
    widths = {"text_embed_dim": 32, "time_embed_dim": 8, "max_text_seq_length": 226}
    text = transformers.T5Config(
        vocab_size=5, d_model=32, d_kv=8, d_ff=8, num_layers=1, num_heads=2
    )
    return diffusers.CogVideoXPipeline(
        wan_parts()["tokenizer"],
        transformers.T5EncoderModel(text),
        diffusers.AutoencoderKLCogVideoX(
            block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
        ),
        diffusers.CogVideoXTransformer3DModel(**sizes, **sample, **widths, **changes),
        diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", clip_sample=False),
    )


def cogvideox_1_5():
    return cogvideox(patch_size_t=2, use_rotary_positional_embeddings=True)


FAMILIES = [wan_two, wan_image, wan_per_token, hunyuan, cogvideox, cogvideox_1_5]


def build(family):
    torch.manual_seed(0)
    pipe = family()
    pipe.set_progress_bar_config(disable=True)
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    return pipe


def spec_of(model):
    return next(spec for spec in KNOWN.values() if isinstance(model, spec.model_class))


def takes_image(pipe):
    return isinstance(pipe, diffusers.WanImageToVideoPipeline)


def pictures_of(pipe):
    both = pipe.transformer.config.get("pos_embed_seq_len")
    return ["image", "last_image"][: takes_image(pipe) + bool(both)]


def sample(pipe, prompt="red cat", steps=2, **options):
    options |= dict.fromkeys(pictures_of(pipe), IMAGE)
    return pipe(
        prompt=prompt,
        num_inference_steps=steps,
        generator=torch.Generator().manual_seed(0),
        **{**SIZE, "output_type": "latent", **options},
    ).frames
