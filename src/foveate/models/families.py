"""The models that `apply` knows, each through one adapter."""

from types import ModuleType
from typing import Any

from torch import nn

from foveate.models import hunyuan, wan
from foveate.models.patch import Patch
from foveate.models.standin import VideoAttention
from foveate.models.standin_patch import StandInPatch

ADAPTERS = (wan, hunyuan)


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


def transformer_config(name: str) -> tuple[ModuleType, dict[str, Any]]:
    """The adapter for the transformer in a folder or on the hub, and its configuration."""
    config = wan.TRANSFORMER.load_config(name, subfolder="transformer")
    for adapter in ADAPTERS:
        if config.get("_class_name") == adapter.TRANSFORMER.__name__:
            return adapter, config
    raise ValueError(_unsupported(str(config.get("_class_name"))))


def _unsupported(kind: str) -> str:
    return (
        f"Foveate supports {', '.join(a.TRANSFORMER.__name__ for a in ADAPTERS)} and their "
        f"pipelines, not {kind}; docs/models.md says how to add a model"
    )
