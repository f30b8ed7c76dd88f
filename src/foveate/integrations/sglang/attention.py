"""Sends the self-attention of SGLang's models to Foveate's layers, for one call of the model.

It takes the place of the attention backend's own method, which SGLang calls after it has exchanged
tokens for heads. So a layer sees the whole sequence, and this rank's share of the heads.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import pad

from foveate.integrations.hooks import replaced
from foveate.policy.reasons import Reason
from foveate.runtime.model import AttachedModel
from foveate.runtime.workload import ModelShape


class _Attention:
    """A `USPAttention`, whose tensors are `[batch, tokens, heads, head_dim]`."""

    def __init__(self, module: Any, model: AttachedModel, index: int) -> None:
        self.module, self.layer = module, model.add_layer(index, self._dense)
        self._heads = model.shape.heads
        self._users_call: Callable[..., Tensor]

    @staticmethod
    def backend_of(module: Any) -> Any:
        return module.backend

    @staticmethod
    def widths_of(module: Any) -> tuple[int, int]:
        """The heads of this rank before the exchange, and their size."""
        return module.num_heads, module.head_size

    def _dense(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        return self._users_call(q, k, v)

    def _takes(self, q: Tensor, k: Tensor) -> bool:
        if not (takes := q.shape == k.shape and q.shape[-2] == self._heads):
            self.layer.pass_by(Reason.NOT_SELF_ATTENTION)
        return takes

    def install(self, undo: ExitStack) -> None:
        own = self.module.attn_impl.forward

        def forward(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            self._users_call = lambda *inputs: own(*inputs, *args, **kwargs)
            return self.layer(q, k, v, None) if self._takes(q, k) else self._users_call(q, k, v)

        undo.enter_context(replaced(self.module.attn_impl, "forward", forward))
        undo.enter_context(replaced(self.module.attn_impl, "forward_into", lambda *_: False))
        if self.module.sp_attention_mode_is_auto:  # as SGLang does for its own sparse backends
            undo.enter_context(replaced(self.module, "sp_attention_mode", "ulysses"))


class _PackedAttention(_Attention):
    """MiniMax-H3's, whose tensors have no batch. Padding follows as a sequence of its own."""

    @staticmethod
    def backend_of(module: Any) -> Any:
        return module._attention_backend_enum

    @staticmethod
    def widths_of(module: Any) -> tuple[int, int]:
        return module.num_heads, module.head_dim

    def install(self, undo: ExitStack) -> None:
        own = self.module._attention_impl.forward_varlen

        def forward(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            if not self._takes(q, k):
                return own(q, k, v, **options)
            bounds = {name: options[name][:2] for name in ("cu_seqlens", "cu_seqlens_host")}

            def without_padding(*inputs: Tensor) -> Tensor:
                return own(*(x[0] for x in inputs), **options | bounds)[None]

            self._users_call = without_padding
            used = bounds["cu_seqlens_host"][1]
            out = self.layer(q[None, :used], k[None, :used], v[None, :used], None)[0]
            return pad(out, (0, 0, 0, 0, 0, len(q) - used))

        undo.enter_context(replaced(self.module._attention_impl, "forward_varlen", forward))


class Family(NamedTuple):
    """`blocks` names a model's list of blocks, and `attention` the self-attention in each."""

    blocks: str
    attention: str
    kind: type[_Attention] = _Attention

    def modules_of(self, model: nn.Module) -> dict[str, Any]:
        blocks = model.get_submodule(self.blocks).children()
        return {
            f"{self.blocks}.{number}": block.get_submodule(self.attention)
            for number, block in enumerate(blocks)
        }

    def obstacle(self, model: nn.Module, sequence_ranks: int) -> Reason | None:
        """Why the attention of this model must be left as it is."""
        for module in self.modules_of(model).values():
            is_known = type(module).__name__ in ("USPAttention", "MiniMaxH3Attention")
            if not is_known or self.kind.backend_of(module).is_sparse:
                return Reason.OTHER_ATTENTION
            if self.kind.widths_of(module)[0] % sequence_ranks:
                return Reason.NOT_SELF_ATTENTION
        return None

    def shape_of(self, model: nn.Module, sequence_ranks: int) -> ModelShape:
        """This rank's share of the model's work."""
        modules = self.modules_of(model)
        heads, head_dim = self.kind.widths_of(next(iter(modules.values())))
        weights = sum(weight.numel() for weight in model.get_submodule(self.blocks).parameters())
        return ModelShape([*modules], heads // sequence_ranks, head_dim, weights // sequence_ranks)

    def dense_kernel(self, model: nn.Module) -> str:
        """Its name for the cost model. All but Sage count as the GPU's best exact kernel."""
        backend = self.kind.backend_of(next(iter(self.modules_of(model).values())))
        return "sage" if "SAGE" in backend.name else ""


FAMILIES = {
    "WanTransformer3DModel": Family("blocks", "attn1"),
    "LTX2VideoTransformer3DModel": Family("transformer_blocks", "attn1.attn"),
    "MiniMaxH3DiTModel": Family("blocks", "attn", _PackedAttention),
}
"""By the name of SGLang's class."""


class Attentions:
    """Those of one model, for one request."""

    def __init__(self, module: nn.Module, model: AttachedModel) -> None:
        family = FAMILIES[type(module).__name__]
        modules = family.modules_of(module).values()
        self._all = [family.kind(each, model, index) for index, each in enumerate(modules)]
        self._reached: set[int] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        from sglang.multimodal_gen import envs

        with ExitStack() as undo:
            # SGLang's pipelined exchange would call attention for a few heads at a time.
            undo.enter_context(replaced(envs, "SGLANG_DIFFUSION_ULYSSES_PIPELINE_GROUPS", 0))
            for attention in self._all:
                attention.install(undo)
            yield

    def note_unreached(self, ran: set[int]) -> None:
        """After a call. A layer that has run before, and not now, was left out by the guidance."""
        self._reached |= ran
        for layer in (each.layer for each in self._all):
            if layer.index not in self._reached and layer.obstacle is None:
                layer.pass_by(Reason.OUT_OF_REACH)
