"""One of SGLang's workers with tiny models. It runs in SGLang's environment, and saves its results.

usage: worker.py WAN_FOLDER RESULTS RANK PORT SERVER_ARGS_AS_JSON

Wan is a whole pipeline. LTX-2 and MiniMax-H3 are SGLang's own transformers and denoising loops,
which are given random embeddings in place of their text encoders'.
"""

import copy
import functools
import json
import sys
from unittest import mock

import torch
import torch.distributed as dist
from sglang.multimodal_gen.runtime.platforms.plugins import apply_plugin_hooks

from foveate.integrations.sglang import loops, options
from foveate.ops.backends import REFERENCE
from foveate.policy import costs
from foveate.policy.config import Config, changed
from foveate.runtime.request import Request

STEPS = 16
CASES = {
    "plain": None,
    "exact": {"tolerance": 1e-9},
    "all keys": {"dispatch": "sparse", "keep": 0.9999},
    "few keys": {"dispatch": "sparse", "keep": 0.3},
    "few keys, measured": {"dispatch": "sparse", "keep": 0.3, "reuse": True, "tolerance": 1e-9}
    | {"cache_gib": 0, "offload_gib": 0},
    "forecasts": {"dispatch": "dense", "reuse": True, "tolerance": "fast"},
    "whole policy": {"tolerance": 0.5},
}
LTX2_GUIDANCE = {
    f"{stream}_{name}": value
    for stream in ("video", "audio")
    for name, value in {
        **{"cfg_scale": 3.0, "stg_scale": 1.0, "stg_blocks": [1], "modality_scale": 2.0},
        **{"rescale_scale": 0.7, "skip_step": 0},
    }.items()
}


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def randomised(model):
    """As in a trained model, neighbouring timesteps have similar embeddings."""
    for seed, (name, weight) in enumerate(model.named_parameters()):
        size = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        size *= 0.02 if "time" in name else 1
        weight.copy_(noise(seed, *weight.shape) * size + ("norm" in name and "bias" not in name))
    for name, buffer in model.named_buffers():
        if name.endswith("inv_freq"):
            buffer.copy_(10000 ** -(torch.arange(len(buffer)) / len(buffer)))
    return model.eval()


def wan(worker, server_args):
    from sglang.multimodal_gen.configs.sample.sampling_params import SamplingParams
    from sglang.multimodal_gen.runtime.entrypoints.utils import prepare_request

    def generate(fails=False):
        # 3 × 9 × 11 tokens, which two ranks must pad.
        size = {"height": 144, "width": 176, "num_frames": 9, "num_inference_steps": STEPS}
        params = SamplingParams.from_user_sampling_params_args(
            server_args.model_path, server_args=server_args, prompt="red cat", seed=1, **size
        )
        batch, (*preparing, denoising, _) = (
            prepare_request(server_args, params),
            worker.pipeline.stages,
        )
        for stage in preparing:
            batch = stage(batch, server_args)
        batch.latents = batch.latents.float()  # so that rounding hides no difference
        start = {"noise": batch.latents.clone(), "sigmas": batch.scheduler.sigmas.clone()}
        start |= {"timesteps": batch.timesteps, "cfg": batch.guidance_scale}
        start["prompts"] = [batch.prompt_embeds[0].float(), batch.negative_prompt_embeds[0].float()]
        batch.prompt_embeds, batch.negative_prompt_embeds = ([x] for x in start["prompts"])
        cancel = [None] * 5 + [InterruptedError()] if fails else None
        with mock.patch.object(denoising.standard_stage, "check_cancelled", side_effect=cancel):
            batch = denoising(batch, server_args)
        return batch, [batch.latents], start

    return worker.pipeline.modules["transformer"], generate


def ltx2(worker, server_args):
    from sglang.multimodal_gen.configs.models.dits.ltx_2 import LTX2ArchConfig, LTX2Config
    from sglang.multimodal_gen.configs.pipeline_configs.ltx_2 import LTX2PipelineConfig
    from sglang.multimodal_gen.configs.sample.ltx_2 import LTX2SamplingParams
    from sglang.multimodal_gen.runtime.entrypoints.utils import prepare_request
    from sglang.multimodal_gen.runtime.models.dits.ltx_2 import LTX2VideoTransformer3DModel
    from sglang.multimodal_gen.runtime.pipelines.ltx_2_pipeline import LTX2FlowMatchScheduler
    from sglang.multimodal_gen.runtime.pipelines_core.stages.model_specific_stages.ltx_2 import (
        denoising_av,
    )
    from sglang.multimodal_gen.runtime.server_args import set_global_server_args

    sizes = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32}
    sizes |= {"in_channels": 16, "out_channels": 16, "cross_attention_dim": 64}
    sizes |= {"caption_channels": 64, "audio_num_attention_heads": 2, "audio_in_channels": 16}
    sizes |= {"audio_attention_head_dim": 16, "audio_out_channels": 16}
    config = LTX2Config(arch_config=LTX2ArchConfig(**sizes, audio_cross_attention_dim=32))
    server_args = copy.copy(server_args)
    server_args.pipeline_config = LTX2PipelineConfig(dit_config=config, dit_precision="fp32")
    set_global_server_args(server_args)
    model = randomised(LTX2VideoTransformer3DModel(config, hf_config={}).float())

    def generate(fails=False, **extra):
        size = {"height": 256, "width": 320, "num_frames": 25, "num_inference_steps": STEPS}
        batch = prepare_request(server_args, LTX2SamplingParams(prompt="a", **size))
        batch.extra |= extra
        batch.scheduler = scheduler = LTX2FlowMatchScheduler(shift=3.0)
        scheduler.set_timesteps(STEPS)
        batch.timesteps, batch.generator = scheduler.timesteps, [torch.Generator()]
        batch.latents, batch.audio_latents = noise(0, 1, 320, 16), noise(1, 1, 26, 16)
        batch.raw_latent_shape, batch.raw_audio_latent_shape = (1, 320, 16), (1, 26, 16)
        for seed, side in enumerate(("", "negative_")):
            for stream in ("", "audio_"):
                setattr(batch, f"{side}{stream}prompt_embeds", [noise(seed, 1, 6, 64)])
        batch.prompt_attention_mask = batch.negative_attention_mask = torch.ones(1, 6).long()
        stage = denoising_av.LTX2AVDenoisingStage(model, scheduler)
        cancel = [None] * 5 + [InterruptedError()] if fails else None
        with mock.patch.object(stage, "check_cancelled", side_effect=cancel):
            batch = stage.forward(batch, server_args)
        return batch, [batch.latents, batch.audio_latents], {}

    return model, generate


def h3(worker, server_args):
    from sglang.multimodal_gen.configs.models.dits import minimax_h3 as configs
    from sglang.multimodal_gen.configs.sample.sampling_params import SamplingParams
    from sglang.multimodal_gen.runtime.entrypoints.utils import prepare_request
    from sglang.multimodal_gen.runtime.models.dits.minimax_h3 import MiniMaxH3DiTModel
    from sglang.multimodal_gen.runtime.pipelines_core.stages.model_specific_stages.minimax_h3 import (  # noqa: E501
        denoise_loop,
        packed_sequence,
        stages,
        time_request,
    )

    sizes = {"num_layers": 2, "token_refiner_num_layers": 1, "hidden_size": 64, "text_dim": 16}
    sizes |= {"num_attention_heads": 2, "ffn_hidden_size": 64, "time_embed_hidden_size": 32}
    sizes |= {"time_embed_dim": 32, "adaln_out_features": 18 * 64, "final_adaln_out_features": 128}
    config = configs.MiniMaxH3DiTConfig(arch_config=configs.MiniMaxH3DiTArchConfig(**sizes))
    model = randomised(MiniMaxH3DiTModel(config=config, hf_config={}, quant_config=None))
    stage, cpu = stages.denoising.MiniMaxH3DenoisingStage(model), torch.device("cpu")

    def generate(fails=False):
        batch = prepare_request(server_args, SamplingParams(prompt="a"))
        video = {"latent_t": 5, "latent_h": 16, "latent_w": 20, "frame_count": 17}
        packed = packed_sequence.minimax_h3_packed_sequence(
            text_len=6, audio_t=9, include_keyframe_cond=True, keyframe_frame_indices=[0], **video
        )
        rows = denoise_loop.MiniMaxH3DenoiseBranch(
            packed=packed,
            text_embeddings=noise(0, 6, 16).bfloat16(),
            token_tags=packed["token_tags"],
            device=cpu,
        )
        sigmas = functools.partial(time_request.minimax_h3_time_shift_sigmas, num_steps=STEPS)
        latents = denoise_loop.minimax_h3_denoise_loop(
            model=model,
            model_forward=functools.partial(stage._forward_dit, batch=batch, num_steps=STEPS),
            positive=rows,
            initial_video_rows=noise(1, 480, 96),
            initial_audio_rows=noise(2, 18, 32),
            keyframe_cond_rows=noise(3, 80, 96),
            sigmas_video=[*map(float, sigmas(shift_scale=12.0))],
            sigmas_audio=[*map(float, sigmas(shift_scale=3.0))],
            device=cpu,
            on_step=mock.Mock(side_effect=[None] * 5 + [InterruptedError()] if fails else None),
        )
        return batch, [*latents], {}

    return model, generate


def measured(model, generate, settings, **arguments):
    """A case's results, with the steps in which the model ran and those that sent anything."""
    config = settings and changed(Config(), **settings)
    events = []
    hook = model.register_forward_pre_hook(lambda *_: events.append("model"))

    def noting(function, event):
        def noted(*args, **kwargs):
            events.append(event)
            return function(*args, **kwargs)

        return noted

    with (
        mock.patch.object(loops, "config_of", lambda _: config),
        mock.patch.object(Request, "step", noting(Request.step, "step")),
        mock.patch.object(dist, "all_reduce", noting(dist.all_reduce, "sent")),
    ):
        try:
            batch, latents, start = generate(**arguments)
        finally:
            hook.remove()
    steps = [step.split() for step in " ".join(events).split("step")[1:]]
    found = {"latents": latents, "report": "\n".join(options.reports_of(batch.metrics))}
    return found | start | {"runs": events.count("model"), "steps": steps}


def other_paths(worker, server_args):
    """The report of a loop that the plugin does not know, and which requests may share a batch."""
    from sglang.multimodal_gen.configs.sample.sampling_params import SamplingParams
    from sglang.multimodal_gen.runtime.entrypoints.utils import prepare_request
    from sglang.multimodal_gen.runtime.managers.scheduler import Scheduler

    def request(tolerance):
        size = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2}
        params = SamplingParams.from_user_sampling_params_args(
            server_args.model_path, server_args=server_args, prompt="red", **size
        )
        setattr(params, options.OPTION, tolerance)
        return prepare_request(server_args, params)

    with mock.patch.dict(loops._LOOPS, clear=True):
        report = options.reports_of(worker.pipeline.forward(request("fast"), server_args).metrics)
    scheduler = mock.Mock(_sampling_param_signature_items=lambda _: [])
    signatures = [
        Scheduler._build_dynamic_batch_signature(scheduler, request(tolerance))
        for tolerance in ("fast", "fast", "careful", None)
    ]
    return {"report": report, "batches": [*map(signatures.index, signatures)]}


@torch.no_grad()
def main(folder, results, rank, port, given):
    apply_plugin_hooks()
    from sglang.multimodal_gen.runtime.layers import usp
    from sglang.multimodal_gen.runtime.managers.gpu_worker import GPUWorker
    from sglang.multimodal_gen.runtime.pipelines_core.stages.denoising import DenoisingStage
    from sglang.multimodal_gen.runtime.server_args import ServerArgs, set_global_server_args

    # The stages run outside their pipeline, which would move the models between devices.
    DenoisingStage._manage_dit_use_site = lambda *_: None
    # The exchange of heads takes its plain PyTorch path, since SGLang's kernels are not installed.
    usp._can_use_packed_qkv_a2a_4d = lambda *_, **__: False
    usp.current_platform = mock.Mock(wraps=usp.current_platform, is_cpu=lambda: False)
    costs.SHORTEST, cheap = 0, REFERENCE.costs(128)._replace(per_key=1)
    REFERENCE.costs = lambda _: cheap
    exact = {
        "dit_precision": "fp32",
        "text_encoder_precisions": ("fp32",),
        "disable_autocast": True,
    }
    splits_guidance = given.pop("splits_guidance", False)
    server_args = ServerArgs.from_kwargs(model_path=folder, **exact, **given)
    if splits_guidance:  # which SGLang's checks allow on GPUs only
        server_args.num_gpus = server_args.cfg_parallel_degree = 2
        server_args.enable_cfg_parallel = True
    set_global_server_args(server_args)
    worker, found = GPUWorker(rank, rank, port, server_args), {}
    if server_args.num_gpus == 1:
        found["other paths"] = other_paths(worker, server_args)
    for family in (wan, h3, ltx2):
        model, generate = family(worker, server_args)
        own = {name: measured(model, generate, settings) for name, settings in CASES.items()}
        try:
            measured(model, generate, CASES["whole policy"], fails=True)
        except InterruptedError:
            for name in ("plain", "whole policy"):
                own[f"{name} after a failure"] = measured(model, generate, CASES[name])
        if family is ltx2:
            guided = functools.partial(
                generate, ltx2_phase="stage1", ltx2_stage1_guider_params=LTX2_GUIDANCE
            )
            for name in ("plain", "exact", "whole policy"):
                own[f"{name} with skip-layer guidance"] = measured(model, guided, CASES[name])
        found[family.__name__] = own
        torch.save(found, f"{results}/{rank}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(json.loads, sys.argv[3:]))
