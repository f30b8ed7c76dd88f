"""Connects a diffusers transformer, or one that is built like those, to the runtime."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from foveate.integrations import dividing
from foveate.integrations.changes import ModelState, digest_of, replaces_attention, state_of
from foveate.integrations.hooks import around_calls, on_output
from foveate.integrations.intercept import Intercepted, intercepted, intercepting
from foveate.integrations.models import KnownModel
from foveate.integrations.pipeline import loops_as_requests
from foveate.integrations.spec import Arguments, ModelSpec, grid_of, heads_of, self_attentions
from foveate.runtime.call import LAST, Call
from foveate.runtime.runner import Runner, Turn
from foveate.runtime.workload import Model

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
        self.model = Model(names, *widths.pop(), weights, _UNPLANNED)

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
            with around_calls(self.module, functools.partial(run, runner)), loops_as_requests():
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
                attention.processor = intercepted(stock, runner, index, self.spec.pads_both_sides)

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
            (turn, call, own), output = self._begin(runner, given, undo), None
            try:
                if turn.running is not None:
                    output = model(*args, **kwargs) if own is None else model(**own)
            except torch.OutOfMemoryError:
                if not runner.give_up_cache(turn):
                    raise
            else:
                undo.close()
                return _finish(runner, turn, call, output)
        return self._run(runner, model, args, kwargs)  # now that the traceback holds no tensors

    @torch.compiler.disable
    def _named(self, args: tuple[object, ...], kwargs: Arguments) -> Arguments | None:
        try:
            _, *named = self._signature.bind(self.module, *args, **kwargs).arguments.items()
        except TypeError:
            return None
        return dict(named)

    @torch.compiler.disable
    def _begin(
        self, runner: Runner, given: Arguments, undo: ExitStack
    ) -> tuple[Turn, Call, Arguments | None]:
        """Plan the call. On several ranks, also give this rank's arguments."""
        state = state_of(self.module)
        if self.divided:
            self._check_divisible(state)
        self._intercept(runner)
        turn = runner.begin(call := self._describe(given, state))
        undo.callback(runner.leave)
        if turn.running is None or (division := turn.running.division) is None:
            return turn, call, None
        given = dict(given)
        if turn.halves:
            given = _part(given, len(call.latents), division.team, 2)
        elif turn.partner is not None and division.team:
            given |= cast(Arguments, turn.partner.conditions)
        # Anew for each pass, since a LoRA may replace the modules between passes.
        if self.spec.divide:
            for hook in self.spec.divide(self.module, given, division.shard):
                undo.enter_context(hook)
            undo.enter_context(on_output(self.module.get_submodule("proj_out"), division.whole))
        else:  # some are in the blocks, which a backward pass may run again
            self._hooks.close()
            for hook in dividing.follow(self._cuts, self.module, given, runner.current):
                self._hooks.enter_context(hook)
        return turn, call, given

    def _describe(self, given: Arguments, state: ModelState) -> Call:
        model, spec, text = self.module, self.spec, given.get("encoder_hidden_states")
        places = {"first": 0, "last": LAST, None: None}
        first = next(iter(self.attentions.values()))
        ours = isinstance(first.processor, Intercepted)
        halves = (w.dtype for w in first.parameters() if w.dtype in (torch.float16, torch.bfloat16))
        return Call(
            given[spec.latents],
            grid_of(model, spec, given),
            lambda: float(spec.noise(model, given)),
            {name: x for name, x in given.items() if name not in (spec.latents, *spec.moving)},
            state.version,
            {name: x for name, x in given.items() if isinstance(x, Tensor)},
            torch.is_grad_enabled() and any(w.requires_grad for w in model.parameters()),
            text.shape[1] if spec.video and isinstance(text, Tensor) else 0,
            int(spec.video(model, given)) if callable(spec.video) else places[spec.video],
            dtype=next(halves, None),
            channels_last=str(spec.grid).endswith("c"),
            other_cache=state.cache,
            may_skip=state.hooked,
            dense_backend=first.processor.dense_backend() if ours else "",
            digest=functools.partial(digest_of, model),
        )


_finish = torch.compiler.disable(Runner.finish)


def _stock(processor: object) -> object:
    return processor.restored() if isinstance(processor, Intercepted) else processor


def _part(given: Arguments, batch: int, number: int, count: int) -> Arguments:
    """The arguments for one of `count` equal parts of the batch."""
    cut = (name for name, x in given.items() if isinstance(x, Tensor) and x.shape[:1] == (batch,))
    return given | {name: given[name].chunk(count)[number] for name in cut}
