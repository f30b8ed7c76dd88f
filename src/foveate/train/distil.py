"""`foveate.distil`: teaches the transformer of a loaded pipeline to be sparse, through a LoRA."""

import functools
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from foveate import ranks
from foveate.data.cache import Cache
from foveate.data.clips import shared_out
from foveate.data.runs import Recipe, Settings
from foveate.devices import best_device
from foveate.files import partial_name, read_json, write_json
from foveate.generate.subjects import Case, of_pipeline
from foveate.integrations.apply import apply, known_model_of, transformers_of, unwrapped
from foveate.integrations.changes import digest_of
from foveate.integrations.spec import ModelSpec
from foveate.pipelines.spec import SLOTS
from foveate.policy.config import Config, changed
from foveate.runtime.stored import FOR_REFERENCES
from foveate.train import adapters, checkpoint, memory, trajectories
from foveate.train.corpus import Corpus
from foveate.train.export import export
from foveate.train.folders import check_free, held, say_progress
from foveate.train.loop import Loop, Stopped
from foveate.train.recording import Recording, record
from foveate.train.settings import Given, check_resumable, merged, settings_for_pipeline
from foveate.train.step import distilling

_ADAPTER = "foveate_distilling"
_RECIPE = "distillation.json"
_FORMAT = "foveate-distillation", 1


def distil(
    pipeline: Any,
    requests: Sequence[Mapping[str, Any] | str],
    out: str | os.PathLike[str],
    *,
    steps: int = 1000,
    learning_rate: float | None = None,
    lora_rank: int | None = None,
    transformer: int = 1,
    spec: ModelSpec | None = None,
    **settings: object,
) -> None:
    """Train a LoRA that makes the pipeline's sparse-attention videos match its dense ones.

    The pipeline samples each request while its transformer's calls are recorded, and the LoRA is
    trained on those calls. The pipeline's weights and LoRAs are left as they were.

    Args:
        requests: prompts, or the arguments of pipeline calls, which may include images.
        out: the folder for the LoRA and its attention settings. If it has a checkpoint of the same
            model and settings, training resumes from there.
        steps, learning_rate, lora_rank: as in `foveate train`.
        transformer: 2 trains Wan 2.2's low-noise transformer, or MiniMax-H3's `transformer_ref`.
            If `transformer_ref` is the only transformer that is loaded, it is trained by default.

    The other arguments are those of `apply`, such as `keep`. An earlier `apply` is removed.
    """
    if ranks.count() > 1:
        raise ValueError("distil runs in one process; under torchrun, use `foveate train`")
    changed(Config(), **settings)  # which names a wrong setting as `apply` does
    loaded = {prefix.removesuffix("."): x for prefix, x in transformers_of(pipeline).items()}
    slots = (SLOTS[0], FOR_REFERENCES) if FOR_REFERENCES in loaded else SLOTS
    if transformer == 1 and list(loaded) == [FOR_REFERENCES]:
        transformer = 2
    given: Given = {"steps": steps, "learning_rate": learning_rate, "transformer": transformer}
    given |= {"lora": {"rank": lora_rank}, "attention": settings}
    own, folder = settings_for_pipeline(type(pipeline).__name__, given), Path(out)
    if (model := loaded.get(slots[transformer - 1])) is None:
        raise ValueError(f"distil needs a pipeline with a {slots[transformer - 1]} loaded")
    model = unwrapped(model)
    known = spec or known_model_of(model)
    adapters.check_takes_lora(type(model))
    adapters.check_other_loras(model)
    _check_not_streamed(model)
    if getattr(model, "is_cache_enabled", False):
        raise ValueError("a step cache would change the recorded outputs; call disable_cache()")
    cases = of_pipeline(pipeline, requests, first_seed=trajectories.first_seed(own.seed)).cases
    apply(pipeline, dispatch="dense", spec=spec).remove()  # and with it any earlier one
    if checkpoint.latest(folder) is None:
        check_free(folder)
    with held(folder), tempfile.TemporaryDirectory(prefix=partial_name(""), dir=folder) as scratch:
        own = _started_or_resumed(folder, own, given, digest_of(model).values)
        corpus = _recorded(cases, model, known, Cache(Path(scratch)), own)
        with torch.random.fork_rng(), torch.enable_grad(), _ready_to_train(model):
            torch.manual_seed(own.seed)
            with adapters.temporary_lora(model, known, own.lora, _ADAPTER):
                _train(folder, model, corpus, own, spec)


def _started_or_resumed(folder: Path, new: Settings, given: Given, weights: str | None) -> Settings:
    """The `new` settings, or those of the folder's checkpoint with the `given` ones."""
    settings = new
    if checkpoint.latest(folder) is not None:
        if not (folder / _RECIPE).is_file():
            raise FileExistsError(f"{folder} was not written by distil; choose another folder")
        stored = read_json(folder / _RECIPE, *_FORMAT)
        before = Settings.parse(stored["settings"]).model_dump()
        check_resumable(folder, before, settings := Settings.parse(merged(before, given)))
        if stored["weights"] != weights:
            raise ValueError(f"{folder} was started with other weights; choose another folder")
        say_progress(folder, settings.steps)
    content = {"settings": settings.model_dump(mode="json"), "weights": weights}
    write_json(folder / _RECIPE, *_FORMAT, content)
    return settings


def _train(
    folder: Path, model: Any, corpus: Corpus, settings: Settings, spec: ModelSpec | None
) -> None:
    recipe = Recipe(settings=settings, base=None, pipeline=None, video=None, prompts=())
    attach = functools.partial(apply, spec=spec)
    loop = Loop(folder, recipe, corpus, model, attach, distilling(None, None))
    with loop.handle:
        try:
            loop.finish()
        except Stopped as stop:
            raise KeyboardInterrupt(str(stop)) from None
        export(folder, model, loop.handle, type(model), settings, _ADAPTER)


def _recorded(
    cases: list[Case], model: Any, spec: ModelSpec, cache: Cache, settings: Settings
) -> Corpus:
    def recording(number: int) -> Recording:
        denoise = cases[number].run_alone
        return Recording(cache.entry((number,), lambda: record(model, spec, denoise, number)))

    found = shared_out(trajectories.SAMPLING, [*range(len(cases))], recording)
    split = len(found) - trajectories.held_out_count(len(found), settings.data.held_out)
    return Corpus(None, [*found[:split]], [*found[split:]], {}, None, ())


def _check_not_streamed(model: Any) -> None:
    """Refuse group and sequential offloading, which remove weights before the backward pass."""
    hooks = (getattr(vars(each).get("_diffusers_hook"), "hooks", ()) for each in model.modules())
    if any("group_offloading" in each for each in hooks) or model.device.type == "meta":
        raise ValueError(
            "a transformer that is offloaded by groups or by layers (group or sequential "
            "offloading) cannot be trained; use enable_model_cpu_offload(), or "
            "`foveate train --offload all`"
        )


@contextmanager
def _ready_to_train(model: Any) -> Iterator[None]:
    """Move the model to the GPU and turn on gradient checkpointing, and undo both afterwards."""
    with ExitStack() as undo:
        undo.callback(model.to, model.device)
        model.to(best_device())
        if model._supports_gradient_checkpointing and not model.is_gradient_checkpointing:
            memory.recompute_blocks(model)
            undo.callback(model.disable_gradient_checkpointing)
        yield
