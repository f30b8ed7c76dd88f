"""`foveate.apply`: finds the models in what it is given, and connects them to the runtime."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from weakref import WeakKeyDictionary, WeakSet, ref

from torch import nn

from foveate.integrations.residency import resident_bytes_of
from foveate.integrations.spec import ModelSpec
from foveate.integrations.video_attention import VideoAttention
from foveate.ops.attention import check_flag
from foveate.policy.config import Config, changed, for_generation
from foveate.runtime.calibration import Calibration, with_calibration
from foveate.runtime.handle import Handle
from foveate.runtime.model import ModelInfo, Variant
from foveate.runtime.runner import Runner, make_runners
from foveate.runtime.stats import Stats

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from foveate.distributed.group import Group
    from foveate.integrations.models import KnownModel

_HANDLES: WeakKeyDictionary[nn.Module, ref[Handle]] = WeakKeyDictionary()


class Integration(Protocol):
    """Connects one `module` to the runtime."""

    module: nn.Module
    info: ModelInfo

    def attached(self, runner: Runner) -> AbstractContextManager[None]: ...


def apply(
    model: object,
    config: Config | str | os.PathLike[str] | None = None,
    *,
    group: "ProcessGroup | DeviceMesh | None" = None,
    spec: ModelSpec | None = None,
    calibration: Calibration | str | os.PathLike[str] | None = None,
    fast_decode: bool = False,
    **settings: object,
) -> Handle:
    """Make a diffusers pipeline or transformer faster, in place.

    Args:
        model: a supported pipeline, its transformer, or a model with a `VideoAttention`.
        config: the settings, or a folder from `Handle.save` or from training, whose predictors are
            loaded too. Keywords are fields of `Config`, and override it.
        group: a process group, or a DeviceMesh of one dimension, over which each video's tokens
            are divided. Every rank passes the whole input, and gets the whole output.
        spec: describes a transformer that Foveate does not know.
        calibration: what `calibrate` gave, or its file. It sets `tolerance`, unless a keyword does.
        fast_decode: also run a pipeline's Wan VAE in 16 bits with fused kernels when it decodes.
            With a `group`, the ranks then share its tiles.

    Applying again replaces the earlier settings.
    """
    folders = []
    if isinstance(config, (str, os.PathLike)):
        from foveate.runtime import stored  # which needs safetensors

        folders, config = [Path(config)], stored.read_config(Path(config))
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config must be a foveate.Config or a folder, not {type(config).__name__}")
    config, variant = calibrated(config or Config(), calibration, settings, bool(folders))
    check_flag("fast_decode", fast_decode)
    vae = None
    if fast_decode:
        from foveate.integrations.decoding import vae_to_speed_up  # which needs torch.distributed

        vae = vae_to_speed_up(model)
    return attach(model, config, group, *folders, variant=variant, spec=spec, vae=vae)


def calibrated(
    config: Config,
    calibration: Calibration | str | os.PathLike[str] | None,
    settings: Mapping[str, object],
    is_stored: bool = False,
) -> tuple[Config, Variant]:
    """`config` under a calibration, if there is one, and then with the `settings`.

    Older runs store the `dispatch` of their training. They are forecast only if given a tolerance.
    """
    if is_stored and "tolerance" in settings and settings.get("reuse", config.reuse) is None:
        config = for_generation(config)
    own, prior = with_calibration(calibration, settings)
    return changed(config, **own), Variant(prior=prior)


def attach(
    model: object,
    config: Config,
    group: "ProcessGroup | DeviceMesh | Group | None" = None,
    *folders: Path,
    variant: Variant | None = None,
    spec: ModelSpec | None = None,
    vae: nn.Module | None = None,
) -> Handle:
    """`apply`, with the states that are stored in `folders`, and a `vae` that is to decode fast."""
    if spec is not None and not isinstance(spec, ModelSpec):
        raise TypeError(f"spec must be a foveate.ModelSpec, not {type(spec).__name__}")
    found = {
        # By their prefix in the state, which is the same with a pipeline and without one.
        prefix.removeprefix("transformer."): _integration(part, spec, prefix, config, group)
        for prefix, part in transformers_of(model).items()
    }
    # Weakly, so that any of a pipeline's models can be freed while another is attached.
    modules = WeakSet(each.module for each in found.values())
    parts = () if isinstance(model, nn.Module) else vars(model).values()
    others = WeakSet(x for x in parts if isinstance(x, nn.Module) and unwrapped(x) not in modules)
    resident = resident_bytes_of(modules, others)

    def make_group() -> "Group | None":
        if group is None:
            return None
        from foveate.distributed.group import Group  # which needs pydantic

        return group if isinstance(group, Group) else Group(group, config)

    models, stats, attachments = (
        {prefix: x.info for prefix, x in found.items()},
        Stats(),
        ExitStack(),
    )
    runners = make_runners(config, variant or Variant(), models, resident, stats, make_group)
    handle = Handle(config, runners, stats, attachments)
    for folder in folders:
        from foveate.runtime import stored  # which needs safetensors

        stored.load_into(handle, folder)
    for part in (each for module in modules for each in module.modules()):
        if part in _HANDLES and (earlier := _HANDLES.pop(part)()):
            earlier.remove()
    for prefix, each in found.items():
        attachments.enter_context(each.attached(runners[prefix]))
        _HANDLES[getattr(each, "attention", each.module)] = ref(handle)
    if vae is not None:
        from foveate.integrations.decoding import fast_decoding

        own = next(iter(runners.values())).model.group
        ranks = own.everyone.uncounted if own and own.everyone.count > 1 else None
        attachments.enter_context(fast_decoding(vae, ranks))
    return handle


def transformers_of(model: object) -> dict[str, nn.Module]:
    """A pipeline's, by a prefix for their blocks' names. Anything else is its own."""
    if isinstance(model, nn.Module):
        return {"": model}
    parts = sorted(getattr(model, "__dict__", {}).items())
    found = {
        f"{n}.": x for n, x in parts if n.startswith("transformer") and isinstance(x, nn.Module)
    }
    if not found:
        raise TypeError(f"{type(model).__name__} is not a pipeline with a video transformer loaded")
    return found


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of torch.compile, DistributedDataParallel and peft."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if hasattr(model, "_orig_mod"):
        return unwrapped(model.get_submodule("_orig_mod"))
    base = getattr(model, "get_base_model", None)
    return model if base is None else unwrapped(base())


def _integration(
    model: nn.Module, spec: ModelSpec | None, prefix: str, config: Config, group: object
) -> Integration:
    model = unwrapped(model)
    own = [module for module in model.modules() if isinstance(module, VideoAttention)]
    if len(own) > 1:
        raise ValueError(f"the model has {len(own)} VideoAttention modules; apply to each one")
    if own:
        if config.split_guidance:
            raise ValueError("split_guidance is for diffusers models; give each branch a group")
        from foveate.integrations.own_model import OwnModel  # which loads torch.compile

        return OwnModel(model, own[0], prefix)

    from foveate.integrations.transformer import Transformer  # which needs diffusers

    return Transformer(model, spec or known_model_of(model), prefix, group is not None)


def known_model_of(model: nn.Module) -> "KnownModel":
    """The description of one of diffusers' transformers."""
    from foveate.integrations.models import KNOWN, REFUSED  # which needs diffusers

    names = [kind.__name__ for kind in type(model).__mro__]
    if known := next((KNOWN[name] for name in names if name in KNOWN), None):
        return known
    why = next((REFUSED[name] for name in names if name in REFUSED), None)
    why = why or "Foveate does not know this class. If it is a video transformer, pass a ModelSpec"
    raise TypeError(f"Foveate does not support {names[0]}: {why}; see docs/models.md")
