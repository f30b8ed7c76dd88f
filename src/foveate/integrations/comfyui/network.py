"""Plans each call of a ComfyUI network, and answers its attention calls."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from foveate.integrations.comfyui.families import Family, grid_of
from foveate.integrations.inference import plan_call
from foveate.integrations.spec import Arguments
from foveate.policy.reasons import Reason
from foveate.runtime.call import ModelCall
from foveate.runtime.operators import Layer
from foveate.runtime.runner import Runner

OVERRIDE = "optimized_attention_override"

_HIDDEN = -1e4  # what is added to the logit of a masked key, at most
_NOT_CONDITIONS = "x", "timestep", "control", "transformer_options"


class Network:
    """One request's hold on a model. `base` is ComfyUI's wrapper around the network."""

    def __init__(self, base: Any, family: Family, runner: Runner) -> None:
        self.base, self.family, self.runner = base, family, runner
        self.layers = [
            runner.model.add_layer(n, self._dense) for n in range(len(runner.model.shape.names))
        ]
        self._signature = inspect.signature(type(base.diffusion_model).forward)
        self._next: Layer | None = None
        self._attention: Callable[..., Tensor] | None = None
        self._mask: tuple[Tensor, Tensor | None] | None = None
        self._tokens = 0

    @torch.compiler.disable
    def enter(self, index: int, *_: object) -> None:
        """The next attention call is the layer `index`."""
        self._next = self.layers[index]

    def leave(self) -> None:
        self._next = self._attention = self._mask = None

    @torch.compiler.disable(recursive=False)
    def run(self, executor: Any, *args: Any, **kwargs: Any) -> object:
        """Wraps a call of the network."""
        bound = self._signature.bind(None, *args, **kwargs)
        options = bound.arguments["transformer_options"]
        call = self._describe({**bound.arguments, **bound.arguments.get("kwargs", {})}, options)
        attend = functools.partial(self._attend, options.get(OVERRIDE))
        own = {**options, OVERRIDE: attend}
        planned, output, self._tokens = plan_call(self.runner, call), None, math.prod(call.grid)
        try:
            if planned.context is not None:
                named = {name: own if x is options else x for name, x in kwargs.items()}
                output = executor(*(own if x is options else x for x in args), **named)
        finally:
            self.runner.leave()
            self.leave()
        return self.runner.finish(planned, output)

    @torch.compiler.disable
    def _describe(self, given: Arguments, options: Mapping[str, Any]) -> ModelCall:
        from comfy.ldm.modules.attention import optimized_attention

        model, patcher = self.base.diffusion_model, self.base.current_patcher
        conditions = {n: x for n, x in given.items() if n not in (*_NOT_CONDITIONS, "kwargs")}
        window = getattr(options.get("context_window"), "index_list", None)
        replaced = options.get("patches_replace", {}).get("dit", {})
        conditions["options"] = repr([options.get("uuids"), window, list(replaced)])
        # LoRAs that are hooked to a condition change their strength by keyframes.
        hooks = getattr(patcher.current_hooks, "hooks", ())
        grid = grid_of(model, given["x"])
        return ModelCall(
            given["x"],
            grid,
            lambda: float(options["sigmas"].max()),
            conditions,
            lambda: (patcher.patches_uuid, [hook.strength for hook in hooks]),
            {},
            trains=False,
            video_start=self.family.start(model, given, grid),
            other_cache="EasyCache" if "easycache" in options else None,
            may_skip=True,
            dense_kernel=optimized_attention.__name__,
        )

    @torch.compiler.disable
    def _attend(
        self,
        override: Callable[..., Tensor] | None,
        function: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Stands in for every attention call. `override` is one that another node has set."""
        attention = function if override is None else functools.partial(override, function)
        (layer, self._next), by_head = (self._next, None), kwargs.get("skip_reshape", False)
        if layer is not None:
            inputs = [
                x.transpose(1, 2) if by_head else x.unflatten(2, (heads, -1)) for x in (q, k, v)
            ]
            key_mask = None if mask is None else self._key_mask(mask)
            if mask is not None and key_mask is None:
                layer.pass_by(Reason.MASK_NOT_OF_KEYS)
            elif q.shape != k.shape or inputs[0].shape[1] < self._tokens or "scale" in kwargs:
                layer.pass_by(Reason.NOT_SELF_ATTENTION)
            else:
                shapes = {"skip_reshape": True, "skip_output_reshape": False}
                self._attention = functools.partial(attention, **kwargs | shapes)
                out = layer(inputs[0], inputs[1], inputs[2], key_mask)
                return out.transpose(1, 2) if kwargs.get("skip_output_reshape") else out.flatten(2)
        return attention(q, k, v, heads, mask, *args, **kwargs)

    def _key_mask(self, mask: Tensor) -> Tensor | None:
        """Bool `[batch, keys]`, if `mask` only hides keys. All layers are given the same one."""
        if self._mask is None or self._mask[0] is not mask:
            shown = mask if mask.dtype == torch.bool else mask == 0
            of_keys = mask.ndim > 2 and mask.numel() == len(mask) * mask.shape[-1]
            plain = of_keys and (shown is mask or bool((shown | (mask <= _HIDDEN)).all()))
            self._mask = mask, shown.flatten(1) if plain else None
        return self._mask[1]

    def _dense(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        """By the user's attention function."""
        assert self._attention is not None
        mask = None
        if key_mask is not None:
            mask = q.new_zeros(key_mask.shape).masked_fill_(~key_mask, torch.finfo(q.dtype).min)
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        out = self._attention(*by_head, q.shape[2], None if mask is None else mask[:, None])
        return out.unflatten(2, q.shape[2:])
