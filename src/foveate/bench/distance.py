"""The Fréchet distance between sets of videos, on the features of a pretrained network."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from foveate.devices import best_device

_SIDE = 224
_FRAMES_APART = 4

Features = Callable[[Tensor], Tensor]
"""From a uint8 video `[frames, height, width, 3]` to `[samples, features]`."""


def frechet(a: Tensor, b: Tensor) -> float:
    """The Fréchet distance between Gaussians fitted to two sets of `[samples, features]`."""
    if min(len(a), len(b)) < 2:
        raise ValueError("a Fréchet distance needs at least two samples on each side")
    a, b = a.double(), b.double()
    x, y = ((s - s.mean(0)) / (len(s) - 1) ** 0.5 for s in (a, b))
    # The trace of the root of the covariances' product, which needs neither to have full rank.
    x, y = (torch.linalg.qr(s, mode="r").R for s in (x, y))
    cross = torch.linalg.svdvals(x @ y.T).sum()
    means = (a.mean(0) - b.mean(0)).square().sum()
    return float(means + x.square().sum() + y.square().sum() - 2 * cross)


def _pictures(video: Tensor) -> Tensor:
    pictures = video.permute(0, 3, 1, 2) / 255
    return interpolate(pictures, (_SIDE, _SIDE), mode="bilinear", antialias=True)


def load_features(name: str) -> Features:
    """`name` is an image model for transformers, or an ONNX file of a video model such as I3D."""
    return _of_videos(Path(name)) if name.lower().endswith(".onnx") else _of_frames(name)


def _of_frames(name: str) -> Features:
    """The pooled output for every fourth frame. It sees no motion."""
    from transformers import AutoModel, ImageProcessingMixin

    device = best_device()
    model = AutoModel.from_pretrained(name, use_safetensors=True).eval().to(device)
    if model.main_input_name != "pixel_values":
        raise ValueError(f"{name} is not an image model")
    settings, _ = ImageProcessingMixin.get_image_processor_dict(name)
    mean, deviation = torch.tensor([settings["image_mean"], settings["image_std"]])[..., None, None]

    @torch.no_grad()
    def features(video: Tensor) -> Tensor:
        pixels = (_pictures(video[::_FRAMES_APART]) - mean) / deviation
        return model(pixels.to(device)).pooler_output.flatten(1).cpu()

    return features


def _of_videos(path: Path) -> Features:
    """The network takes `[1, 3, frames, 224, 224]` in [-1, 1], as I3D does for FVD."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    try:
        import onnxruntime
    except ImportError:
        raise ImportError("an ONNX network needs onnxruntime (pip install onnxruntime)") from None
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        raise ValueError(f"{path} is not an ONNX network: {error}") from None
    given = session.get_inputs()[0]
    if len(given.shape) != 5:
        raise ValueError(f"{path} must take [batch, 3, frames, 224, 224], not {given.shape}")
    frames = given.shape[2] if isinstance(given.shape[2], int) else None

    def features(video: Tensor) -> Tensor:
        pixels = (2 * _pictures(video[:frames]) - 1).transpose(0, 1)[None].contiguous()
        return torch.from_numpy(session.run(None, {given.name: pixels.numpy()})[0]).flatten(1)

    return features
