"""Connects one diffusers transformer to an engine."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from foveate.models import guidance
from foveate.models.engine import Call, Engine
from foveate.models.hooks import on_output, overriding
from foveate.models.processor import Processor, check_replaceable

_LORA_STATE = ("active_adapters", "merged_adapters", "disable_adapters", "scaling")


class Patch:
    """One transformer's processors and hooks."""

    def __init__(
        self, handle: Any, adapter: ModuleType, prefix: str, transformer: Any, group: Any
    ) -> None:
        self.modules = adapter.self_attentions(transformer)
        shape = transformer.config.num_attention_heads, transformer.config.attention_head_dim
        self.engine = Engine(handle.config, [prefix + name for name in self.modules], *shape, group)
        self.handle, self.adapter, self.transformer = handle, adapter, transformer
        self._signature = inspect.signature(adapter.TRANSFORMER.forward)
        self._attached, self._in_pass = ExitStack(), ExitStack()
        self._guesses: guidance.Guesses | None = None
        self._halves: str | None = None  # what this pass was cut into
        if group is not None:
            adapter.check_divisible(transformer)
        for name, attn in self.modules.items():
            if not isinstance(attn.processor, Processor):
                check_replaceable(name, attn.processor, adapter.STOCK_PROCESSORS)

    def earlier(self) -> set[Any]:
        """The handles that hold this model already."""
        found = (attn.processor for attn in self.modules.values())
        return {each.handle for each in found if isinstance(each, Processor)}

    def _take_over(self) -> None:
        """Before every pass too, since fusing CogVideoX's projections replaces all processors."""
        for name, attn in self.modules.items():
            if not isinstance(attn.processor, Processor):
                check_replaceable(name, attn.processor, self.adapter.STOCK_PROCESSORS)
                attn.set_processor(self.adapter.Processor(self.handle, attn.processor))
        self.engine.processors = [attn.processor for attn in self.modules.values()]

    def _give_back(self) -> None:
        def stock(processor: Any) -> Any:
            return processor.displaced if isinstance(processor, Processor) else processor

        for attn in self.modules.values():
            attn.set_processor(stock(attn.processor))
        # What unfusing would put back.
        remembered = getattr(self.transformer, "original_attn_processors", None) or {}
        remembered.update({name: stock(each) for name, each in remembered.items()})

    def attach(self) -> None:
        self._take_over()
        self._attached.callback(self._give_back)
        hook = self._attached.enter_context
        hook(self.transformer.register_forward_pre_hook(self._before, with_kwargs=True))
        hook(self.transformer.register_forward_hook(self._after))

    def remove(self) -> None:
        self._in_pass.close()
        self._attached.close()

    @contextmanager
    def request(self, steps: int | None, weights: int) -> Iterator[None]:
        """The passes that make one video."""
        with ExitStack() as stack:
            stack.enter_context(self.engine.request(steps, weights))
            if self._splits_guidance:
                self._guesses = guesses = guidance.Guesses()
                stack.callback(setattr, self, "_guesses", None)
                forward = self.transformer.forward

                def answering(*args: Any, **kwargs: Any) -> Any:
                    answer, guesses.answer = guesses.answer, None
                    return forward(*args, **kwargs) if answer is None else answer

                stack.enter_context(overriding(self.transformer, "forward", answering))
            yield

    @property
    def _splits_guidance(self) -> bool:
        context = self.engine.context
        return self.engine.config.split_guidance and bool(context and context.everyone.count > 1)

    def _call(self, given: guidance.Arguments, whole: guidance.Arguments) -> Call:
        latents, weights = given["hidden_states"], self.transformer.parameters()
        return Call(
            latents,
            self.adapter.grid_of(self.transformer, latents),
            self.adapter.text_mask_of(given),
            lambda: float(torch.as_tensor(whole["timestep"]).max()) / self.adapter.TIMESTEPS,
            torch.is_grad_enabled() and any(weight.requires_grad for weight in weights),
            {name: x for name, x in whole.items() if isinstance(x, Tensor)},
            lambda: (guidance.conditions(given), self._adapters()),
            self._halves is not None,
            self.adapter.MASKS_TEXT,
        )

    def _adapters(self) -> list[Any]:
        """How the LoRAs stand, so that a change within a request starts a new cache."""
        layers = (attn.to_q for attn in self.modules.values())
        return [[getattr(x, name, None) for name in _LORA_STATE] for x in layers]

    def _own_half(self, given: guidance.Arguments) -> guidance.Arguments:
        context = self.engine.context
        if context is None or not self._splits_guidance or torch.is_grad_enabled():
            return given
        kind, halves = "batch", guidance.batch_halves(given)
        if halves is None and self._guesses is not None:
            kind, halves = "calls", self._guesses.halves(given)
        self._halves = kind if halves else None
        return dict(halves[context.half]) if halves else given

    @torch.compiler.disable
    def _before(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._in_pass.close()  # the last pass may have failed
        self._halves = None
        try:
            _, *named = self._signature.bind(transformer, *args, **kwargs).arguments.items()
        except TypeError:
            return None  # the model says what is wrong
        if self._guesses is not None and self._guesses.came_true(dict(named)):
            return None
        given = self._own_half(dict(named))
        self._take_over()
        self.handle._make_way(self)
        self.engine.begin(self._call(given, dict(named)))
        if (context := self.engine.context) is None:
            return None
        # For one pass, since a LoRA may replace these modules between passes.
        hooks = self.adapter.divide(transformer, given, context.shard)
        for hook in (*hooks, on_output(transformer.proj_out, context.whole)):
            self._in_pass.enter_context(hook)
        return (), given

    @torch.compiler.disable
    def _after(self, transformer: Any, args: tuple[Any, ...], output: Any) -> Any:
        self._in_pass.close()
        self.engine.end(output[0])
        if self._halves is None or self.engine.context is None:
            return None

        def wrapped(sample: Tensor) -> Any:
            return (sample,) if isinstance(output, tuple) else type(output)(sample=sample)

        first, second = self.engine.context.both_halves(output[0])
        if self._halves == "batch" or self._guesses is None:
            return wrapped(torch.cat([first, second]))
        self._guesses.answer = wrapped(second)
        return wrapped(first)
