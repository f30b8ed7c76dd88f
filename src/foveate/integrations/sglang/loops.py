"""Finds the steps and the model calls in SGLang's denoising loops. Each family has its own."""

import functools
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from foveate.integrations.hooks import replaced
from foveate.integrations.schedulers import sigmas_and_timesteps
from foveate.integrations.sglang.generation import Generation, Loop, model_call
from foveate.integrations.sglang.options import config_of
from foveate.integrations.sglang.ranks import Ranks
from foveate.policy.reasons import Reason
from foveate.runtime.call import CallLabel, ModelCall

_ONE_WINDOW = 0


class _Wan:
    """It predicts by `_predict_noise_with_cfg`, which calls `_predict_noise` for each branch."""

    def __init__(self, stage: Any, context: Any, batch: Any, server_args: Any) -> None:
        ranks, guided = Ranks(), bool(batch.do_classifier_free_guidance)
        self._stage, self._batch, self._context = stage, batch, context
        self._splits_guidance = guided and ranks.guidance > 1
        self._sigmas, self._scale = sigmas_and_timesteps(context.scheduler)[0], 1.0
        divided = Reason.LATENTS_DIVIDED if getattr(batch, "did_sp_shard_latents", False) else None
        unknown_layout = divided or ranks.guidance > (2 if guided else 1)
        self.loop = Loop(
            stage,
            batch,
            server_args,
            [*filter(None, [stage.transformer, stage.transformer_2])],
            self._call(context.latents),
            self._sigmas,
            type(context.scheduler).__name__,
            guided,
            forecast_obstacle=divided,
            attention_obstacle=Reason.SEVERAL_GPUS if unknown_layout else None,
        )

    def _call(self, x: Tensor, **fields: Any) -> ModelCall:
        patch = self._stage.transformer.patch_size
        grid = [side // size for side, size in zip(x.shape[2:], patch, strict=True)]
        return model_call(x, grid, dtype=self._context.target_dtype, **fields)

    def replacements(self, generation: Generation) -> dict[str, Callable[..., Any]]:
        predict_guided, predict = self._stage._predict_noise_with_cfg, self._stage._predict_noise

        def step(**given: Any) -> Tensor:
            sigma = self._sigmas[given["timestep_index"]]
            self._scale = float(given["current_guidance_scale"] or 1)
            conditions = id(given["current_model"]), self._scale
            return generation.request.step(
                sigma, given["latents"], lambda *_: predict_guided(**given), conditions=conditions
            )

        def call_model(**given: Any) -> Tensor:
            x, is_split = given["latent_model_input"], self._splits_guidance
            split = generation.ranks.split_guidance(self._scale) if is_split else None
            branches = len(x) // len(self._context.latents)
            label = CallLabel(self._batch.is_cfg_negative, _ONE_WINDOW, branches)
            call, model = self._call(x, split_guidance=split), given["current_model"]
            return generation.call_model(model, call, label, lambda: predict(**given))

        return {"_predict_noise_with_cfg": step, "_predict_noise": call_model}


class _Ltx2:
    """LTX-2 guides and samples in one function, so the change of the latents is forecast."""

    def __init__(self, stage: Any, context: Any, batch: Any, server_args: Any) -> None:
        self._stage, self._context, ranks = stage, context, Ranks()
        self._sigmas = context.sigmas_host.tolist()
        is_divided = getattr(batch, "did_sp_shard_latents", False)
        frames = context.latent_num_frames_for_model * (ranks.sequence if is_divided else 1)
        self._grid = frames, context.latent_height, context.latent_width
        self._calls = itertools.count()
        guided = batch.do_classifier_free_guidance and context.stage != "stage2"
        self.loop = Loop(
            stage,
            batch,
            server_args,
            [stage.transformer],
            model_call(context.latents, self._grid, dtype=context.target_dtype),
            self._sigmas,
            stage.sampler_name,
            bool(guided),
            stochastic=True if stage.sampler_name == "res2s" else None,
            forecast_obstacle=Reason.LATENTS_DIVIDED if is_divided else None,
            attention_obstacle=Reason.SEVERAL_GPUS if ranks.guidance > 1 else None,
        )

    def replacements(self, generation: Generation) -> dict[str, Callable[..., Any]]:
        take_step, call = self._stage._run_denoising_step, self._stage._ltx2_call_current_model

        def call_model(context: Any, step: Any, given: dict[str, Any]) -> Any:
            x, number = given["hidden_states"], next(self._calls)
            # Calls for skip-layer or modality guidance attend differently, so they share nothing.
            switches = [repr(given[name]) for name in given if "skip" in name or "perturb" in name]
            switches += [name for name in given if "disable" in name and given[name]]
            described = model_call(x, self._grid, switches=switches, video_start=0)
            label = CallLabel(number, _ONE_WINDOW, max(1, len(x) // len(context.latents)))
            run = functools.partial(call, context, step, given)
            return generation.call_model(step.current_model, described, label, run)

        return {
            "_run_denoising_step": functools.partial(self._step, generation, take_step),
            "_ltx2_call_current_model": call_model,
        }

    def _step(
        self, generation: Generation, take_step: Any, context: Any, step: Any, *rest: Any
    ) -> None:
        sigma, following = self._sigmas[step.step_index : step.step_index + 2]
        before, velocities = [context.latents, context.audio_latents], list[Tensor]()

        self._calls = itertools.count()

        def predict(*_: object) -> list[Tensor]:
            if not self.loop.stochastic:  # rounding would hide most of a short step
                context.latents, context.audio_latents = (x.float() for x in before)
            for scheduler in (context.scheduler, context.audio_scheduler):
                scheduler._step_index = step.step_index  # they have not seen the forecast steps
            take_step(context, step, *rest)
            pairs = zip((context.latents, context.audio_latents), before, strict=True)
            velocities.extend((after - x) / (following - sigma) for after, x in pairs)
            return velocities

        answer = generation.request.step(sigma, before, predict)
        if answer is not velocities:
            context.latents, context.audio_latents = (
                x + (following - sigma) * velocity
                for x, velocity in zip(before, answer, strict=True)
            )


# By the classes of the stage and of its transformer.
_LOOPS: dict[tuple[str, str], type[_Wan | _Ltx2]] = {
    ("DenoisingStage", "WanTransformer3DModel"): _Wan,
    ("LTX2AVDenoisingStage", "LTX2VideoTransformer3DModel"): _Ltx2,
    ("LTX2RefinementStage", "LTX2VideoTransformer3DModel"): _Ltx2,
}


def around_shared_loop(
    run: Callable[..., Any], stage: Any, context: Any, batch: Any, server_args: Any, **options: Any
) -> Any:
    """Wraps the loop that most of SGLang's models share."""
    kind = _LOOPS.get((type(stage).__name__, type(stage.transformer).__name__))
    with ExitStack() as undo:
        if kind and (config := config_of(batch)) and not batch.rollout:
            family = kind(stage, context, batch, server_args)
            generation = Generation(family.loop, config)
            undo.enter_context(generation.opened())
            for name, method in family.replacements(generation).items():
                undo.enter_context(replaced(stage, name, method))
        return run(stage, context, batch, server_args, **options)


def around_h3_loop(run: Callable[..., Any], **given: Any) -> Any:
    """Wraps MiniMax-H3's loop, whose `model_forward` is a method of its stage with the request."""
    forward, model, rows = given.get("model_forward"), given["model"], given["positive"]
    if not isinstance(forward, functools.partial) or given.get("rollout_ctx") is not None:
        return run(**given)
    stage, batch = forward.func.__self__, forward.keywords["batch"]  # type: ignore[attr-defined]
    sequence = rows.static_kwargs["packed_seq_params"]
    config = config_of(batch)
    if not (config and sequence["video_spans"] and type(model).__name__ == "MiniMaxH3DiTModel"):
        return run(**given)

    *_, target = sequence["video_spans"]  # which follows any reference videos
    others = sequence["cu_seqlens_q_host"][1] - len(rows.img_target_seq_idx)

    def describe(latents: Tensor) -> ModelCall:
        place = {"text": others, "video_start": target["start"]}
        return model_call(latents, target["latent_shape"], dtype=torch.bfloat16, **place)

    sigmas, is_stochastic = given["sigmas_video"], given.get("renoise_generator") is not None
    model._resolve_attention_backend_once()
    loop = Loop(
        stage,
        batch,
        stage.server_args,
        [model],
        describe(rows.x_buffer),
        sigmas,
        "MiniMax-H3's sampler",
        guided=False,
        stochastic=is_stochastic,
    )
    generation = Generation(loop, config)

    def step(_: Any, inputs: dict[str, Any], number: int) -> tuple[Tensor, Tensor]:
        """The model predicts the opposite of a velocity, and predicts for reference audio too."""
        video = inputs["x"][:, rows.img_target_seq_idx]
        audio = inputs["audio_x"][:, rows.audio_target_seq_idx]

        def predict(*_: object) -> list[Tensor]:
            label = CallLabel(None, _ONE_WINDOW, 1)
            run_model = functools.partial(forward, model, inputs, number)
            of_video, of_audio = generation.call_model(model, describe(video), label, run_model)
            return [-of_video[None], -of_audio[None, rows.audio_target_slice]][: len(latents)]

        latents = [video, audio] if audio.numel() else [video]
        of_video, of_audio, *_ = *generation.request.step(sigmas[number], latents, predict), audio
        references = of_audio.new_zeros(rows.audio_target_start, of_audio.shape[2])
        return -of_video[0], torch.cat([references, -of_audio[0]])

    with generation.opened():
        return run(**given | {"model_forward": step})
