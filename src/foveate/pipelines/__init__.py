"""What the commands need of a model family beyond its attention: its parts and its objective."""

from diffusers import DiffusionPipeline

from foveate.pipelines.cogvideox import CogVideoXSpec
from foveate.pipelines.hunyuan import HunyuanSpec
from foveate.pipelines.spec import PipelineSpec
from foveate.pipelines.wan import WanImageSpec, WanSpec

_SPECS = WanSpec, WanImageSpec, HunyuanSpec, CogVideoXSpec


def spec_for(name: str | None, image: bool = False) -> PipelineSpec:
    """For a pipeline's folder or hub id. None stands for Wan with the built-in encoders.

    With `image` the video is to start from one, which some text-to-video models allow too.
    """
    config = {"_class_name": WanSpec.PIPELINE}
    config = config if name is None else DiffusionPipeline.load_config(name)
    known = {spec.PIPELINE: spec for spec in _SPECS}
    if (kind := config.get("_class_name")) not in known:
        raise ValueError(
            f"{name} is a {kind}; the commands take Foveate runs and {', '.join(known)}. "
            "docs/models.md says how to add a model"
        )
    spec = known[kind]
    if image and spec is WanSpec and config.get("expand_timesteps"):
        spec = WanImageSpec
    if image and spec is not WanImageSpec:
        raise ValueError("this model makes videos from text alone, and takes no image")
    return spec(name, config)
