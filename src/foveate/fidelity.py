"""How near two uint8 videos `[frames, height, width, 3]` are."""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv2d


def psnr(a: Tensor, b: Tensor) -> float:
    """In decibels, over the whole video. Infinite when they are the same."""
    squares = sum(int((x.int() - y.int()).square().sum()) for x, y in zip(a, b, strict=True))
    return 10 * math.log10(255**2 * a.numel() / squares) if squares else math.inf


def ssim(a: Tensor, b: Tensor) -> float:
    """Structural similarity (Wang et al., 2004): an 11×11 Gaussian window, a mean over channels."""
    window = (-(torch.arange(-5, 6, device=a.device) / 1.5).square() / 2).double().softmax(0)
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    scores = []
    for pair in zip(a, b, strict=True):
        x, y = (frame.permute(2, 0, 1).double() for frame in pair)
        planes = torch.cat([x, y, x * x + y * y, x * y])[:, None]
        blurred = conv2d(conv2d(planes, window.view(1, 1, -1, 1)), window.view(1, 1, 1, -1))
        mean_x, mean_y, squares, product = blurred.chunk(4)
        cross, level = mean_x * mean_y, mean_x**2 + mean_y**2
        similarity = (2 * cross + c1) * (2 * (product - cross) + c2)
        scores.append((similarity / ((level + c1) * (squares - level + c2))).mean())
    return float(torch.stack(scores).mean())
