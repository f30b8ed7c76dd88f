"""Foveate: faster video diffusion transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from foveate.version import __version__ as __version__

if TYPE_CHECKING:
    from foveate.generate.calibrate import calibrate as calibrate
    from foveate.generate.compare import compare as compare
    from foveate.integrations.apply import apply
    from foveate.integrations.distillation import distillation_loss
    from foveate.integrations.spec import ModelSpec
    from foveate.integrations.video_attention import VideoAttention
    from foveate.ops.attention import attention
    from foveate.policy.config import Config
    from foveate.train.distil import distil as distil

__all__ = ["Config", "ModelSpec", "VideoAttention", "apply", "attention", "distillation_loss"]
# `compare`, `calibrate` and `distil` are not listed, so that `import *` needs PyTorch alone.

# Loaded on first use, so that the command line answers before PyTorch is imported.
_HOMES = {
    "Config": "foveate.policy.config",
    "ModelSpec": "foveate.integrations.spec",
    "VideoAttention": "foveate.integrations.video_attention",
    "apply": "foveate.integrations.apply",
    "attention": "foveate.ops.attention",
    "calibrate": "foveate.generate.calibrate",
    "compare": "foveate.generate.compare",
    "distil": "foveate.train.distil",
    "distillation_loss": "foveate.integrations.distillation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'foveate' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
