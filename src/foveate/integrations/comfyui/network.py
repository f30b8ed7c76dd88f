"""Plans each call of a ComfyUI model whose attention Foveate knows."""

import dataclasses
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from foveate.integrations.comfyui.attention import Options, SelfAttention
from foveate.integrations.comfyui.families import Family, tokens_of, uncompiled
from foveate.integrations.comfyui.memory import clean_up_failed_call
from foveate.integrations.comfyui.neighbours import Neighbours
from foveate.integrations.inference import plan_call
from foveate.policy.costs import UNKNOWN_KERNEL
from foveate.policy.reasons import Reason
from foveate.runtime.call import CallLabel, ModelCall
from foveate.runtime.runner import PlannedCall, Runner

_LARGEST_DEVIATION = 0.03  # of a dense kernel from exact attention; INT8 has about 0.01
_UNNAMED_CACHE = "another node's step cache"


def streams_of(base: Any, packed: Tensor, shapes: Any = None) -> list[Tensor]:
    """The video, and then any audio. Samplers see both in one flat tensor."""
    shapes = shapes or getattr(base, "latent_shapes", None) or ()
    if len(shapes) < 2:
        return [packed]
    parts = packed.split([math.prod(shape[1:]) for shape in shapes], -1)
    return [x.reshape(len(x), *shape[1:]) for x, shape in zip(parts, shapes, strict=True)]


def describe_call(
    base: Any, family: Family, neighbours: Neighbours, x: Tensor, given: Mapping[str, Any]
) -> ModelCall:
    """A call with the latents `x` and the other arguments `given`, of which options may be one."""
    video, *audio = streams_of(base, x, given.get("latent_shapes"))
    options, patcher = given.get("transformer_options", {}), base.current_patcher
    tokens = tokens_of(uncompiled(base.diffusion_model), family, video, given)
    # Skip-layer guidance makes a call with some blocks replaced, or with their attention left out.
    replaced = sorted(map(repr, options.get("patches_replace", {}).get("dit", {})))
    switches = replaced, sorted(options.get("stg_self_attn_blocks", ()))
    # LoRAs that are hooked to a condition change their strength by keyframes.
    hooks = getattr(patcher.current_hooks, "hooks", ())
    return ModelCall(
        video,
        tokens.grid,
        lambda: float(options["sigmas"].max()),
        switches,  # the prompts are told apart by the call's label
        lambda: (patcher.patches_uuid, [(id(hook), hook.strength) for hook in hooks]),
        {},
        trains=False,
        switches=switches,
        text=tokens.others,
        video_start=tokens.video_start,
        audio_latents=next(iter(audio), None),
        dtype=base.manual_cast_dtype or base.get_dtype(),
        other_cache=neighbours.step_cache,
        may_skip=True,
        dense_kernel=neighbours.dense_kernel,
    )


class Network:
    """One request's hold on a model. `base` is ComfyUI's wrapper around the network.

    `cfg` is the guider's scale, by which the branches of a window or an area are weighted.
    """

    def __init__(
        self,
        base: Any,
        family: Family,
        modules: Mapping[str, nn.Module],
        runner: Runner,
        neighbours: Neighbours,
        cfg: float,
    ) -> None:
        self._base, self._family, self._runner, self._cfg = base, family, runner, cfg
        self._neighbours, checks = neighbours, neighbours.dense_kernel == UNKNOWN_KERNEL
        self._attentions = [
            SelfAttention(module, runner.model, index, bool(family.guides), checks)
            for index, module in enumerate(modules.values())
        ]
        self._thread: int | None = None
        self._calls: Counter[Hashable] = Counter()
        self._reached: set[int] = set()
        self._obstacle: Reason | None = None

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """A context around one guided prediction. Other calls of the model are left alone."""
        self._thread, self._calls = threading.get_ident(), Counter()
        try:
            yield
        finally:
            self._thread = None
        if self._reached and not self._calls:
            self._note_step_cache()

    def _note_step_cache(self) -> None:
        name = self._neighbours.step_cache or _UNNAMED_CACHE
        self._neighbours = self._neighbours._replace(step_cache=name)

    def apply_model(self, executor: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Wraps a call of the model, outside any compiled code and any recorded allocations."""
        if executor.class_obj is not self._base or threading.get_ident() != self._thread:
            return executor(x, *args, **kwargs)
        names = "t", "c_concat", "c_crossattn", "control", "transformer_options"
        given = dict(zip(names, args, strict=False)) | kwargs
        options = given["transformer_options"]
        call = describe_call(self._base, self._family, self._neighbours, x, given)
        call, label = self._labelled(call, options)
        while True:
            planned = plan_call(self._runner, call, said=label)
            try:
                output = self._run(planned, options, lambda: executor(x, *args, **kwargs))
                break
            except torch.OutOfMemoryError:
                if not self._free_memory(planned):
                    raise
            clean_up_failed_call()
        self._observe(planned)
        self._runner.finish(planned, streams_of(self._base, output, given.get("latent_shapes")))
        return output

    def _labelled(self, call: ModelCall, options: Options) -> tuple[ModelCall, CallLabel]:
        kinds, prompts = options.get("cond_or_uncond", [0]), tuple(options.get("uuids", ()))
        window = tuple(getattr(options.get("context_window"), "index_list", ()))
        # A batch of areas has several conditions too, but each with latents of its own.
        first, *others = call.samples[0].chunk(len(kinds))
        are_branches = len(others) + 1 == len(kinds) and all(map(first.equal, others))
        # A guider that calls a condition again has changed something, so the two share nothing.
        repeats = self._calls[prompts, window]
        self._calls[prompts, window] += 1
        plain = are_branches and not repeats and set(kinds) <= {0, 1}
        scales = tuple(1 - self._cfg if kind else self._cfg for kind in kinds) if plain else ()
        call = dataclasses.replace(call, switches=(call.switches, repeats), scales=scales)
        return call, CallLabel((prompts, repeats), window, len(kinds) if are_branches else 1)

    def _run(self, planned: PlannedCall, options: Options, model: Callable[[], Tensor]) -> Tensor:
        with ExitStack() as undo:
            undo.callback(self._runner.leave)
            for attention in self._attentions if self._obstacle is None else ():
                undo.enter_context(attention.installed(options, planned.call.tokens))
            return model()

    def _free_memory(self, planned: PlannedCall) -> bool:
        """Give up the cache, or else sparse attention. False if both are gone already."""
        if self._runner.give_up_cache(planned):
            return True
        had_attention, self._obstacle = self._obstacle is None, Reason.OUT_OF_MEMORY
        return had_attention

    def _observe(self, planned: PlannedCall) -> None:
        """See what other nodes have done to the layers of a call."""
        assert planned.context is not None
        layers = [each.layer for each in self._attentions]
        ran = {*planned.context.results, *(x.index for x in layers if x.obstacle)}
        self._reached |= ran
        for layer in layers:
            if self._obstacle or layer.index not in self._reached:
                layer.pass_by(self._obstacle or Reason.OUT_OF_REACH)
        is_first = self._calls.total() == 1 and self._obstacle is None
        if is_first and 2 * len(ran) < len(self._reached):
            self._note_step_cache()
        deviations = [each.deviation for each in self._attentions if each.deviation is not None]
        if deviations and torch.stack(deviations).max() > _LARGEST_DEVIATION:
            self._obstacle = self._obstacle or Reason.OTHER_ATTENTION
