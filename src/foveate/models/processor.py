"""What every family's attention processor shares."""

from typing import Any

from torch import Tensor

from foveate.sparsity.plan import Plan, run


class Processor:
    """Attends by the plan that the handle sets before each forward pass."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.plan: Plan | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None = None) -> Tensor:
        """`[batch, tokens, heads, head_dim]` to `[batch, tokens, heads * head_dim]`."""
        if self.plan is None:
            raise RuntimeError("call the transformer itself, not its forward method or one block")
        return run(self.plan, q, k, v, key_mask).flatten(2)


def check_replaceable(name: str, processor: Any, stock: type) -> None:
    if type(processor) is not stock:
        raise ValueError(
            f"{name} has the attention processor {type(processor).__name__}, whose work would be "
            f"lost; Foveate replaces only {stock.__name__}"
        )
    if getattr(processor, "_parallel_config", None) is not None:
        raise ValueError("Foveate cannot be combined with diffusers' enable_parallelism")
