"""ComfyUI's own model classes, tiny and random, and its sampler around them."""

import dataclasses
from typing import NamedTuple

import torch

from foveate.bench.comfyui.host import random_model
from foveate.integrations.comfyui.nodes import Foveate, FoveateReport
from tests import oracle

WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 48, "num_heads": 2, "ffn_dim": 32}
WAN |= {"num_layers": 2, "text_dim": 16, "freq_dim": 8}
HUNYUAN = {"image_model": "hunyuan_video", "in_channels": 16, "out_channels": 16, "theta": 256}
HUNYUAN |= {"vec_in_dim": 8, "context_in_dim": 16, "hidden_size": 48, "num_heads": 2}
HUNYUAN |= {"mlp_ratio": 1.0, "depth": 1, "depth_single_blocks": 1, "axes_dim": [8, 8, 8]}
HUNYUAN |= {"patch_size": [1, 2, 2], "qkv_bias": True, "guidance_embed": True, "byt5": False}
HUNYUAN |= {"meanflow": False, "meanflow_sum": False}
HUNYUAN |= {"use_cond_type_embedding": False, "vision_in_dim": None}
HUNYUAN_15 = HUNYUAN | {"in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1]}
HUNYUAN_15 |= {"depth": 2, "depth_single_blocks": 0, "vec_in_dim": None, "vision_in_dim": 8}
LTX = {"image_model": "ltxv", "cross_attention_dim": 48, "attention_head_dim": 24}
LTX |= {"num_attention_heads": 2, "caption_channels": 16, "num_layers": 2}
LTX2 = {"image_model": "ltxav", "num_layers": 2, "num_attention_heads": 2, "rope_type": "split"}
LTX2 |= {"attention_head_dim": 32, "cross_attention_dim": 64, "caption_channels": 8}
LTX2 |= {"audio_num_attention_heads": 2, "audio_attention_head_dim": 16}
LTX2 |= {"audio_cross_attention_dim": 32, "connector_num_attention_heads": 2}
LTX2 |= {"connector_attention_head_dim": 4, "connector_num_layers": 1}
H3 = {"image_model": "minimax_h3", "hidden_size": 64, "num_layers": 2, "text_dim": 16}
H3 |= {"token_refiner_num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 128}
H3 |= {"ffn_hidden_size": 64, "timestep_input_dim": 16, "time_embed_hidden_size": 32}
H3 |= {"time_embed_dim": 32}
FLUX = {"image_model": "flux", "in_channels": 16, "out_channels": 16, "vec_in_dim": 8}
FLUX |= {"context_in_dim": 16, "hidden_size": 48, "mlp_ratio": 1.0, "num_heads": 2, "depth": 1}
FLUX |= {"depth_single_blocks": 1, "axes_dim": [8, 8, 8], "theta": 256, "patch_size": 2}
FLUX |= {"qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []}
UNET = {"in_channels": 4, "out_channels": 4, "model_channels": 32, "num_res_blocks": [1]}
UNET |= {"channel_mult": [1], "transformer_depth": [1], "transformer_depth_output": [1, 1]}
UNET |= {"transformer_depth_middle": 1, "context_dim": 16, "use_spatial_transformer": True}
UNET |= {"image_size": 8, "legacy": False}


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Entry(NamedTuple):
    """ComfyUI's class, its configuration, its latents' shapes, and its prompts' other fields."""

    kind: str
    config: dict
    shapes: list
    fields: dict = {}  # noqa: RUF012


_VIDEO, _FRAME = [(1, 16, 5, 16, 20)], noise(5, 1, 16, 1, 16, 20)
_REFERENCE = {"reference_latents": [_FRAME]}
_KEYFRAME = {"resolved_frame_index": 0, "latent": noise(5, 1, 24, 1, 16, 20)}
VIDEO_MODELS = {
    "wan": Entry("WAN21_T2V", WAN, [(1, 16, 5, 15, 20)]),
    "wan from an image": Entry("WAN21_I2V", WAN | {"model_type": "i2v", "in_dim": 36}, _VIDEO),
    "wan with a reference": Entry("WAN21_T2V", WAN | {"in_dim_ref_conv": 16}, _VIDEO, _REFERENCE),
    "vace": Entry(
        "WAN21_Vace", WAN | {"model_type": "vace", "vace_layers": 1, "vace_in_dim": 96}, _VIDEO
    ),
    "wan 5B": Entry("WAN22_T2V", WAN | {"in_dim": 48, "out_dim": 48}, [(1, 48, 5, 16, 20)]),
    "camera": Entry("WAN21_Camera", WAN | {"model_type": "camera", "in_dim": 32}, _VIDEO),
    "s2v": Entry("WAN22_S2V", WAN | {"model_type": "s2v"}, _VIDEO, _REFERENCE),
    "humo": Entry("WAN21_HuMo", WAN | {"model_type": "humo", "in_dim": 36}, _VIDEO, _REFERENCE),
    "animate": Entry("WAN22_Animate", WAN | {"model_type": "animate", "in_dim": 36}, _VIDEO),
    "scail": Entry(
        "WAN21_SCAIL",
        WAN | {"model_type": "scail", "in_dim": 20},
        _VIDEO,
        _REFERENCE | {"pose_video_latent": noise(6, 1, 16, 5, 8, 10)},
    ),
    "hunyuan": Entry("HunyuanVideo", HUNYUAN, _VIDEO),
    "hunyuan 1.5": Entry("HunyuanVideo15", HUNYUAN_15, [(1, 32, 5, 8, 10)]),
    "ltx": Entry("LTXV", LTX, [(1, 128, 5, 8, 10)], {"attention_mask": torch.ones(1, 6).long()}),
    "ltx2": Entry("LTXAV", LTX2, [(1, 128, 5, 8, 10), (1, 8, 30, 16)]),
    "h3": Entry(
        "MiniMaxH3", H3, [(1, 24, 7, 16, 20), (1, 32, 2, 9)], {"minimax_keyframes": [_KEYFRAME]}
    ),
}
IMAGE_MODELS = {
    "flux": Entry("Flux", FLUX, [(1, 16, 16, 20)]),
    "unet": Entry("SD15", UNET, [(1, 4, 8, 8)]),
}
MODELS = VIDEO_MODELS | IMAGE_MODELS


def build(name="wan", seed=0, **changes):
    return random_model(MODELS[name].kind, MODELS[name].config | changes, seed)


def condition(seed, words=6, width=16, **fields):
    return [[noise(seed, 1, words, width), {"pooled_output": noise(seed, 1, 8), **fields}]]


def empty(shapes):
    from comfy.nested_tensor import NestedTensor

    streams = [torch.zeros(shape) for shape in shapes]
    return NestedTensor(streams) if len(streams) > 1 else streams[0]


def sample(model, name="wan", prompts=None, latents=None, sampler="euler", **options):
    """What the KSampler node does, in the latents' scale in the sampler."""
    import comfy.sample

    entry = MODELS[name]
    latents = empty(entry.shapes) if latents is None else latents
    prompts = prompts or [condition(seed, **entry.fields) for seed in (1, 2)]
    start = comfy.sample.prepare_noise(latents, 0) * (not options.get("disable_noise"))
    settings = options.pop("steps", 20), options.pop("cfg", 3.0), sampler, "simple"
    return comfy.sample.sample(
        model, start, *settings, *prompts, latents, disable_pbar=True, seed=0, **options
    )


def error(got, want):
    """Of the worse stream, the video or its audio."""
    streams = (x.unbind() if x.is_nested else [x] for x in (got, want))
    return max(map(oracle.error, *streams))


def faster(model, tolerance="0.5", **options):
    return Foveate().patch(model, tolerance, **options)[0]


def all_keys(model):
    """Through the sparse path, which should then change nothing."""
    return faster(model, keep=0.9999, dispatch="sparse")


def with_settings(model, **settings):
    accelerator = (model := faster(model)).get_attachment("foveate")
    accelerator.config = dataclasses.replace(accelerator.config, **settings)
    return model


def text_of(model):
    return FoveateReport().read(model, None)["result"][0]


def last_request(model):
    return model.get_attachment("foveate").reports[-1]


def count_runs(module):
    """A list that gets the batch size of each of the module's runs."""
    runs = []
    module.register_forward_hook(lambda _, __, output: runs.append(len(output)))
    return runs


def with_lora(model, seed=0, strength=1.0):
    import comfy.sd

    key = "diffusion_model.blocks.0.self_attn.v"
    up, down = noise(seed, 2, model.model.diffusion_model.dim, 4)
    lora = {f"{key}.lora_up.weight": up / 2, f"{key}.lora_down.weight": down.T}
    return comfy.sd.load_lora_for_models(model, None, lora, strength, 0)[0]


def with_guides(name, shapes, strength):
    """The options of `sample` for an LTX model with a guide for its last frame."""
    from comfy.nested_tensor import NestedTensor
    from comfy_extras import nodes_lt

    (video, *audio), prompts = (
        map(torch.zeros, shapes),
        [condition(seed, **MODELS[name].fields) for seed in (1, 2)],
    )
    guide, mask = noise(3, 1, 128, 1, *video.shape[3:]), torch.ones(1, 1, video.shape[2], 1, 1)
    *prompts, video, mask = nodes_lt.LTXVAddGuide.append_keyframe(
        *prompts, 32, video, mask, guide, strength, (8, 32, 32)
    )
    size = list(guide.shape[2:])
    prompts = nodes_lt._append_guide_attention_entry(*prompts, size[1] * size[2], size, strength)
    if audio:
        video, mask = NestedTensor([video, *audio]), NestedTensor([mask])
    return {"name": name, "prompts": prompts, "latents": video, "noise_mask": mask}
