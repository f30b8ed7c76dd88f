"""What the commands need of a model family beyond its attention: its parts and its objective."""

from foveate.pipelines.cogvideox import CogVideoXSpec
from foveate.pipelines.hunyuan import HunyuanSpec
from foveate.pipelines.sources import find_pipeline
from foveate.pipelines.spec import PipelineSpec
from foveate.pipelines.wan import WanImageSpec, WanSpec

SPECS = {spec.PIPELINE: spec for spec in (WanSpec, WanImageSpec, HunyuanSpec, CogVideoXSpec)}


def spec_for(name: str | None, image: bool = False) -> PipelineSpec:
    """For a pipeline's folder or hub id. None stands for Wan with the built-in encoders.

    With `image` the video is to start from one, which some text-to-video models allow too.
    """
    config = {"_class_name": WanSpec.PIPELINE}
    config = config if name is None else find_pipeline(name)[1]
    if (kind := config.get("_class_name")) not in SPECS:
        raise ValueError(
            f"{name} is a {kind}, and Foveate does not know how to encode clips for it or what "
            f"its loss is; this command takes Foveate runs and {', '.join(SPECS)}. To train it "
            "with sparse attention, call foveate.apply(transformer) in your own training loop, as "
            "'In a training loop' in docs/library.md shows"
        )
    spec = SPECS[kind]
    if image and spec is WanSpec and config.get("expand_timesteps"):
        spec = WanImageSpec
    if image and spec is not WanImageSpec:
        raise ValueError("this model makes videos from text alone, and takes no image")
    return spec(name, config)
