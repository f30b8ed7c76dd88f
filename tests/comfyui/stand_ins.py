"""What ComfyUI needs around a sampler, in the smallest form that it accepts."""

import importlib.machinery
import importlib.util
import sys
from unittest.mock import MagicMock

import torch

_UNUSED = {
    "torchvision": ("transforms", "transforms.functional", "ops", "models"),
    "torchaudio": ("transforms", "functional"),
}


def stand_in_for_missing_packages():
    """ComfyUI imports these two, which sampling never calls and a CPU's PyTorch may lack."""
    import transformers.utils.import_utils as probes

    probes.is_torchvision_available(), probes.is_torchaudio_available()  # it keeps the answers
    for package, parts in _UNUSED.items():
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            for name in (package, *(f"{package}.{part}" for part in parts)):
                spec = importlib.machinery.ModuleSpec(name, None)
                sys.modules[name] = MagicMock(__spec__=spec, __path__=[])


class Vae:
    """Shows three channels of the latents as colours."""

    def decode(self, latents):
        return torch.sigmoid(latents[:, :3].movedim(1, -1) / 2)
