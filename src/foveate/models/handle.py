"""`foveate.apply`, and the handle that it returns."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from foveate.sparsity.config import Config, changed
from foveate.sparsity.profiler import STRETCHES
from foveate.sparsity.report import Report

_STATE_VERSION = 1
_DDP = torch.nn.parallel.DistributedDataParallel


def apply(
    model: Any,
    config: Config | str | os.PathLike[str] | None = None,
    *,
    group: Any = None,
    **settings: Any,
) -> "Handle":
    """Make a diffusers pipeline or transformer use Foveate's attention, in place.

    Args:
        model: a Wan or HunyuanVideo pipeline, or its transformer.
        config: the settings, or a folder from `Handle.save` or from training, whose predictors are
            loaded too. Keywords are fields of `Config`, and override it.
        group: a process group over which each video's tokens are divided. Every rank passes the
            whole input, and gets the whole output.

    Applying again replaces the earlier settings.
    """
    # Imported here because `import foveate` must load neither diffusers nor the compiler.
    from foveate.models import hunyuan, processor, stored, wan

    folder = Path(config) if isinstance(config, (str, os.PathLike)) else None
    base = config if folder is None else stored.read_config(folder)
    if base is not None and not isinstance(base, Config):
        raise TypeError(f"config must be a foveate.Config or a folder, not {type(base).__name__}")
    config = changed(base or Config(), **settings)

    pipeline = None if isinstance(model, torch.nn.Module) else model
    found = {"": model}
    if pipeline is not None:
        found = {
            f"{name}.": getattr(model, name, None) for name in ("transformer", "transformer_2")
        }
    transformers = {name: _unwrapped(t) for name, t in found.items() if t is not None}
    adapters = {}
    for prefix, transformer in transformers.items() or [("", model)]:
        adapter = next((a for a in (wan, hunyuan) if isinstance(transformer, a.TRANSFORMER)), None)
        if adapter is None:
            raise TypeError(
                f"Foveate supports {wan.TRANSFORMER.__name__}, {hunyuan.TRANSFORMER.__name__} and "
                f"their pipelines, not {type(transformer).__name__}; foveate.attention works in "
                "any model"
            )
        adapters[prefix] = adapter
    earlier = set()
    for prefix, adapter in adapters.items():
        for name, attn in adapter.self_attentions(transformers[prefix]).items():
            if isinstance(attn.processor, processor.Processor):
                earlier.add(attn.processor.handle)
            else:
                processor.check_replaceable(name, attn.processor, adapter.STOCK_PROCESSOR)
    handle = Handle(config, adapters, transformers, pipeline, group)
    if folder is not None and base is not None and base.selector == config.selector:
        try:
            handle.load_state_dict(stored.read_state(folder))
        except ValueError as error:
            raise ValueError(f"{folder / stored.NAME}: {error}") from None
    for other in earlier:
        other.remove()
    for patch in handle._patches.values():
        patch.attach()
    return handle


def _unwrapped(module: Any) -> Any:
    """Without the wrappers of torch.compile and DistributedDataParallel."""
    while hasattr(module, "_orig_mod") or isinstance(module, _DDP):
        module = module.module if isinstance(module, _DDP) else module._orig_mod
    return module


class Handle:
    """Foveate's hold on a model. As a context manager, it is removed on leaving."""

    def __init__(
        self,
        config: Config,
        adapters: dict[str, Any],
        transformers: dict[str, Any],
        pipeline: Any,
        group: Any,
    ) -> None:
        from foveate.models.patch import Patch

        self._config = config
        # By their prefix in the state, which is the same with a pipeline and without one.
        self._patches: dict[str, Patch] = {
            prefix.removeprefix("transformer."): Patch(
                self, adapters[prefix], prefix, transformer, pipeline, group
            )
            for prefix, transformer in transformers.items()
        }

    @property
    def config(self) -> Config:
        return self._config

    def report(self) -> Report:
        """What has run since `apply`: sparse and dense calls, shares of keys, measured errors."""
        dispatchers = [patch.dispatcher for patch in self._patches.values()]
        blocks = tuple(block for each in dispatchers for block in each.report())
        return Report(blocks, tuple(sorted(set().union(*(each.backends for each in dispatchers)))))

    def step(self) -> None:
        """Call after each optimiser step, on every rank. It updates predictors and statistics."""
        for patch in self._patches.values():
            patch.dispatcher.learner.step()

    @contextmanager
    def validating(self) -> Iterator[None]:
        """A context whose passes attend as training does now, and teach nothing."""
        try:
            for patch in self._patches.values():
                patch.validating = True
            yield
        finally:
            for patch in self._patches.values():
                patch.validating = False

    def state_dict(self) -> dict[str, Tensor]:
        """A copy, on the CPU, of the predictors, their optimiser and the statistics."""
        state = {"version": torch.tensor(_STATE_VERSION, device="cpu")}
        for prefix, patch in self._patches.items():
            for name, x in patch.dispatcher.learner.state.items():
                state[prefix + name] = x.to("cpu", copy=True)
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` gave. A state that does not fit changes nothing."""
        own = self.state_dict()
        if "version" in state and int(state["version"]) != _STATE_VERSION:
            raise ValueError(f"the state has version {int(state['version'])}; upgrade Foveate")
        for cause, names in (("lacks", own.keys() - state), ("has unknown", set(state) - set(own))):
            if names:
                raise ValueError(
                    f"the state {cause} keys for selector={self.config.selector!r} on this model: "
                    + ", ".join(sorted(names))
                )
        for name, x in own.items():
            if not isinstance(state[name], Tensor) or state[name].shape != x.shape:
                raise ValueError(
                    f"the state's {name} should have the shape {list(x.shape)}; it is from another "
                    "model or another rank setting"
                )
            if not state[name].isfinite().all():
                raise ValueError(f"the state's {name} is not finite")
            if name.endswith("order") and not 0 <= state[name] < len(STRETCHES):
                raise ValueError(f"the state's {name} is unknown; upgrade Foveate")
        for prefix, patch in self._patches.items():
            learner = patch.dispatcher.learner
            learner.load({name: state[prefix + name].detach() for name in learner.state})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the settings and the state into `folder`, for `foveate.apply(model, folder)`."""
        from foveate.models import stored

        stored.write(Path(folder), self.config, self.state_dict())

    def remove(self) -> None:
        """Leave the model as it was. Calling it again does nothing."""
        for patch in self._patches.values():
            patch.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
