"""Connects a diffusers transformer to the runtime."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from foveate.integrations.hooks import around_calls, on_output
from foveate.integrations.intercept import Intercepted, intercepted
from foveate.integrations.pipeline import loops_as_requests
from foveate.integrations.specs import TIMESTEPS, Arguments, ModelSpec
from foveate.runtime.call import Call, weights_of
from foveate.runtime.runner import Runner, Turn
from foveate.runtime.workload import Model

_STEPPED = "hidden_states", "timestep"  # the other arguments are a guidance branch's conditions
_UNPLANNED = "call the transformer itself, not its forward method or one block"


class Transformer:
    """It changes nothing until it is `attached`."""

    def __init__(self, model: ModelMixin, spec: ModelSpec, prefix: str, divided: bool) -> None:
        self.module, self.spec, self.attentions = model, spec, spec.self_attentions(model)
        if divided and (why := spec.indivisible(model)):
            raise ValueError(f"group does not support {why}")
        for name, attention in self.attentions.items():
            self._check(name, attention.processor)
        names, config = [prefix + name for name in self.attentions], model.config
        widths = config.num_attention_heads, config.attention_head_dim
        weights = sum(w.numel() for b in spec.blocks(model).values() for w in b.parameters())
        self.model = Model(names, *widths, weights, _UNPLANNED)
        self._signature = inspect.signature(spec.model_class.forward)

    def _check(self, name: str, processor: object) -> None:
        if type(processor).__name__ not in self.spec.processors:
            raise ValueError(
                f"{name} has the attention processor {type(processor).__name__}, whose work would "
                f"be lost; Foveate takes only {self.spec.processors[0]}"
            )
        if getattr(processor, "_parallel_config", None) is not None:
            raise ValueError("Foveate cannot be combined with diffusers' enable_parallelism")

    @contextmanager
    def attached(self, runner: Runner) -> Iterator[None]:
        self._intercept(runner)
        try:
            with (
                around_calls(self.module, functools.partial(self._run, runner)),
                loops_as_requests(),
            ):
                yield
        finally:
            self._restore()

    def _intercept(self, runner: Runner) -> None:
        """Before every pass too, since fusing CogVideoX's projections replaces all processors."""
        for index, (name, attention) in enumerate(self.attentions.items()):
            if not isinstance(stock := attention.processor, Intercepted):
                self._check(name, stock)
                attention.processor = intercepted(stock, runner, index)

    def _restore(self) -> None:
        def stock(processor: object) -> object:
            return processor.restored() if isinstance(processor, Intercepted) else processor

        for attention in self.attentions.values():
            attention.processor = stock(attention.processor)
        # What unfusing would put back.
        remembered = getattr(self.module, "original_attn_processors", None) or {}
        remembered.update({name: stock(each) for name, each in remembered.items()})

    @functools.partial(torch.compiler.disable, recursive=False)
    def _run(
        self,
        runner: Runner,
        model: Callable[..., object],
        args: tuple[object, ...],
        kwargs: Arguments,
    ) -> object:
        with ExitStack() as undo:
            if (begun := self._begin(runner, args, kwargs, undo)) is None:
                return model(*args, **kwargs)  # which says what is wrong with the arguments
            turn, call, own = begun
            output = None
            if turn.running is not None:
                output = model(*args, **kwargs) if own is None else model(**own)
        return _finish(runner, turn, call, output)

    @torch.compiler.disable
    def _begin(
        self, runner: Runner, args: tuple[object, ...], kwargs: Arguments, undo: ExitStack
    ) -> tuple[Turn, Call, Arguments | None] | None:
        """Plan the call. On several ranks, also give this rank's arguments."""
        try:
            _, *named = self._signature.bind(self.module, *args, **kwargs).arguments.items()
        except TypeError:
            return None
        turn = runner.begin(call := self._describe(given := dict(named)))
        undo.callback(runner.leave)
        if turn.running is None:
            return turn, call, None
        self._intercept(runner)
        if (division := turn.running.division) is None:
            return turn, call, None
        if turn.halves:
            rows = len(call.latents)
            cut = (n for n, x in call.inputs.items() if x.shape[:1] == (rows,))
            given |= {name: given[name].chunk(2)[division.team] for name in cut}
        elif turn.partner is not None and division.team:
            given |= cast(Arguments, turn.partner.conditions)
        # For one pass, since a LoRA may replace these modules between passes.
        for hook in self.spec.divide(self.module, given, division.shard):
            undo.enter_context(hook)
        undo.enter_context(on_output(self.module.proj_out, division.whole))
        return turn, call, given

    def _describe(self, given: Arguments) -> Call:
        latents, timestep, spec = given["hidden_states"], given["timestep"], self.spec
        return Call(
            latents,
            spec.grid(self.module, latents),
            lambda: float(torch.as_tensor(timestep).max()) / TIMESTEPS,
            {name: x for name, x in given.items() if name not in _STEPPED},
            functools.partial(weights_of, self.module),
            {name: x for name, x in given.items() if isinstance(x, Tensor)},
            torch.is_grad_enabled() and _learns(self.module),
            given["encoder_hidden_states"].shape[1] * spec.joint,
            spec.text_first,
        )


_finish = torch.compiler.disable(Runner.finish)


def _learns(model: nn.Module) -> bool:
    return any(weight.requires_grad for weight in model.parameters())
