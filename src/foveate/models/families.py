"""The models that `apply` knows, each through one adapter."""

from typing import Any

from torch import nn

from foveate.models import cogvideox, hunyuan, wan
from foveate.models.patch import Patch
from foveate.models.standin import VideoAttention
from foveate.models.standin_patch import StandInPatch

ADAPTERS = (wan, hunyuan, cogvideox)


def patch_for(handle: Any, prefix: str, model: Any, group: Any) -> Patch | StandInPatch:
    """It changes nothing until it is attached."""
    for adapter in ADAPTERS:
        if isinstance(model, adapter.TRANSFORMER):
            return Patch(handle, adapter, prefix, model, group)
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = [module for module in modules if isinstance(module, VideoAttention)]
    if len(found) > 1:
        raise ValueError(f"the model has {len(found)} VideoAttention modules; apply to each one")
    if not found:
        raise TypeError(_unsupported(type(model).__name__))
    return StandInPatch(handle, prefix, model, found[0], group)


def _unsupported(kind: str) -> str:
    return (
        f"Foveate supports {', '.join(a.TRANSFORMER.__name__ for a in ADAPTERS)} and their "
        f"pipelines, not {kind}; docs/models.md says how to add a model"
    )
