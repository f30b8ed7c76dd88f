"""What the commands need of a model family beyond its attention: its parts and its objective."""

from foveate.integrations.models import KNOWN, REFUSED, WAN, KnownModel
from foveate.pipelines.cogvideox import CogVideoXSpec
from foveate.pipelines.hunyuan import HunyuanSpec
from foveate.pipelines.sources import find_pipeline
from foveate.pipelines.spec import SLOTS, PipelineSpec
from foveate.pipelines.wan import WanImageSpec, WanSpec

SPECS = {spec.PIPELINE: spec for spec in (WanSpec, WanImageSpec, HunyuanSpec, CogVideoXSpec)}


def has_spec(name: str | None) -> bool:
    """Whether `spec_for` takes the pipeline."""
    return name is None or find_pipeline(name)[1].get("_class_name") in SPECS


def known_model_named(kind: str) -> KnownModel:
    if kind not in KNOWN:
        why = REFUSED.get(kind, "docs/models.md lists those that it does")
        raise ValueError(f"Foveate does not support a {kind}: {why}")
    return KNOWN[kind]


def known_model_in(name: str | None, transformer: int) -> KnownModel:
    """The description of a pipeline's first or second transformer."""
    if name is None:
        return WAN
    slot = SLOTS[transformer - 1]
    if not (entry := find_pipeline(name)[1].get(slot) or [None])[0]:
        raise ValueError(f"{name} has no {slot}")
    return known_model_named(entry[1])


def spec_for(name: str | None, image: bool = False) -> PipelineSpec:
    """For a pipeline's folder or hub id. None stands for Wan with the built-in encoders.

    With `image` the video is to start from one, which some text-to-video models allow too.
    """
    config = {"_class_name": WanSpec.PIPELINE}
    config = config if name is None else find_pipeline(name)[1]
    if (kind := config.get("_class_name")) not in SPECS:
        raise ValueError(
            f"{name} is a {kind}, and Foveate does not know how to encode clips for it or what "
            f"its loss is. Only {', '.join(SPECS)} can train on clips. You can distil this model "
            "without clips, with `foveate train --prompts` or `--images`. To fine-tune it, call "
            "foveate.apply(transformer) in your own loop, as 'In a training loop' in "
            "docs/library.md shows"
        )
    spec = SPECS[kind]
    if image and spec is WanSpec and config.get("expand_timesteps"):
        spec = WanImageSpec
    if image and spec is not WanImageSpec:
        raise ValueError("this model makes videos from text alone, and takes no image")
    return spec(name, config)
