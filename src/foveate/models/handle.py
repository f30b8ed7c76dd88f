"""`foveate.apply`, and the handle that it returns."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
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
        model: a supported pipeline, its transformer, or a model with a `VideoAttention`.
        config: the settings, or a folder from `Handle.save` or from training, whose predictors are
            loaded too. Keywords are fields of `Config`, and override it.
        group: a process group, or a DeviceMesh of one dimension, over which each video's tokens
            are divided. Every rank passes the whole input, and gets the whole output.

    Applying again replaces the earlier settings.
    """
    # Imported here because `import foveate` must load neither diffusers nor the compiler.
    from foveate.models import families, stored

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
    handle = Handle(config)
    for prefix, transformer in transformers.items() or [("", model)]:
        # By their prefix in the state, which is the same with a pipeline and without one.
        patch = families.patch_for(handle, prefix, transformer, group)
        handle._patches[prefix.removeprefix("transformer.")] = patch
    if folder is not None:
        handle._load_stored(folder)
    for other in {other for patch in handle._patches.values() for other in patch.earlier()}:
        other.remove()
    handle._attach(pipeline)
    return handle


def _unwrapped(module: Any) -> Any:
    """Without the wrappers of torch.compile and DistributedDataParallel."""
    while hasattr(module, "_orig_mod") or isinstance(module, _DDP):
        module = module.module if isinstance(module, _DDP) else module._orig_mod
    return module


class Handle:
    """Foveate's hold on a model. As a context manager, it is removed on leaving."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._patches: dict[str, Any] = {}
        self._attached = ExitStack()

    def _attach(self, pipeline: Any) -> None:
        from foveate.models.hooks import overriding

        for patch in self._patches.values():
            patch.attach()
            self._attached.callback(patch.remove)
        if pipeline is None:
            return
        progress_bar = pipeline.progress_bar

        # Pipelines hold a progress bar for just as long as they denoise, however that ends.
        @contextmanager
        def denoising(total: int) -> Iterator[Any]:
            with progress_bar(total=total) as bar, self.request(total or None):
                yield bar

        def bracket(iterable: Any = None, total: int | None = None) -> Any:
            loops = iterable is None and total is not None
            return denoising(total or 0) if loops else progress_bar(iterable, total)

        self._attached.enter_context(overriding(pipeline, "progress_bar", bracket))

    @contextmanager
    def request(self, steps: int | None = None) -> Iterator[None]:
        """A context around the denoising loop of a hand-written sampler, which takes `steps`.

        Attention is reused only inside one, and its cache is freed on leaving.
        """
        if steps is not None and (not isinstance(steps, int) or steps < 1):
            raise ValueError(f"steps must be a positive integer, not {steps!r}")
        models = (patch.transformer for patch in self._patches.values())
        weights = sum(w.numel() * w.itemsize for model in models for w in model.parameters())
        with ExitStack() as stack:
            for patch in self._patches.values():
                stack.enter_context(patch.request(steps, weights))
            yield

    def _make_way(self, running: Any) -> None:
        """Free the cache of a pipeline's other transformer."""
        for patch in self._patches.values():
            if patch is not running:
                patch.engine.requests.drop()

    @property
    def config(self) -> Config:
        return self._config

    def report(self) -> Report:
        """What has run since `apply`: sparse and dense calls, shares of keys, measured errors."""
        first, *others = (patch.engine.report() for patch in self._patches.values())
        return sum(others, first)

    def step(self) -> None:
        """Call after each optimiser step, on every rank. It updates predictors and statistics."""
        for patch in self._patches.values():
            patch.engine.dispatcher.learner.step()

    @contextmanager
    def validating(self) -> Iterator[None]:
        """A context whose passes attend as training does now, and teach nothing."""
        try:
            for patch in self._patches.values():
                patch.engine.validating = True
            yield
        finally:
            for patch in self._patches.values():
                patch.engine.validating = False

    def state_dict(self) -> dict[str, Tensor]:
        """A copy, on the CPU, of the predictors, their optimiser and the statistics."""
        state = {"version": torch.tensor(_STATE_VERSION, device="cpu")}
        for prefix, patch in self._patches.items():
            for name, x in patch.engine.dispatcher.learner.state.items():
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
            learner = patch.engine.dispatcher.learner
            learner.load({name: state[prefix + name].detach() for name in learner.state})

    def _load_stored(self, folder: Path) -> None:
        """The state in a folder, if it has this selector. It may be for one transformer of two."""
        from foveate.models import stored

        if stored.read_config(folder).selector != self.config.selector:
            return
        state, second = stored.read_state(folder), "transformer_2."
        held = {name.startswith(second) for name in state if name != "version"}
        if second in self._patches and len(held) == 1:
            own = self.state_dict().items()
            state = {name: x for name, x in own if name.startswith(second) not in held} | state
        elif held == {True}:
            state = {name.removeprefix(second): x for name, x in state.items()}
        try:
            self.load_state_dict(state)
        except ValueError as error:
            raise ValueError(f"{folder / stored.NAME}: {error}") from None

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the settings and the state into `folder`, for `foveate.apply(model, folder)`."""
        from foveate.models import stored

        stored.write(Path(folder), self.config, self.state_dict())

    def remove(self) -> None:
        """Leave the model as it was. Calling it again does nothing."""
        self._attached.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
