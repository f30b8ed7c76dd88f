"""`foveate.apply`: finds the models in what it is given, and connects them to the runtime."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from weakref import WeakKeyDictionary, ref

from torch import nn

from foveate.integrations.video_attention import VideoAttention
from foveate.policy.config import Config, changed
from foveate.runtime.handle import Handle
from foveate.runtime.runner import Runner, Variant
from foveate.runtime.workload import Model

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

_HANDLES: WeakKeyDictionary[nn.Module, ref[Handle]] = WeakKeyDictionary()


class Integration(Protocol):
    """Connects one `module` to the runtime."""

    module: nn.Module
    model: Model

    def attached(self, runner: Runner) -> AbstractContextManager[None]: ...


def apply(
    model: object,
    config: Config | str | os.PathLike[str] | None = None,
    *,
    group: "ProcessGroup | DeviceMesh | None" = None,
    **settings: object,
) -> Handle:
    """Make a diffusers pipeline or transformer faster, in place.

    Args:
        model: a supported pipeline, its transformer, or a model with a `VideoAttention`.
        config: the settings, or a folder from `Handle.save` or from training, whose predictors are
            loaded too. Keywords are fields of `Config`, and override it.
        group: a process group, or a DeviceMesh of one dimension, over which each video's tokens
            are divided. Every rank passes the whole input, and gets the whole output.

    Applying again replaces the earlier settings.
    """
    if isinstance(config, (str, os.PathLike)):
        from foveate.runtime import stored  # which needs safetensors

        folder = Path(config)
        return attach(model, changed(stored.read_config(folder), **settings), group, folder)
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config must be a foveate.Config or a folder, not {type(config).__name__}")
    return attach(model, changed(config or Config(), **settings), group)


def attach(
    model: object,
    config: Config,
    group: "ProcessGroup | DeviceMesh | None" = None,
    *folders: Path,
    variant: Variant | None = None,
) -> Handle:
    """`apply`, with the states that are stored in `folders`."""
    parts = {"": model}
    if not isinstance(model, nn.Module):
        named = {
            f"{name}.": getattr(model, name, None) for name in ("transformer", "transformer_2")
        }
        parts = {prefix: part for prefix, part in named.items() if part is not None} or parts
    found = {
        # By their prefix in the state, which is the same with a pipeline and without one.
        prefix.removeprefix("transformer."): _integration(part, prefix, config, group is not None)
        for prefix, part in parts.items()
    }
    modules = [each.module for each in found.values()]
    weights = sum(w.numel() * w.itemsize for module in modules for w in module.parameters())
    models = {prefix: each.model for prefix, each in found.items()}
    handle = Handle(config, variant or Variant(), models, weights, group)
    for folder in folders:
        handle._load_stored(folder)
    for part in (each for module in modules for each in module.modules()):
        if part in _HANDLES and (earlier := _HANDLES.pop(part)()):
            earlier.remove()
    for prefix, each in found.items():
        handle._hold(each.attached(handle._runners[prefix]))
        _HANDLES[getattr(each, "attention", each.module)] = ref(handle)
    return handle


def _integration(model: object, prefix: str, config: Config, divided: bool) -> Integration:
    # Without the wrappers of torch.compile and DistributedDataParallel.
    while hasattr(model, "_orig_mod") or isinstance(model, nn.parallel.DistributedDataParallel):
        model = getattr(model, "_orig_mod", None) or vars(model)["_modules"]["module"]
    modules = model.modules() if isinstance(model, nn.Module) else ()
    own = [module for module in modules if isinstance(module, VideoAttention)]
    if len(own) > 1:
        raise ValueError(f"the model has {len(own)} VideoAttention modules; apply to each one")
    if own and isinstance(model, nn.Module):
        if config.split_guidance:
            raise ValueError("split_guidance is for diffusers models; give each branch a group")
        from foveate.integrations.own_model import OwnModel  # which loads torch.compile

        return OwnModel(model, own[0], prefix)

    from foveate.integrations.specs import SPECS  # which needs diffusers
    from foveate.integrations.transformer import Transformer

    for spec in SPECS:
        if isinstance(model, spec.model_class):
            return Transformer(model, spec, prefix, divided)
    raise TypeError(
        f"Foveate supports {', '.join(spec.name for spec in SPECS)} and their pipelines, not "
        f"{type(model).__name__}; docs/models.md says how to add a model"
    )
