"""What the commands need of a model family beyond its attention: its parts and its objective."""

from diffusers import DiffusionPipeline

from foveate.models.kits.cogvideox import CogVideoXKit
from foveate.models.kits.hunyuan import HunyuanKit
from foveate.models.kits.kit import Kit
from foveate.models.kits.wan import WanImageKit, WanKit

_KITS = WanKit, WanImageKit, HunyuanKit, CogVideoXKit


def kit_for(name: str | None, image: bool = False) -> Kit:
    """For a pipeline's folder or hub id. None stands for Wan with the built-in encoders.

    With `image` the video is to start from one, which some text-to-video models allow too.
    """
    config = {"_class_name": WanKit.PIPELINE}
    config = config if name is None else DiffusionPipeline.load_config(name)
    known = {kit.PIPELINE: kit for kit in _KITS}
    if (kind := config.get("_class_name")) not in known:
        raise ValueError(
            f"{name} is a {kind}; the commands take Foveate runs and {', '.join(known)}. "
            "docs/models.md says how to add a model"
        )
    kit = known[kind]
    if image and kit is WanKit and config.get("expand_timesteps"):
        kit = WanImageKit
    if image and kit is not WanImageKit:
        raise ValueError("this model makes videos from text alone, and takes no image")
    return kit(name, config)
