"""A block or two of each family at its real width and length, through its own pipeline."""

import diffusers
import pytest
import torch
from peft import LoraConfig

import foveate
from foveate.integrations.spec import self_attentions
from foveate.ops.dense import fastest_dense
from tests import oracle
from tests.families import spec_of

pytestmark = pytest.mark.gpu
FLOW = diffusers.FlowMatchEulerDiscreteScheduler


def noise(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def wan(heads, ffn, channels, latents, inputs=None, image=None, **config):
    sizes = {"in_channels": inputs or channels, "out_channels": channels, "image_dim": image}
    sizes |= {"num_attention_heads": heads, "added_kv_proj_dim": image and 128 * heads}
    model = diffusers.WanTransformer3DModel(ffn_dim=ffn, num_layers=1, **sizes)
    request = {"prompt_embeds": noise(1, 512, 4096), "latents": noise(1, channels, *latents)}
    if image is None:
        return diffusers.WanPipeline(None, None, None, FLOW(shift=5.0), model, **config), request
    vae = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    pipe = diffusers.WanImageToVideoPipeline(None, None, vae, FLOW(shift=5.0), transformer=model)
    embeds, first = noise(1, 257, image), torch.rand(1, 3, 480, 832)
    pipe.encode_image = lambda *_: embeds
    return pipe, {**request, "image": first}


def wan_14b_720p():
    return wan(40, 13824, 16, (21, 90, 160))


def wan_14b_image_480p():
    return wan(40, 13824, 16, (21, 60, 104), 36, 1280)


def wan_5b_per_token():
    return wan(24, 14336, 48, (31, 44, 80), expand_timesteps=True)


def hunyuan_720p():
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    model = diffusers.HunyuanVideoTransformer3DModel(**layers)
    request = {"prompt_embeds": noise(1, 256, 4096), "pooled_prompt_embeds": noise(1, 768)}
    request["prompt_attention_mask"] = torch.arange(256)[None] < 37
    pipe = diffusers.HunyuanVideoPipeline(None, None, model, None, FLOW(shift=7.0), None, None)
    return pipe, {**request, "latents": noise(1, 16, 33, 90, 160)}


def cogvideox_1_5_768p():
    sizes = {"num_attention_heads": 48, "sample_height": 96, "sample_width": 170}
    options = {"patch_size_t": 2, "use_rotary_positional_embeddings": True, "num_layers": 1}
    model = diffusers.CogVideoXTransformer3DModel(**sizes, **options)
    scheduler = diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction")
    request = {"prompt_embeds": noise(1, 226, 4096), "latents": noise(1, 22, 16, 96, 170)}
    return diffusers.CogVideoXPipeline(None, None, None, model, scheduler), request


@pytest.mark.parametrize(
    "family", [wan_14b_720p, wan_14b_image_480p, wan_5b_per_token, hunyuan_720p, cogvideox_1_5_768p]
)
def test_all_keys_match_with_a_loras_gradients_and_anchors_are_reused(family):
    with torch.device("cuda"):
        pipe, request = family()
    model, calls = pipe.transformer.to(torch.bfloat16), []
    pipe.set_progress_bar_config(disable=True)

    with model.register_forward_pre_hook(
        lambda _, __, given: calls.append(given), with_kwargs=True
    ):
        pipe(**request, num_inference_steps=1, guidance_scale=1, output_type="latent")
    attn, seen = next(iter(self_attentions(model, spec_of(model)).values())), []
    attn.register_forward_hook(lambda _, __, out: seen.append(out[0].detach()))

    # A random model's attention is erratic, so the steps here are small ones.
    middle = torch.full_like(calls[0]["timestep"], 500)
    steps = [{**calls[0], "timestep": middle - number} for number in range(7)]
    with torch.no_grad(), fastest_dense():
        model(**steps[-1])
        want = seen[0]
        with foveate.apply(model, tolerance=0.04) as handle, handle.request():
            for step in steps:
                seen.clear()
                model(**step)
    report = handle.report()
    assert report.sparse_calls + report.skipped_calls and oracle.error(seen[0], want) < 0.07

    model.requires_grad_(False).enable_gradient_checkpointing()
    targets = ["to_q", "to_k", "to_v"]
    model.add_adapter(LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    weights = [getattr(attn, name).lora_B.default.weight for name in targets]

    def results():
        seen.clear()
        with fastest_dense():
            (out,) = model(**calls[0])
            return seen[0], out, *torch.autograd.grad(out.float().square().sum(), weights)

    want = results()
    with foveate.apply(pipe, keep=0.9999, dispatch="sparse") as handle:
        errors = [oracle.error(x, y) for x, y in zip(results(), want, strict=True)]
    assert handle.report().backends == ("hopper",) or torch.cuda.get_device_capability() != (9, 0)
    assert max(errors) < 0.015
