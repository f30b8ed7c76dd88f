"""What every family's attention processor shares."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from foveate.ops.attention import autocast_inputs
from foveate.parallel.exchange import Route
from foveate.sparsity.plan import Plan, run


class Processor:
    """Attends by the plan that the handle sets before each forward pass."""

    UNPLANNED = "call the transformer itself, not its forward method or one block"

    def __init__(self, handle: Any, displaced: Any = None) -> None:
        """`displaced` is the stock processor that it stands for."""
        self.handle, self.displaced = handle, displaced
        self.plan: Plan | None = None
        self.route: Route | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None = None) -> Tensor:
        """`[batch, tokens, heads, head_dim]` to `[batch, tokens, heads * head_dim]`."""
        if self.plan is None:
            raise RuntimeError(self.UNPLANNED)
        if self.route is None:
            return run(self.plan, q, k, v, key_mask).flatten(2)
        gathered = self.route.to_heads(*autocast_inputs(q, k, v))
        if key_mask is not None:
            key_mask = pad(key_mask, (gathered[0].shape[1] - q.shape[1], 0), value=True)
        return self.route.to_tokens(run(self.plan, *gathered, key_mask), q).flatten(2)


def check_replaceable(name: str, processor: Any, stock: tuple[type, ...]) -> None:
    if type(processor) not in stock:
        raise ValueError(
            f"{name} has the attention processor {type(processor).__name__}, whose work would be "
            f"lost; Foveate replaces only {stock[0].__name__}"
        )
    if getattr(processor, "_parallel_config", None) is not None:
        raise ValueError("Foveate cannot be combined with diffusers' enable_parallelism")
