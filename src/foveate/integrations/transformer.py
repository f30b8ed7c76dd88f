"""Connects a diffusers transformer, or one that is built like those, to the runtime."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from foveate.integrations import dividing
from foveate.integrations.changes import (
    ModelState,
    digest_of,
    fingerprint_of,
    replaces_attention,
    state_of,
)
from foveate.integrations.hooks import around_calls, on_output
from foveate.integrations.inference import plan_call
from foveate.integrations.intercept import Intercepted, intercepted, intercepting
from foveate.integrations.models import KnownModel
from foveate.integrations.pipeline import BranchNames, PipelineCall, label_of, running_pipeline
from foveate.integrations.projections import read_importance
from foveate.integrations.spec import (
    Arguments,
    ModelSpec,
    grid_of,
    heads_of,
    named_arguments,
    self_attentions,
)
from foveate.policy.importance import Importance
from foveate.runtime.call import LAST, ModelCall
from foveate.runtime.model import ModelInfo
from foveate.runtime.runner import PlannedCall, Runner
from foveate.runtime.workload import ModelShape

_AUDIO = "audio_hidden_states"
_UNPLANNED = "call the transformer itself, not its forward method or one block"


class Transformer:
    """It changes nothing until it is `attached`."""

    def __init__(self, model: nn.Module, spec: ModelSpec, prefix: str, divided: bool) -> None:
        self._own = not isinstance(spec, KnownModel)
        if not isinstance(spec, KnownModel):
            spec = KnownModel(name=type(model).__name__, **vars(spec))
        self.module, self.spec, self.divided = model, spec, divided
        self.attentions: dict[str, Any] = self_attentions(model, spec)
        self._signature = inspect.signature(type(model).forward)
        if spec.latents not in self._signature.parameters:
            raise ValueError(f"{spec.name} has no argument {spec.latents}; set ModelSpec.latents")
        for name, attention in self.attentions.items():
            self._check(name, getattr(attention, "processor", None))
        if len(widths := set(map(heads_of, self.attentions.values()))) > 1:
            raise ValueError(f"the self-attentions of {spec.name} differ in their heads")
        self._cuts, self._hooks = dividing.planned_cuts(model, spec.cuts), ExitStack()
        if divided:
            self._check_divisible(state_of(model))
        names = [prefix + name for name in self.attentions]
        weights = sum(w.numel() for b in spec.blocks(model).values() for w in b.parameters())
        readers = functools.partial(digest_of, model), functools.partial(fingerprint_of, model)
        shape = ModelShape(names, *widths.pop(), weights)
        self.info = ModelInfo(shape, _UNPLANNED, *readers, self._importance)
        self._branch_names = BranchNames(model)

    def _importance(self) -> Importance:
        readable, shape = set(map(id, state_of(self.module).weights)), self.info.shape

        def read(linear: nn.Module) -> Tensor | None:
            weight = getattr(linear, "weight", None)
            return weight if id(weight) in readable else None

        return read_importance(self.attentions.values(), shape.heads, shape.head_dim, read)

    def _check(self, name: str, processor: object) -> None:
        processor = processor.stock if isinstance(processor, Intercepted) else processor
        kind: type = type(processor)
        try:
            if processor is None:
                raise ValueError("a model without processors can use foveate.VideoAttention")
            if not (self._own or kind.__module__.startswith("diffusers.")):
                raise ValueError(
                    "it is not diffusers' own; pass a ModelSpec to use it all the same"
                )
            intercepting(kind)
        except ValueError as why:
            raise ValueError(f"{name} has the attention processor {kind.__name__}: {why}") from None
        if getattr(processor, "_parallel_config", None) is not None:
            raise ValueError("Foveate cannot be combined with diffusers' enable_parallelism")

    def _check_divisible(self, state: ModelState) -> None:
        why = self.spec.indivisible(self.module)
        if state.cache:
            why = f"{state.cache}, whose ranks would not agree on what to skip"
        if not (self.spec.divide or getattr(self.module, "_cp_plan", None)):
            why = f"{self.spec.name}, which has no _cp_plan"
        if why:
            raise ValueError(f"group does not support {why}")

    @contextmanager
    def attached(self, runner: Runner) -> Iterator[None]:
        self._intercept(runner)
        run = self._run_each if self.spec.unbatched else self._run
        try:
            with (
                around_calls(self.module, functools.partial(run, runner)),
                self._branch_names.installed(),
            ):
                yield
        finally:
            self._restore()

    def _intercept(self, runner: Runner) -> None:
        """Before every pass too, since fusing CogVideoX's projections replaces all processors."""
        for index, (name, attention) in enumerate(self.attentions.items()):
            if replaces_attention(attention):
                attention.processor = _stock(attention.processor)
            elif not isinstance(stock := attention.processor, Intercepted):
                self._check(name, stock)
                attention.processor = intercepted(
                    stock, runner.model, index, self.spec.pads_both_sides
                )

    def _restore(self) -> None:
        self._hooks.close()
        for attention in self.attentions.values():
            attention.processor = _stock(attention.processor)
        # What unfusing would put back.
        remembered = getattr(self.module, "original_attn_processors", None) or {}
        remembered.update({name: _stock(each) for name, each in remembered.items()})

    @functools.partial(torch.compiler.disable, recursive=False)
    def _run_each(
        self,
        runner: Runner,
        model: Callable[..., object],
        args: tuple[object, ...],
        kwargs: Arguments,
    ) -> object:
        """`_run`, for each sample of the batch in turn."""
        given = self._named(args, kwargs)
        if given is None or (count := len(given[self.spec.latents])) == 1:
            return self._run(runner, model, args, kwargs)
        outputs = [
            self._run(runner, model, (), _part(given, count, n, count)) for n in range(count)
        ]
        return tree_map(lambda *parts: torch.cat(parts), *outputs)

    @functools.partial(torch.compiler.disable, recursive=False)
    def _run(
        self,
        runner: Runner,
        model: Callable[..., object],
        args: tuple[object, ...],
        kwargs: Arguments,
    ) -> object:
        if (given := self._named(args, kwargs)) is None:
            return model(*args, **kwargs)  # which says what is wrong with the arguments
        with ExitStack() as undo:
            (planned, own, pipeline_call), output = self._begin(runner, given, undo), None
            try:
                if planned.context is not None:
                    output = model(*args, **kwargs) if own is None else model(**own)
            except torch.OutOfMemoryError:
                if not runner.give_up_cache(planned):
                    raise
            else:
                undo.close()
                return _finish(runner, planned, pipeline_call, output)
        return self._run(runner, model, args, kwargs)  # now that the traceback holds no tensors

    @torch.compiler.disable
    def _named(self, args: tuple[object, ...], kwargs: Arguments) -> Arguments | None:
        try:
            return named_arguments(self._signature, self.module, args, kwargs)
        except TypeError:
            return None

    @torch.compiler.disable
    def _begin(
        self, runner: Runner, given: Arguments, undo: ExitStack
    ) -> tuple[PlannedCall, Arguments | None, PipelineCall | None]:
        """Plan the call. On several ranks, also give this rank's arguments."""
        state = state_of(self.module)
        if self.divided:
            self._check_divisible(state)
        self._intercept(runner)
        call, request, step_is_known = self._describe(given, state), None, False
        pipeline_call, caller = (runner.may_denoise(call) and running_pipeline()) or (None, None)
        if pipeline_call is not None and caller is not None:
            request, step_is_known = pipeline_call.request, pipeline_call.begin_call(caller, call)
        label = label_of(self._branch_names.name, caller)
        label = label._replace(branches=1) if self.spec.unbatched else label
        planned = plan_call(runner, call, request, label, step_is_known)
        undo.callback(runner.leave)
        if planned.context is None or (division := planned.context.sequence.division) is None:
            return planned, None, pipeline_call
        given = dict(given)
        if planned.halves:
            given = _part(given, len(call.hidden_states), division.team, 2)
        elif planned.step is not None and planned.step.partner is not None and division.team:
            given |= cast(Arguments, planned.step.partner.conditions)
        # Anew for each pass, since a LoRA may replace the modules between passes.
        if self.spec.divide:
            for hook in self.spec.divide(self.module, given, division.shard):
                undo.enter_context(hook)
            undo.enter_context(on_output(self.module.get_submodule("proj_out"), division.whole))
        else:  # some are in the blocks, which a backward pass may run again
            self._hooks.close()
            for hook in dividing.follow(
                self._cuts, self.module, given, runner.model.passes.current
            ):
                self._hooks.enter_context(hook)
        return planned, given, pipeline_call

    def _describe(self, given: Arguments, state: ModelState) -> ModelCall:
        model, spec, text = self.module, self.spec, given.get("encoder_hidden_states")
        places = {"first": 0, "last": LAST, None: None}
        first = next(iter(self.attentions.values()))
        ours = isinstance(first.processor, Intercepted)
        halves = (w.dtype for w in first.parameters() if w.dtype in (torch.float16, torch.bfloat16))
        conditions = {
            name: x for name, x in given.items() if name not in (spec.latents, *spec.moving)
        }
        return ModelCall(
            given[spec.latents],
            grid_of(model, spec, given),
            lambda: float(spec.noise(model, given)),
            conditions,
            state.fingerprint,
            {name: x for name, x in given.items() if isinstance(x, Tensor)},
            torch.is_grad_enabled() and any(w.requires_grad for w in model.parameters()),
            switches={name: x for name, x in conditions.items() if _is_switch(x)},
            text=text.shape[1] if spec.video and isinstance(text, Tensor) else 0,
            video_start=int(spec.video(model, given))
            if callable(spec.video)
            else places[spec.video],
            audio_latents=given.get(_AUDIO) if _AUDIO in spec.moving else None,
            channel_axis=1 if callable(spec.grid) else spec.grid.index("c"),
            dtype=next(halves, None),
            other_cache=state.cache,
            may_skip=state.hooked,
            dense_kernel=first.processor.dense_kernel() if ours else "",
        )


@torch.compiler.disable
def _finish(
    runner: Runner, planned: PlannedCall, pipeline_call: PipelineCall | None, output: object
) -> object:
    output = runner.finish(planned, output)
    if pipeline_call is not None:
        pipeline_call.end_call()
    return output


def _is_switch(argument: object) -> bool:
    """Prompts and masks are tensors. Any other argument may change what the model does."""
    return argument is not None and not any(isinstance(x, Tensor) for x in tree_leaves(argument))


def _stock(processor: object) -> object:
    return processor.restored() if isinstance(processor, Intercepted) else processor


def _part(given: Arguments, batch: int, number: int, count: int) -> Arguments:
    """The arguments for one of `count` equal parts of the batch."""
    cut = (name for name, x in given.items() if isinstance(x, Tensor) and x.shape[:1] == (batch,))
    return given | {name: given[name].chunk(count)[number] for name in cut}
