"""Tiny Wan models with random weights."""

import torch
from diffusers import (
    AutoencoderKLWan,
    FlowMatchEulerDiscreteScheduler,
    WanPipeline,
    WanTransformer3DModel,
)


def transformer(**changes):
    sizes = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 32}
    return WanTransformer3DModel(**{**sizes, "text_dim": 32, "freq_dim": 16, **changes})


def inputs(grid=(3, 6, 9), batch=1, timestep=500.0, device="cpu"):
    return {
        "hidden_states": torch.randn(batch, 16, grid[0], 2 * grid[1], 2 * grid[2], device=device),
        "timestep": torch.full((batch,), timestep, device=device),
        "encoder_hidden_states": torch.randn(batch, 5, 32, device=device),
    }


def output_and_gradients(model, given):
    model.zero_grad()
    out = model(**given).sample
    out.float().square().mean().backward()
    return {"out": out, **{name: p.grad for name, p in model.named_parameters() if p.requires_grad}}


def pipeline(with_vae=False, **parts):
    vae = None
    if with_vae:
        vae = AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = FlowMatchEulerDiscreteScheduler(shift=5.0)
    parts = {"tokenizer": None, "text_encoder": None, **parts}
    made = WanPipeline(vae=vae, scheduler=scheduler, transformer=transformer(), **parts)
    made.set_progress_bar_config(disable=True)
    return made


def smooth_transformer():
    """As in a trained model, neighbouring timesteps have nearly the same embedding."""
    model = transformer()
    model.condition_embedder.time_embedder.linear_1.weight.data *= 0.02
    return model


def smooth_pipeline(with_vae=False, **parts):
    made = pipeline(with_vae, **parts)
    made.transformer = smooth_transformer()
    return made


def whole_pipeline():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

    vocabulary = {"<pad>": 0, "cat": 1, "red": 2, "blue": 3, "circle": 4}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    config = UMT5Config(vocab_size=5, d_model=32, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    return pipeline(True, tokenizer=tokenizer, text_encoder=UMT5EncoderModel(config))


def sample(pipe, grid=(3, 6, 9), steps=4, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    prompt, negative = torch.randn(2, 1, 5, 32, generator=generator).to(pipe._execution_device)
    return pipe(
        prompt_embeds=prompt,
        negative_prompt_embeds=negative,
        num_frames=4 * grid[0] - 3,
        height=16 * grid[1],
        width=16 * grid[2],
        num_inference_steps=steps,
        generator=generator,
        **{"output_type": "latent", **options},
    ).frames
