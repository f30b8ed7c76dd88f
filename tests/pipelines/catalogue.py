"""Every video pipeline of diffusers that `apply` takes, around a tiny transformer.

Only the size of the video and the inputs are given. Steps, guidance and all else are the defaults.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import NamedTuple

import diffusers
import torch
from PIL import Image

from foveate.integrations.models import KNOWN
from foveate.integrations.spec import self_attentions
from tests import zoo
from tests.pipelines import parts
from tests.zoo import noise

HEIGHT, WIDTH, FRAMES = 64, 96, 9
PICTURE = Image.new("RGB", (WIDTH, HEIGHT), "grey")
CLIP = [PICTURE] * FRAMES
FLOW = diffusers.FlowMatchEulerDiscreteScheduler
# diffusers 0.44 renamed this pipeline.
P_IMAGE = "PImageOSS" if hasattr(diffusers, "PImageOSSModularPipeline") else "PH3Image"


def flow(shift=5.0, **options):
    return lambda: FLOW(shift=shift, **options)


def unipc():
    options = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 5.0}
    return diffusers.UniPCMultistepScheduler(**options)


def cog_ddim():
    return diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", clip_sample=False)


def h3_with_given_sigmas(**options):
    return diffusers.MiniMaxH3Scheduler(shift_provided_sigmas=False, **options)


def edm():
    return diffusers.EDMEulerScheduler()


def karras_flow():
    return FLOW(use_karras_sigmas=True)


def helios(stages=1):
    ranges = [n / stages for n in range(stages + 1)]
    return lambda: diffusers.HeliosScheduler(
        stages=stages,
        gamma=0.3,
        stage_range=ranges,
        use_dynamic_shifting=True,
        time_shift_type="exponential",
    )


class Entry(NamedTuple):
    """`model` is a name in the zoo, and `config` what its pipeline needs changed.

    `request` has arguments of the call, and `members` stand-ins for the pipeline's own methods.
    """

    model: str
    scheduler: Callable = flow()
    config: dict = {}  # noqa: RUF012
    request: dict = {}  # noqa: RUF012
    members: dict = {}  # noqa: RUF012


def text(seed, width=16):
    return torch.randn(1, zoo.WORDS, width, generator=torch.Generator().manual_seed(seed))


def prompt_argument(name):
    """A tensor for any of the arguments in which pipelines take an encoded prompt, or None."""
    seed = int(name.startswith("negative"))
    if "prompt" not in name:
        return None
    if "mask" in name:
        return torch.ones(1, zoo.WORDS, dtype=torch.int64)
    if "cu_seqlens" in name:
        return torch.tensor([0, zoo.WORDS], dtype=torch.int32)
    if "pooled" in name or name.endswith("clip"):
        return text(seed, 8)[:, 0]
    return text(seed, 8 if name.endswith("_2") else 16) if "embeds" in name else None


def encoded_prompts(pipe, **_):
    prompt, negative = (text(seed).to(pipe.transformer.dtype) for seed in (0, 1))
    return prompt, torch.ones(1, zoo.WORDS), negative, torch.ones(1, zoo.WORDS)


def easy_animate_prompts(pipe, **_):
    """The control pipeline passes its own `encode_prompt` an argument that it does not take."""
    prompt, mask, negative, _ = encoded_prompts(pipe)
    return prompt, negative, mask, mask


IMAGE, VIDEO = {"image": PICTURE}, {"video": CLIP}
WITH_CLIP = {"in_channels": 12, "image_dim": 8, "added_kv_proj_dim": 64}
COG_SIZE = {"sample_height": HEIGHT // 8, "sample_width": WIDTH // 8, "sample_frames": FRAMES}
COSMOS_1 = {"extra_pos_embed_type": "learnable", "max_size": (4, 16, 16)}
LTX_SIZE = {"num_frames": 33, "height": 128, "width": 160}
LTX2 = LTX_SIZE | {"spatio_temporal_guidance_blocks": [1]}
DFR = {"use_keyframes_abs_pos_embedding": True}
HELIOS_SIZE = {"num_frames": 66, "height": 64, "width": 64}
HUNYUAN_15 = {"in_channels": 9, "target_size": 96}
KANDINSKY = {"visual_cond": True}
ANY_SIZE = {"resolutions": [(WIDTH, HEIGHT)]}
DIFFUSION_FORCING = {"num_frames": FRAMES, "base_num_frames": FRAMES, "prompt": None}


def ltx2_condition():
    from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition

    return [LTX2VideoCondition(frames=PICTURE, index=0, crf=0)]


def ltx2_reference():
    from diffusers.pipelines.ltx2.pipeline_ltx2_ic_lora import LTX2ReferenceCondition

    return [LTX2ReferenceCondition(frames=[PICTURE] * 33)]


PIPELINES = {
    "Allegro": Entry(
        "Allegro",
        lambda: diffusers.EulerAncestralDiscreteScheduler(prediction_type="v_prediction"),
        {"attention_head_dim": 48, "cross_attention_dim": 96},
        {"num_frames": 12, "negative_prompt": None},
    ),
    "AnyFlow": Entry("AnyFlow", diffusers.FlowMapEulerDiscreteScheduler),
    "ChronoEdit": Entry("ChronoEdit", unipc, WITH_CLIP, IMAGE),
    "CogVideoX": Entry("CogVideoX", cog_ddim, COG_SIZE),
    "CogVideoXFunControl": Entry(
        "CogVideoX", cog_ddim, COG_SIZE | {"in_channels": 8}, {"control_video": CLIP}
    ),
    "CogVideoXImageToVideo": Entry("CogVideoX", cog_ddim, COG_SIZE | {"in_channels": 8}, IMAGE),
    "CogVideoXVideoToVideo": Entry("CogVideoX", cog_ddim, COG_SIZE, VIDEO),
    "ConsisID": Entry("ConsisID", cog_ddim, COG_SIZE | {"in_channels": 8}, IMAGE),
    "Cosmos2TextToImage": Entry("Cosmos", karras_flow),
    "Cosmos2VideoToWorld": Entry("Cosmos", karras_flow, {"in_channels": 5}, IMAGE),
    "Cosmos2_5_PredictBase": Entry("Cosmos", unipc, {"in_channels": 5}),
    "Cosmos2_5_Transfer": Entry(
        "Cosmos",
        unipc,
        {"in_channels": 5},
        {"controls": CLIP, "num_frames_per_chunk": FRAMES},
        {"controlnet": lambda **_: (None,)},
    ),
    "CosmosTextToWorld": Entry("Cosmos", edm, COSMOS_1),
    "CosmosVideoToWorld": Entry("Cosmos", edm, COSMOS_1 | {"in_channels": 5}, {"video": CLIP[:5]}),
    "EasyAnimate": Entry("EasyAnimate"),
    "EasyAnimateControl": Entry(
        "EasyAnimate",
        config={"in_channels": 12},
        request={"control_video": noise(1, 3, FRAMES, HEIGHT, WIDTH)},
        members={"encode_prompt": easy_animate_prompts},
    ),
    "EasyAnimateInpaint": Entry(
        "EasyAnimate",
        config={"in_channels": 9},
        request={
            "video": noise(1, 3, FRAMES, HEIGHT, WIDTH),
            "mask_video": torch.full((1, 1, FRAMES, HEIGHT, WIDTH), 255.0),
        },
    ),
    "Helios": Entry("Helios", helios(), request=HELIOS_SIZE),
    "HeliosPyramid": Entry("Helios", helios(3), request=HELIOS_SIZE | {"num_frames": 33}),
    "HunyuanSkyreelsImageToVideo": Entry("HunyuanVideo", flow(7.0), {"in_channels": 8}, IMAGE),
    "HunyuanVideo": Entry("HunyuanVideo", flow(7.0)),
    "HunyuanVideo15": Entry("HunyuanVideo15", flow(9.0), HUNYUAN_15),
    "HunyuanVideo15ImageToVideo": Entry("HunyuanVideo15", flow(9.0), HUNYUAN_15, IMAGE),
    "HunyuanVideoFramepack": Entry(
        "HunyuanVideoFramepack",
        flow(use_dynamic_shifting=True),
        request=IMAGE | {"latent_window_size": 3, "num_frames": 18},
    ),
    "HunyuanVideoImageToVideo": Entry(
        "HunyuanVideo", flow(17.0), {"image_condition_type": "token_replace"}, IMAGE
    ),
    "Kandinsky5I2I": Entry("Kandinsky5", config=KANDINSKY, request=IMAGE, members=ANY_SIZE),
    "Kandinsky5I2V": Entry("Kandinsky5", config=KANDINSKY, request=IMAGE | {"num_frames": 33}),
    "Kandinsky5T2I": Entry("Kandinsky5", members=ANY_SIZE),
    "Kandinsky5T2V": Entry("Kandinsky5", config=KANDINSKY),
    "Kandinsky6TI2VA": Entry("Kandinsky6"),
    "LTX": Entry("LTXVideo", flow(use_dynamic_shifting=True), request=LTX_SIZE),
    "LTX2": Entry("LTX2Video", flow(3.0), request=LTX2),
    "LTX2Condition": Entry("LTX2Video", flow(3.0), request=LTX2 | {"conditions": ltx2_condition()}),
    "LTX2DFR": Entry("LTX2Video", flow(1.0), DFR, LTX_SIZE),
    "LTX2DFRTemporalRefine": Entry(
        "LTX2Video",
        lambda: diffusers.LTXEulerAncestralRFScheduler(eta=0.5),
        DFR,
        LTX_SIZE
        | {
            "latents": noise(1, 4, 5, 4, 5),
            "keyframes_latents": noise(1, 4, 1, 4, 5),
            "keyframe_positions": [32],
            "audio_latents": noise(1, 2, 34, 2),
        },
        {"temporal_latent_upsampler": parts.TemporalUpsampler()},
    ),
    "LTX2HDR": Entry("LTX2Video", flow(1.0), request=LTX_SIZE),
    "LTX2ImageToVideo": Entry("LTX2Video", flow(3.0), request=LTX2 | IMAGE | {"image_crf": 0}),
    "LTX2InContext": Entry(
        "LTX2Video", flow(3.0), request=LTX2 | {"reference_conditions": ltx2_reference()}
    ),
    "LTXCondition": Entry("LTXVideo", flow(1.0), request=LTX_SIZE | IMAGE),
    "LTXI2VLongMultiPrompt": Entry(
        "LTXVideo",
        flow(1.0),
        request=LTX_SIZE | {"prompt": "cat", "num_frames": 161},
        members={"encode_prompt": encoded_prompts},
    ),
    "LTXImageToVideo": Entry("LTXVideo", flow(use_dynamic_shifting=True), request=LTX_SIZE | IMAGE),
    "LucyEdit": Entry("Wan", unipc, {"in_channels": 8}, VIDEO),
    "Mochi": Entry("Mochi", flow(1.0, invert_sigmas=True), request={"num_frames": 13}),
    "MotifVideo": Entry("MotifVideo", config={"in_channels": 9}),
    "MotifVideoImage2Video": Entry(
        "MotifVideo",
        config={"in_channels": 9, "image_embed_dim": 8},
        request=IMAGE | {"prompt": None},
    ),
    "SkyReelsV2": Entry("SkyReelsV2", unipc),
    "SkyReelsV2DiffusionForcing": Entry("SkyReelsV2", unipc, request=DIFFUSION_FORCING),
    "SkyReelsV2DiffusionForcingImageToVideo": Entry(
        "SkyReelsV2", unipc, request=DIFFUSION_FORCING | IMAGE
    ),
    "SkyReelsV2DiffusionForcingVideoToVideo": Entry(
        "SkyReelsV2",
        unipc,
        request=VIDEO | {"num_frames": 17, "base_num_frames": 17, "overlap_history": 5},
    ),
    "SkyReelsV2ImageToVideo": Entry("SkyReelsV2", unipc, WITH_CLIP, IMAGE),
    "Wan": Entry("Wan", unipc),
    "WanAnimate": Entry(
        "WanAnimate",
        unipc,
        request=IMAGE | {"pose_video": CLIP, "face_video": CLIP, "segment_frame_length": FRAMES},
    ),
    "WanImageToVideo": Entry("Wan", unipc, WITH_CLIP, IMAGE),
    "WanVACE": Entry("WanVACE", unipc, {"vace_in_channels": 72}),
    "WanVideoToVideo": Entry("Wan", unipc, request=VIDEO),
}

CONDITION = {"image_condition_latents": noise(1, 8, 3, 8, 12)}
H3_TEXT = {"text_token_tags": torch.ones(zoo.WORDS, dtype=torch.int64)}
H3 = H3_TEXT | {"num_frames": 124}
S2V = {
    "reference_latents": noise(1, 8, 8, 4),
    "audio_embeds": noise(128, 4),
    "num_chunks": 2,
    "num_latent_frames": 32,
}
S2V |= {"prompt_embeds": text(0)[0], "negative_prompt_embeds": text(1)[0]}

MODULAR = {
    "Anima": Entry(
        "Cosmos",
        flow(3.0),
        {},
        {
            f"{n}{name}": x
            for s, n in enumerate(("", "negative_"))
            for name, x in {
                "qwen_prompt_embeds": text(s),
                "qwen_attention_mask": torch.ones(1, 5),
                "t5_input_ids": torch.ones(1, 5).long(),
                "t5_attention_mask": torch.ones(1, 5),
            }.items()
        },
        {"text_conditioner": parts.TextConditioner()},
    ),
    "Echo": Entry(
        "LTX2Video", request=LTX_SIZE | {"connector_attention_mask": torch.ones(1, zoo.WORDS)}
    ),
    "Helios": Entry("Helios", helios(), request=HELIOS_SIZE),
    "HeliosPyramid": Entry("Helios", helios(3), request=HELIOS_SIZE | {"num_frames": 33}),
    "HeliosPyramidDistilled": Entry(
        "Helios",
        lambda: diffusers.HeliosDMDScheduler(gamma=0.3, use_dynamic_shifting=True),
        request=HELIOS_SIZE | {"num_frames": 33},
    ),
    "HunyuanVideo15": Entry("HunyuanVideo15", flow(9.0), HUNYUAN_15, {"batch_size": 1}),
    "KandinskyS2V": Entry("KandinskyS2V", request=S2V),
    "KandinskyS2VDistilled": Entry(
        "KandinskyS2V", lambda: diffusers.PiflowScheduler(n_grid=2), {"out_visual_dim": 8}, S2V
    ),
    "LTX": Entry("LTXVideo", flow(use_dynamic_shifting=True), request=LTX_SIZE),
    "LTX2": Entry(
        "LTX2Video",
        flow(3.0),
        request=LTX_SIZE
        | {
            "batch_size": 1,
            **{f"{n}connector_attention_mask": torch.ones(1, zoo.WORDS) for n in ("", "negative_")},
        },
    ),
    "LTX25": Entry(
        "LTX2Video",
        flow(3.0),
        request=LTX_SIZE
        | {
            "batch_size": 1,
            **{f"{n}connector_attention_mask": torch.ones(1, zoo.WORDS) for n in ("", "negative_")},
        },
    ),
    "MiniMaxH3": Entry("MiniMaxH3", diffusers.MiniMaxH3Scheduler, request=H3),
    "PAN2": Entry("PAN2", config={"in_channels": 9}),
    P_IMAGE: Entry("MiniMaxH3", h3_with_given_sigmas, request=H3_TEXT),
    "PikaH3Flex": Entry("MiniMaxH3", h3_with_given_sigmas, request=H3),
    "Wan": Entry("Wan", unipc),
    "Wan22": Entry("Wan", unipc),
    "Wan22Image2Video": Entry("Wan", unipc, {"in_channels": 12}, CONDITION),
    "Wan22Vace": Entry(
        "WanVACE",
        unipc,
        request={"denoiser_input_fields": {"control_hidden_states": noise(1, 3, 3, 8, 12)}},
    ),
    "WanImage2Video": Entry("Wan", unipc, WITH_CLIP, CONDITION | {"image_embeds": noise(1, 2, 8)}),
}

ENTRIES = {f"{name}Pipeline": entry for name, entry in PIPELINES.items()}
ENTRIES |= {f"{name}ModularPipeline": entry for name, entry in MODULAR.items()}


def pipelines_of_known_models():
    """The names of all of diffusers' pipelines whose transformer `apply` takes."""
    found = set()
    for name in (name for name in dir(diffusers) if name.endswith("Pipeline")):
        kind = getattr(diffusers, name)
        if not inspect.isclass(kind):
            continue
        if blocks := getattr(diffusers, vars(kind).get("default_blocks_name") or "-", None):
            hints = [each.type_hint for each in blocks().expected_components]
        else:
            hints = [
                each.annotation for each in inspect.signature(kind.__init__).parameters.values()
            ]
        if set(re.findall(r"\w+", str(hints))) & KNOWN.keys():
            found.add(name)
    return found


def _transformer(entry, dtype):
    model = zoo.build(entry.model, **entry.config)[0]
    for key, weight in model.named_parameters():
        # As in a trained model, neighbouring timesteps have nearly the same embedding.
        if re.search(r"(time|adaln|cross_attn.*emb).*(linear_1|in_layer)\.weight", key):
            weight.data *= 0.02
        in_float32 = set(key.split(".")) & set(model._keep_in_fp32_modules or ())
        weight.data = weight.data.to(torch.float32 if in_float32 else dtype)
    return model


def _components(entry, dtype):
    is_ltx = entry.model.startswith("LTX")
    space = 32 if is_ltx else 16 if entry.model in ("HunyuanVideo15", "MiniMaxH3") else 8
    return {
        "transformer": _transformer(entry, dtype),
        "scheduler": entry.scheduler(),
        "vae": parts.Vae(4, space, 8 if is_ltx else 4).to(dtype),
        "audio_vae": parts.AudioVae(2 if is_ltx else 4),
        "guider": diffusers.ClassifierFreeGuidance(4.0),
        "safety_checker": parts.SafetyChecker(),
        "vocoder": parts.ImageEncoder(),
        "connectors": parts.Connectors(),
        "image_encoder": parts.ImageEncoder().to(dtype),
        **dict.fromkeys(("image_processor", "feature_extractor"), parts.ImageProcessor()),
        **entry.members,
    }


def _plain_pipeline(kind, entry, dtype):
    components = _components(entry, dtype)
    _, *taken = inspect.signature(kind.__init__).parameters.values()
    given = {
        p.name: components.get(p.name)
        for p in taken
        if p.name in components or p.default is p.empty
    }
    pipe = kind(**given)
    vars(pipe).update(entry.members)
    if encode := entry.members.get("encode_prompt"):
        pipe.encode_prompt = functools.partial(encode, pipe)
    pipe.set_progress_bar_config(disable=True)
    return pipe, inspect.signature(kind.__call__).parameters


def _modular_pipeline(kind, entry, dtype):
    """Its denoising blocks, which take the prompt and the pictures already encoded."""
    blocks = getattr(diffusers, kind.default_blocks_name)().sub_blocks["denoise"]
    pipe, components = kind(blocks), _components(entry, dtype)
    if "transformer_2" in pipe.component_names:
        components["transformer_2"] = _transformer(entry, dtype)
    if "audio_scheduler" in pipe.component_names:
        components["audio_scheduler"] = h3_with_given_sigmas(shift=3.0)
    del components["guider"]
    vars(pipe).update(components)
    pipe.set_progress_bar_config(disable=True)
    return pipe, [each.name for each in blocks.inputs if each.name]


def build(name, dtype=torch.float32):
    """The pipeline, and a function that returns its final latents for any further arguments."""
    entry, kind, is_modular = ENTRIES[name], getattr(diffusers, name), "Modular" in name
    pipe, taken = (_modular_pipeline if is_modular else _plain_pipeline)(kind, entry, dtype)
    request = {"height": HEIGHT, "width": WIDTH, "num_frames": FRAMES, "dtype": dtype}
    request |= {each: x for each in taken if (x := prompt_argument(each)) is not None}
    request = {
        each: x
        for each, x in (request | entry.request).items()
        if each in taken or each == "denoiser_input_fields"
    }
    request |= {
        n: x.to(dtype) for n, x in request.items() if "embeds" in n and x.is_floating_point()
    }

    def generate(**changes):
        torch.manual_seed(0)
        given = request | {"generator": torch.Generator().manual_seed(0)} | changes
        if is_modular:
            state = pipe(**given)
            return torch.cat(
                [x.flatten() for x in state.get("latent_chunks") or [state.get("latents")]]
            )
        latents = pipe(**given, output_type="latent", return_dict=False)[0]
        return latents[-1] if isinstance(latents, list) else latents

    generate.request, generate.arguments = request, set(taken)
    return pipe, generate


def attentions_of(model):
    return list(self_attentions(model, KNOWN[type(model).__name__]).values())
