"""Sends the video's self-attention in one of ComfyUI's modules to a layer of Foveate's.

torch.compile may trace all of this but `_dense`, so all blocks run the same code, and nothing here
changes from step to step. Other modules never see Foveate's override, and attend as they always do.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.integrations.comfyui.memory import unrecorded
from foveate.integrations.comfyui.neighbours import OVERRIDE, preferred_attention
from foveate.integrations.hooks import replaced
from foveate.ops.dense import attention_of_few, logit_bias
from foveate.ops.order import spread_once
from foveate.policy.reasons import Reason
from foveate.runtime.model import AttachedModel

Attention = Callable[..., Tensor]
Options = Mapping[str, Any]

_OPTIONS = "transformer_options"
_CHECKED_QUERIES = 32


class SelfAttention:
    """Stands in for a module's `forward` during one call of the model.

    Attributes:
        has_guides: a masked call has the video's queries alone, and guides' keys after its own.
        checks_override: its dense calls are compared with exact attention.
        deviation: the relative difference that the last such check found, on the device.
    """

    def __init__(
        self, module: Any, model: AttachedModel, index: int, has_guides: bool, checks_override: bool
    ) -> None:
        self.module, self.forward, self.heads = module, module.forward, model.shape.heads
        self.has_guides, self.checks_override = has_guides, checks_override
        self.layer = model.add_layer(index, self._dense)
        self.layer.allocating = unrecorded
        self.deviation: Tensor | None = None
        self.video_tokens = 0
        self.users_call: Attention | None = None
        self._options: Options = {}
        self._thread = threading.get_ident()
        parameters = inspect.signature(self.forward).parameters
        self._takes_options = _OPTIONS in parameters or any(
            each.kind == each.VAR_KEYWORD for each in parameters.values()
        )
        self._position = [*parameters].index(_OPTIONS) if _OPTIONS in parameters else None

    @contextmanager
    def installed(self, options: Options, video_tokens: int) -> Iterator[None]:
        """`options` are the `transformer_options` of the model's call."""
        self._options, self.video_tokens = options, video_tokens
        # A method, since compiled code would tell callable objects apart.
        forward = replaced(self.module, "forward", self._forward)
        try:
            with forward if self._takes_options else nullcontext():
                yield
        finally:
            self._options, self.users_call = {}, None

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and threading.get_ident() != self._thread:
            return self.forward(*args, **kwargs)
        if self._position is not None and self._position < len(args):
            before, (options, *after) = args[: self._position], args[self._position :]
            own = {**options, OVERRIDE: _Override(self, options)}
            return self.forward(*before, own, *after, **kwargs)
        options = kwargs.pop(_OPTIONS, {})
        own = {**options, OVERRIDE: _Override(self, options)}
        return self.forward(*args, transformer_options=own, **kwargs)

    def _dense(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        """By the user's attention function."""
        queries = q[:, : self.video_tokens] if self.has_guides and key_mask is not None else q
        mask = None if key_mask is None else logit_bias(key_mask, q.dtype)[:, None]
        by_head = (x.transpose(1, 2) for x in (queries, k, v))
        attention = self.users_call or self._as_comfyui_would()
        out = attention(*by_head, self.heads, mask, skip_reshape=True, skip_output_reshape=False)
        unrecorded().__enter__()  # in case that kernel has started the recording again
        out = out.unflatten(2, q.shape[2:])
        if self.checks_override:
            rows = spread_once(q.device, _CHECKED_QUERIES, out.shape[1])
            exact = attention_of_few(q.index_select(1, rows), k, v, key_mask).float()
            self.deviation = exact.dist(out.index_select(1, rows).float()) / exact.norm()
        return out if queries is q else _padded(out, q.shape[1])

    def _as_comfyui_would(self) -> Attention:
        """For a compiled block, which cannot hand over the call that it was about to make."""
        from comfy.ldm.modules.attention import optimized_attention

        choice = getattr(self.module, "comfy_attention", None)
        preferred = {} if choice is None else {"preferred_attention": choice}
        return functools.partial(
            optimized_attention, transformer_options=self._options, **preferred
        )


def _padded(x: Tensor, tokens: int) -> Tensor:
    return pad(x, (0, 0, 0, 0, 0, tokens - x.shape[1]))


class _Override:
    """Answers the attention calls of one `forward`. The first over the whole video is the layer's.

    `options` are the module's own, with any override of the user's.
    """

    def __init__(self, attention: SelfAttention, options: Options) -> None:
        self.attention, self.options, self.is_done = attention, options, False

    def __call__(
        self,
        function: Attention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        attention, users = self.attention, self._users(function)
        kwargs[_OPTIONS] = self.options
        queries, keys, values = (
            x.transpose(1, 2) if kwargs.get("skip_reshape") else x.unflatten(2, (heads, -1))
            for x in (q, k, v)
        )
        if not self.is_done and (obstacle := self._obstacle(queries, keys, mask, kwargs)):
            attention.layer.pass_by(obstacle)
        elif not self.is_done:
            self.is_done, count = True, queries.shape[1]
            if not torch.compiler.is_compiling():
                attention.users_call = functools.partial(users, **kwargs)
            if mask is not None:
                mask = (mask if mask.dtype == torch.bool else mask.float().exp()).flatten(1)
            queries = queries if count == keys.shape[1] else _padded(queries, keys.shape[1])
            out = attention.layer(queries, keys, values, mask)[:, :count]
            return out.transpose(1, 2) if kwargs.get("skip_output_reshape") else out.flatten(2)
        return users(q, k, v, heads, mask, *args, **kwargs)

    def _users(self, function: Attention) -> Attention:
        """What would have answered the call without Foveate."""
        if OVERRIDE in self.options:
            return functools.partial(self.options[OVERRIDE], function)
        return preferred_attention(self.attention.module) or function

    def _obstacle(
        self, q: Tensor, k: Tensor, mask: Tensor | None, kwargs: Options
    ) -> Reason | None:
        attention = self.attention
        if mask is not None and (mask.ndim < 3 or mask.numel() != len(mask) * mask.shape[-1]):
            return Reason.MASK_NOT_OF_KEYS
        if kwargs.get("scale") is not None:
            return Reason.DROPOUT_OR_SCALE
        split = attention.has_guides and mask is not None
        queries = attention.video_tokens if split else k.shape[1]
        whole = q.shape[1] == queries and k.shape[1] >= attention.video_tokens
        all_heads = q.shape[2] == attention.heads and q.shape[2:] == k.shape[2:]
        return None if whole and all_heads else Reason.NOT_SELF_ATTENTION
