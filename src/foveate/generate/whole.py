"""Any other pipeline that `apply` takes. diffusers loads it whole, and its defaults hold."""

import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
from PIL import Image

from foveate.data import pictures
from foveate.data.manifest import VIDEO_SUFFIXES
from foveate.data.runs import Model
from foveate.data.video import inspect_video, read_video
from foveate.devices import best_device, compute_dtype
from foveate.generate.additions import Additions
from foveate.generate.requests import check_numbers, read_frame
from foveate.integrations.models import KNOWN
from foveate.pipelines import known_model_named, memory, weights
from foveate.pipelines.damage import naming_damage
from foveate.pipelines.sizes import check_sides, largest_sides
from foveate.pipelines.sources import load_model
from foveate.pipelines.spec import SLOTS
from foveate.progress import say
from foveate.runtime.stored import FOR_REFERENCES

_ARGUMENTS = {
    "frames": "num_frames",
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "guidance_2": "guidance_scale_2",
}
_RATES = "frame_rate", "fps"
# For pipelines with no argument that says so. Most recent models make 24 frames a second.
_FPS = {"Allegro": 15, "CogVideoX": 8, "ConsisID": 8, "EasyAnimate": 8, "Mochi": 30, "Wan": 16}
_FPS |= {"WanAnimate": 30, "HunyuanVideoFramepack": 30, "Cosmos2": 16, "AnyFlow": 16}
_MOST_FRAMES = 1024


class WholePipeline:
    """The pipeline `name`, whose parts are in `index`. `kind` names another class for them.

    Attributes:
        defaults: those of the arguments that a call takes, and `required` the ones without.
    """

    def __init__(self, name: str, index: Mapping[str, Any], kind: str | None) -> None:
        self.name, self.index, kind = name, index, kind or str(index.get("_class_name"))
        self.kind: Any = getattr(diffusers, kind, None) if kind.endswith("Pipeline") else None
        if self.kind is None:
            raise ValueError(f"diffusers has no pipeline {kind}; check the name, or upgrade it")
        self.models = {slot: index[slot][1] for slot in SLOTS if (index.get(slot) or [None])[0]}
        for model in self.models.values() or ["model with no transformer"]:
            known_model_named(model)
        self.modular = None
        if issubclass(self.kind, diffusers.ModularPipeline):
            self.modular = diffusers.ModularPipeline.from_pretrained(name)
            self.defaults, self.required = self.modular.default_call_parameters, set[str]()
        else:
            _, *every = inspect.signature(self.kind.__call__).parameters.values()
            taken = [p for p in every if p.kind != p.VAR_KEYWORD]
            self.required = {p.name for p in taken if p.default is p.empty}
            self.defaults = {p.name: None if p.default is p.empty else p.default for p in taken}

    @property
    def _has_guider(self) -> bool:
        return "guider" in (self.modular.components if self.modular else self.index)

    def call(
        self, given: Mapping[str, Any], more: Sequence[str], fps: float | None
    ) -> dict[str, Any]:
        """The arguments for the fields of a `Request` that are `given`, and for each NAME=VALUE."""
        check_numbers(given := dict(given))
        call: dict[str, Any] = {"generator": torch.Generator().manual_seed(given.pop("seed"))}
        if self._has_guider:
            given.pop("guidance", None)
        for field, value in given.items():
            if (name := _ARGUMENTS.get(field, field)) not in self.defaults:
                cure = "; name a class that does with --pipeline" if field == "image" else ""
                raise ValueError(f"{self.kind.__name__} takes no --{field.replace('_', '-')}{cure}")
            call[name] = value
        call |= {name: fps for name in _RATES if fps and name in self.defaults}
        known = self.defaults | call
        size: Any = known.get("height"), known.get("width")
        size = size if all(size) else None
        call |= {
            name: read_frame(call[name], size) for name in ("image", "last_image") if name in call
        }
        for name, equals, text in (each.partition("=") for each in more):
            if not equals or name not in self.defaults:
                names = ", ".join(sorted(map(str, self.defaults)))
                raise ValueError(f"--argument must be NAME=VALUE, with a name among {names}")
            call[name] = _value(text, size, known.get("num_frames") or _MOST_FRAMES)
        # Some of these give the image a default, and then fail without one.
        from_image = "ImageToVideo" in self.kind.__name__ and "latents" not in call
        required = self.required | ({"image"} & self.defaults.keys() if from_image else set())
        for name in sorted(required - call.keys()):
            of_image = "--image when generating, or --images when distilling"
            flag = of_image if name == "image" else f"--argument {name}=VALUE"
            raise ValueError(f"{self.kind.__name__} needs {flag}")
        return call

    def fps(self, call: Mapping[str, Any], given: float | None) -> float:
        said = [(self.defaults | dict(call)).get(name) for name in _RATES]
        family = max((x for x in _FPS if self.kind.__name__.startswith(x)), key=len, default="")
        return next(filter(None, [given, *said]), _FPS.get(family, 24))

    def load(self, additions: Additions, video: Mapping[str, Any], model: Model) -> Any:
        """`video` has fields of a `Request`, of which a guider holds the guidance.

        If `model` is a run that has trained a transformer, that replaces the pipeline's own.
        """
        additions.placed_loras(len(self.models))
        dtype = compute_dtype(best_device())
        files = zip(self.models.items(), additions.transformer_file, strict=False)
        given = {
            slot: weights.from_file(KNOWN[kind].model_class, path, (self.name, slot), dtype)
            for (slot, kind), path in files
        }
        if model.recipe and model.weights != model.pipeline and not given:
            slot = SLOTS[(number := model.recipe.settings.transformer) - 1]
            kind = KNOWN[self.models[slot]].model_class
            given[slot] = load_model(kind, *model.place(number), dtype)
        # The others' pipelines hand their VAE the transformer's precision.
        exact = {"vae": torch.float32} if "AutoencoderKLWan" in self.index.get("vae", ()) else {}
        options = {"dtype": {"default": dtype, **exact}, "use_safetensors": True}
        with naming_damage(self.name):
            pipeline = self._components(given, options)
        if in_space := getattr(pipeline, "vae_scale_factor_spatial", None):
            config = getattr(pipeline, next(iter(self.models))).config
            most = largest_sides(config, in_space)
            check_sides(most, video.get("height", 1), video.get("width", 1))
        if self._has_guider and "guidance" in video:
            pipeline.guider = pipeline.guider.new(guidance_scale=video["guidance"])
        if any("audio" in name for name in pipeline.components):
            say("This model makes sound too, which the commands do not write")
        memory.tile_when_full(pipeline.vae)
        additions.equip(pipeline, dtype)
        return pipeline

    def _components(self, given: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
        if (pipeline := self.modular) is None:
            return self.kind.from_pretrained(self.name, **given, **options)
        pipeline.update_components(**given)
        # MiniMax-H3's transformer for references is as large as its first one. It is left out,
        # because the commands take no references.
        listed = (name for name in pipeline.null_component_names if name != FOR_REFERENCES)
        needed = [name for name in listed if (self.index.get(name) or [None])[0]]
        pipeline.load_components(needed, **options)  # which only logs what fails
        for name in needed:
            if name in pipeline.null_component_names:
                raise ValueError(f"the {name} of {self.name} cannot be loaded; see above")
        return pipeline


def _value(text: str, size: tuple[int, int] | None, frames: int) -> object:
    """A picture or a video's frames if `text` names a file, or else JSON, or else the text."""
    if (path := Path(text)).suffix.lower() in pictures.SUFFIXES:
        return read_frame(text, size)
    if path.suffix.lower() in VIDEO_SUFFIXES:
        try:
            video = read_video(path, frames, *(size or inspect_video(path, 1)[1:]))
        except ValueError as error:
            raise ValueError(f"the video {path} cannot be read: {error}") from None
        return [*map(Image.fromarray, video.numpy())]
    try:
        return json.loads(text)
    except ValueError:
        return text
