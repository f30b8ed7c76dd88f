import pytest
import torch
from diffusers import (
    FlowMatchEulerDiscreteScheduler,
    HunyuanVideoPipeline,
    HunyuanVideoTransformer3DModel,
)
from torch._dynamo.testing import CompileCounterWithBackend

import foveate
from tests import oracle
from tests.wans import output_and_gradients

GRID = (3, 6, 9)


def transformer(**changes):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "rope_axes_dim": (4, 6, 6)}
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    widths = {"text_embed_dim": 8, "pooled_projection_dim": 8, "mlp_ratio": 1.0}
    return HunyuanVideoTransformer3DModel(**sizes | layers | widths | changes)


def inputs():
    """Prompts of 3 and 11 tokens, padded to 16."""
    return {
        "hidden_states": torch.randn(2, 16, GRID[0], 2 * GRID[1], 2 * GRID[2]),
        "timestep": torch.full((2,), 500.0),
        "encoder_hidden_states": torch.randn(2, 16, 8),
        "encoder_attention_mask": (torch.arange(16) < torch.tensor([[3], [11]])).float(),
        "pooled_projections": torch.randn(2, 8),
        "guidance": torch.full((2,), 6000.0),
    }


@pytest.mark.parametrize("condition", [None, "token_replace"])
@pytest.mark.parametrize("settings", [{}, {"keep": 0.9999, "dispatch": "sparse"}])
def test_every_key_matches_the_untouched_model_with_gradients(settings, condition):
    model, given = transformer(image_condition_type=condition), inputs()
    want = output_and_gradients(model, given)
    handle = foveate.apply(model, **settings)
    model.enable_gradient_checkpointing()
    torch.testing.assert_close(output_and_gradients(model, given), want)
    assert handle.report().sparse_calls == 2 * bool(settings)


@pytest.mark.parametrize("settings", [{"keep": 0.2}, {"mass": 0.4}])
def test_a_sparse_model_runs_the_public_operator_with_each_samples_mask(settings, monkeypatch):
    model, given = transformer(), inputs()
    with foveate.apply(model, dispatch="sparse", **settings):
        got = model(*given.values()).sample

    def swapped(q, k, v, attn_mask, **_):
        text = {"text_tokens": 16, "text_mask": attn_mask[:, 0, 0, -16:]}
        return foveate.attention(q, k, v, grid=GRID, **text, **settings)

    module = "diffusers.models.transformers.transformer_hunyuan_video"
    monkeypatch.setattr(f"{module}.dispatch_attention_fn", swapped)
    torch.testing.assert_close(got, model(**given).sample)


def test_predictors_and_profiles_learn_nothing_from_padding():
    model, given, states = transformer().requires_grad_(False), inputs(), []
    padding = 1 - given["encoder_attention_mask"][..., None]
    for scale in (0, 30):
        text = given["encoder_hidden_states"] + scale * padding
        handle = foveate.apply(model, selector="learned", dispatch="sparse", recall=0.3)
        for _ in range(5):
            model(**{**given, "encoder_hidden_states": text})
            handle.step()
        states.append(handle.state_dict())
        assert handle.report().sparse_calls == 2
    torch.testing.assert_close(*states)


def test_a_compiled_pipeline_is_checked_and_stays_near_the_dense_video(short_is_long, kernel_costs):
    kernel_costs(per_key=1)
    model, counter = transformer(), CompileCounterWithBackend("aot_eager")
    absent = dict.fromkeys(("text_encoder", "tokenizer", "vae", "text_encoder_2", "tokenizer_2"))
    scheduler = FlowMatchEulerDiscreteScheduler(shift=7.0)
    pipe, given = HunyuanVideoPipeline(**absent, transformer=model, scheduler=scheduler), inputs()

    def sample():
        return pipe(
            prompt_embeds=given["encoder_hidden_states"],
            prompt_attention_mask=given["encoder_attention_mask"],
            pooled_prompt_embeds=given["pooled_projections"],
            latents=given["hidden_states"],
            num_inference_steps=5,
            output_type="latent",
        ).frames

    want = sample()
    handle = foveate.apply(pipe, tolerance=1.0)
    model.transformer_blocks[0].compile(fullgraph=True, backend=counter)
    assert 0 < oracle.error(sample(), want.double()) < 0.05
    assert handle.report().sparse_calls > 0 and counter.frame_count == 1
