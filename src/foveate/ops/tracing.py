"""When a call must go through its registered operator, which costs more than a short call does."""

import torch
from torch import Tensor


def is_traced(x: Tensor | None = None) -> bool:
    """Whether more than eager PyTorch sees the work on `x`: a compiler, a mode, or `vmap`."""
    if torch.compiler.is_compiling() or (x is not None and (type(x) is not Tensor or x.is_meta)):
        return True
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._are_functorch_transforms_active()
