"""`foveate.apply`, and the handle that it returns."""

import dataclasses
from typing import Any, Self

import torch

from foveate.sparsity.config import Config
from foveate.sparsity.report import Report


def apply(model: Any, config: Config | None = None, **settings: Any) -> "Handle":
    """Make a diffusers pipeline or transformer use Foveate's attention, in place.

    Args:
        model: a Wan pipeline or a `WanTransformer3DModel`.
        config: the settings. Keywords are fields of `Config`, and override it.

    Applying again replaces the earlier settings.
    """
    # Imported here because `import foveate` must load neither diffusers nor the compiler.
    from foveate.models import wan

    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config must be a foveate.Config, not {type(config).__name__}")
    known = [field.name for field in dataclasses.fields(Config)]
    if unknown := sorted(set(settings) - set(known)):
        raise TypeError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(known)}")
    config = dataclasses.replace(config or Config(), **settings)

    pipeline = None if isinstance(model, torch.nn.Module) else model
    found = {"": model}
    if pipeline is not None:
        found = {
            f"{name}.": getattr(model, name, None) for name in ("transformer", "transformer_2")
        }
    # torch.compile wraps a module, and keeps it as _orig_mod.
    transformers = {name: getattr(t, "_orig_mod", t) for name, t in found.items() if t is not None}
    for transformer in transformers.values() or [model]:
        if not isinstance(transformer, wan.TRANSFORMER):
            raise TypeError(
                f"Foveate supports {wan.TRANSFORMER.__name__} and its pipelines, not "
                f"{type(transformer).__name__}; foveate.attention works in any model"
            )
    earlier = set()
    for transformer in transformers.values():
        for name, attn in wan.self_attentions(transformer).items():
            if isinstance(attn.processor, wan.Processor):
                earlier.add(attn.processor.handle)
            else:
                wan.check_replaceable(name, attn.processor)
    for handle in earlier:
        handle.remove()
    return Handle(config, wan, transformers, pipeline)


class Handle:
    """Foveate's hold on a model. As a context manager, it is removed on leaving."""

    def __init__(
        self, config: Config, adapter: Any, transformers: dict[str, Any], pipeline: Any
    ) -> None:
        from foveate.models.patch import Patch

        self._config = config
        self._patches = [
            Patch(self, adapter, prefix, transformer, pipeline)
            for prefix, transformer in transformers.items()
        ]

    @property
    def config(self) -> Config:
        return self._config

    def report(self) -> Report:
        """What has run since `apply`: sparse and dense calls, shares of keys, measured errors."""
        dispatchers = [patch.dispatcher for patch in self._patches]
        blocks = tuple(tally.report() for each in dispatchers for tally in each.tallies)
        return Report(blocks, tuple(sorted(set().union(*(each.backends for each in dispatchers)))))

    def remove(self) -> None:
        """Leave the model as it was. Calling it again does nothing."""
        for patch in self._patches:
            patch.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
