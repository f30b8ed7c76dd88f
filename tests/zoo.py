"""Every video transformer that Foveate takes, tiny and random, with inputs like its pipeline's."""

import math

import diffusers
import torch

GRID = FRAMES, ROWS, COLUMNS = 3, 10, 12
TOKENS, WORDS = math.prod(GRID), 5


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def video(channels=4, frames=FRAMES, patch=2):
    return noise(2, channels, frames, ROWS * patch, COLUMNS * patch)


def words(count=WORDS):
    return torch.arange(count) < torch.tensor([[count - 1], [count - 3]])


def raster(first_time, frames=FRAMES):
    sides = first_time + torch.arange(frames), torch.arange(ROWS), torch.arange(COLUMNS)
    return torch.cartesian_prod(*sides).float()


BASE = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2, "in_channels": 4}
PLAIN = {**BASE, "out_channels": 4}
WAN = {**PLAIN, "text_dim": 16, "freq_dim": 8, "ffn_dim": 16}
COG = {**PLAIN, "text_embed_dim": 16, "time_embed_dim": 8}
ROTARY = {**COG, "use_rotary_positional_embeddings": True}
JOINT = {**PLAIN, "text_embed_dim": 16, "rope_axes_dim": (8, 12, 12), "mlp_ratio": 1.0}
HUNYUAN = {**JOINT, "num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
HUNYUAN |= {"pooled_projection_dim": 8}
LTX = {**PLAIN, "cross_attention_dim": 64, "caption_channels": 16}
KANDINSKY = {"in_visual_dim": 4, "out_visual_dim": 4, "in_text_dim": 16, "in_text_dim2": 8}
KANDINSKY |= {"time_dim": 8, "model_dim": 64, "ff_dim": 16, "axes_dims": (8, 12, 12)}
KANDINSKY |= {"num_text_blocks": 1, "num_visual_blocks": 2}

MASKED = {"encoder_attention_mask": words()}
GUIDED = {**MASKED, "pooled_projections": noise(2, 8), "guidance": torch.full((2,), 3000.0)}
FRAMES_FIRST = {"hidden_states": video().transpose(1, 2)}
CHANNELS_LAST = {"hidden_states": video().movedim(1, -1), "pooled_projections": noise(2, 8)}
AXES = [torch.arange(side) for side in GRID]
FRAME, PLACES = ROWS * COLUMNS, torch.arange(9).expand(2, -1)
# MiniMax packs text, a keyframe, audio and the video.
TAGS = torch.tensor([1] * WORDS + [0] * FRAME + [2] * 4 + [0] * TOKENS)


def line(first_time, count):
    return (first_time + torch.arange(count))[:, None] * torch.tensor([1.0, 0, 0])


def s2v_positions(frames, shrink):
    return [torch.arange(frames), torch.arange(ROWS // shrink), torch.arange(COLUMNS // shrink)]


# For each: its configuration, and its inputs besides the usual ones.
MODELS = {
    "Allegro": (
        {**LTX, "sample_height": 20, "sample_width": 24, "sample_frames": FRAMES},
        MASKED,
    ),
    "AnyFlow": (
        WAN,
        {**FRAMES_FIRST, "timestep": torch.full((2, 3), 500.0), "r_timestep": torch.ones(2, 3)},
    ),
    "ChronoEdit": (WAN, {}),
    "CogVideoX": (ROTARY, FRAMES_FIRST),
    "ConsisID": (ROTARY, FRAMES_FIRST),
    "Cosmos": (
        {**PLAIN, "text_embed_dim": 16, "concat_padding_mask": False, "extra_pos_embed_type": None},
        {"timestep": torch.full((2,), 0.5)},
    ),
    "EasyAnimate": ({**COG, "patch_size": 2, "mmdit_layers": 1}, {}),
    "Helios": (
        {**WAN, "rope_dim": (8, 12, 12)},
        {
            "indices_hidden_states": PLACES[:, 3:6],
            "latents_history_short": video(frames=1),
            "indices_latents_history_short": PLACES[:, 2:3],
            "latents_history_mid": video(frames=2),
            "indices_latents_history_mid": PLACES[:, :2],
        },
    ),
    "HunyuanVideo": (HUNYUAN, GUIDED),
    "HunyuanVideo15": (
        {**JOINT, "num_refiner_layers": 1, "text_embed_2_dim": 8, "image_embed_dim": 8},
        {
            **MASKED,
            "hidden_states": video(patch=1),
            "encoder_hidden_states_2": noise(2, 4, 8),
            "encoder_attention_mask_2": words(4),
            "image_embeds": noise(2, 2, 8),
        },
    ),
    "HunyuanVideoFramepack": (
        {**HUNYUAN, "has_image_proj": True, "image_proj_dim": 8, "has_clean_x_embedder": True},
        {
            **GUIDED,
            "image_embeds": noise(2, 2, 8),
            "indices_latents": torch.arange(7, 10),
            "latents_clean": video(frames=1),
            "indices_latents_clean": torch.arange(6, 7),
            "latents_history_2x": video(frames=2),
            "indices_latents_history_2x": torch.arange(4, 6),
            "latents_history_4x": video(frames=4),
            "indices_latents_history_4x": torch.arange(4),
        },
    ),
    "Kandinsky5": (
        KANDINSKY,
        {**CHANNELS_LAST, "visual_rope_pos": AXES, "text_rope_pos": torch.arange(WORDS)},
    ),
    "Kandinsky6": (
        {**KANDINSKY, "visual_cond": False, "in_audio_dim": 4, "out_audio_dim": 4},
        {**CHANNELS_LAST, "audio_hidden_states": noise(2, 6, 4)},
    ),
    "KandinskyS2V": (
        {**KANDINSKY, "in_audio_dim": 4, "num_audio_blocks": 1, "enable_framepack": False},
        {
            **{name: x[:1] for name, x in CHANNELS_LAST.items()},
            "timestep": torch.tensor([500.0]),
            "encoder_hidden_states": noise(1, WORDS, 16),
            "audio_hidden_states": noise(1, 6, 4),
            "reference_hidden_states": video(frames=1).movedim(1, -1)[:1],
            "memory_hidden_states": (video(frames=2).movedim(1, -1)[:1],) * 3,
            "visual_rope_pos": AXES,
            "reference_rope_pos": s2v_positions(1, 1),
            "memory_rope_pos": (s2v_positions(2, 1),) * 3,
            "text_rope_pos": torch.arange(WORDS),
            "audio_rope_pos": torch.arange(6),
        },
    ),
    "LTX2Video": (
        {
            **LTX,
            **{f"audio_{name}": 4 for name in ("in_channels", "out_channels")},
            "audio_num_attention_heads": 2,
            "audio_attention_head_dim": 16,
            "audio_cross_attention_dim": 32,
        },
        {
            **MASKED,
            "hidden_states": noise(2, TOKENS, 4),
            **dict(zip(("num_frames", "height", "width"), GRID, strict=True)),
            "timestep": torch.full((2, TOKENS), 500.0),
            "audio_timestep": torch.full((2,), 500.0),
            "audio_hidden_states": noise(2, 6, 4),
            "audio_encoder_hidden_states": noise(2, WORDS, 16),
            "audio_num_frames": 6,
        },
    ),
    "LTXVideo": (  # with a conditioning frame in front
        LTX,
        {
            **MASKED,
            "hidden_states": noise(2, FRAME + TOKENS, 4),
            "video_coords": torch.cat([raster(2, 1), raster(0)]).T.expand(2, -1, -1),
            "timestep": 500.0 * (torch.arange(FRAME + TOKENS) >= FRAME).expand(2, -1),
        },
    ),
    "MiniMaxH3": (
        {
            **BASE,
            **dict.fromkeys(("ffn_dim", "text_dim", "freq_dim", "time_embed_dim"), 16),
            "hidden_size": 48,
            "num_refiner_layers": 1,
            "audio_in_channels": 4,
            "time_embed_hidden_dim": 8,
            "rope_freq_dim": 4,
        },
        {
            "hidden_states": noise(2, FRAME + TOKENS, 16),
            "audio_hidden_states": noise(2, 4, 4),
            "timestep": torch.tensor([0.5, 0.6, 1.0]),
            "timestep_indices": torch.tensor([0] * WORDS + [2] * FRAME + [1] * 4 + [0] * TOKENS),
            "token_tags": TAGS,
            "position_ids": torch.cat([line(0, WORDS), raster(5, 1), line(5, 4), raster(5)]),
            **{
                f"{name}_indices": TAGS.eq(tag).nonzero()[:, 0]
                for tag, name in enumerate(("video", "text", "audio"))
            },
        },
    ),
    "Mochi": ({**COG, "pooled_projection_dim": 16}, MASKED),
    "MotifVideo": (
        {**JOINT, "num_layers": 1, "num_single_layers": 2, "num_decoder_layers": 1},
        MASKED,
    ),
    "PAN2": ({**JOINT, "num_refiner_layers": 1}, {}),
    "SkyReelsV2": (WAN, {}),
    "Wan": (WAN, {}),
    "WanAnimate": (
        {
            **WAN,
            "in_channels": 12,
            "latent_channels": 4,
            "image_dim": 8,
            "motion_encoder_channel_sizes": {"4": 4, "8": 4},
            **{f"motion_{name}": 8 for name in ("encoder_size", "style_dim", "dim", "encoder_dim")},
            "face_encoder_hidden_dim": 8,
            "inject_face_latents_blocks": 2,
        },
        {
            "hidden_states": video(12),
            "encoder_hidden_states_image": noise(2, 2, 8),
            "pose_hidden_states": video(frames=FRAMES - 1),
            "face_pixel_values": noise(2, 3, 5, 8, 8),
        },
    ),
    "WanVACE": (
        {**WAN, "vace_layers": [0], "vace_in_channels": 3},
        {"control_hidden_states": video(3)},
    ),
}


def build(name, **changes):
    """The model, and the arguments of a call at a noise level of 0.5."""
    config, inputs = MODELS[name]
    torch.manual_seed(0)
    model = getattr(diffusers, f"{name}Transformer3DModel")(**config | changes).eval()
    for weight in model.parameters():
        if not weight.any():  # such as a gate, which would hide attention
            torch.nn.init.normal_(weight, std=0.1)
    usual = {"hidden_states": video(), "encoder_hidden_states": noise(2, WORDS, 16)}
    return model, {**usual, "timestep": torch.full((2,), 500.0), **inputs}


def at_level(name, inputs, level):
    """`inputs`, with every timestep at another noise level."""
    if name == "MiniMaxH3":
        return inputs | {"timestep": 1 - (1 - inputs["timestep"]) * 2 * level}
    level = 1 - level if name == "Mochi" else level
    return inputs | {key: x * 2 * level for key, x in inputs.items() if "timestep" in key}


def outputs(model, inputs):
    """All of them, as one vector."""
    return torch.cat([x.flatten() for x in model(**inputs).values()])


def gradients(model, inputs):
    """`outputs`, and the gradient of all weights."""
    model.zero_grad()
    out = outputs(model, inputs)
    (out * noise(len(out))).sum().backward()
    found = (w.grad if w.grad is not None else 0 * w.detach() for w in model.parameters())
    return out.detach(), torch.cat([x.flatten() for x in found])
