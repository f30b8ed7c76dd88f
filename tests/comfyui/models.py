"""ComfyUI's own model classes, tiny and random, and its sampler around them."""

import torch

WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 48, "num_heads": 2, "ffn_dim": 32}
WAN |= {"num_layers": 2, "text_dim": 16, "freq_dim": 8}
HUNYUAN = {"image_model": "hunyuan_video", "in_channels": 16, "out_channels": 16, "theta": 256}
HUNYUAN |= {"vec_in_dim": 8, "context_in_dim": 16, "hidden_size": 48, "num_heads": 2}
HUNYUAN |= {"mlp_ratio": 1.0, "depth": 1, "depth_single_blocks": 1, "axes_dim": [8, 8, 8]}
HUNYUAN |= {"patch_size": [1, 2, 2], "qkv_bias": True, "guidance_embed": True}
HUNYUAN |= {"byt5": False, "meanflow": False}
LTX = {"image_model": "ltxv", "cross_attention_dim": 48, "attention_head_dim": 24}
LTX |= {"num_attention_heads": 2, "caption_channels": 16, "num_layers": 2}

# By name: ComfyUI's class, its configuration, and the shape of its latents.
MODELS = {
    "wan": ("WAN21_T2V", WAN, (16, 5, 15, 20)),
    "vace": (
        "WAN21_Vace",
        WAN | {"model_type": "vace", "vace_layers": 1, "vace_in_dim": 96},
        (16, 5, 16, 20),
    ),
    "wan 5B": ("WAN22_T2V", WAN | {"in_dim": 48, "out_dim": 48}, (48, 5, 16, 20)),
    "hunyuan": ("HunyuanVideo", HUNYUAN, (16, 5, 16, 20)),
    "ltx": ("LTXV", LTX, (128, 5, 8, 10)),
}


def build(name, seed=0, **changes):
    from comfy import model_management, model_patcher, supported_models

    kind, config, _ = MODELS[name]
    described = getattr(supported_models, kind)(config | changes)
    described.set_inference_dtype(torch.float32, None)
    base, generator = described.get_model({}), torch.Generator().manual_seed(seed)
    for key, weight in base.diffusion_model.named_parameters():
        # As in a trained model, neighbouring timesteps have nearly the same embedding.
        size = 0.02 if "time" in key or "t_embedder" in key else 1.0
        size *= weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        weight.copy_(size * torch.randn(weight.shape, generator=generator))
        weight += "norm" in key and not key.endswith("bias")
    return model_patcher.ModelPatcher(
        base, model_management.get_torch_device(), torch.device("cpu")
    )


def condition(seed, words=6, width=16):
    generator = torch.Generator().manual_seed(seed)
    extra = {"pooled_output": torch.randn(1, 8, generator=generator)}
    extra["attention_mask"] = torch.arange(words)[None].lt(words - 2).long()
    return [[torch.randn(1, words, width, generator=generator), extra]]


def sample(model, name="wan", negative=6, latents=None, sampler="euler", steps=24, **options):
    """`negative` is that prompt's length: only conditions of one length are batched."""
    import comfy.sample

    empty = torch.zeros(1, *MODELS[name][2])
    noise = comfy.sample.prepare_noise(empty, 0) * (latents is None)
    conditions = condition(1), condition(2, negative)
    if name == "hunyuan" and negative == 6:  # ComfyUI cannot batch its masks
        for ((_, extra),) in conditions:
            del extra["attention_mask"]
    start = empty if latents is None else latents
    return comfy.sample.sample(
        model,
        noise,
        steps,
        3.0,
        sampler,
        "simple",
        *conditions,
        start,
        disable_pbar=True,
        seed=0,
        **options,
    )
