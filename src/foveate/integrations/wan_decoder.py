"""Runs the decoder of diffusers' Wan VAE with its own weights, in 16 bits and with channels last.

Most of that decoder's time goes to what lies between its convolutions: biases, residuals, norms,
activations, padding, and the cache of earlier frames. Here those are one pass, which writes
straight into the next convolution's input. Tensors are `[frames, height, width, channels]`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

Activate = Callable[[Tensor, Tensor, Tensor | None, Tensor, Tensor], None]
"""As `kernels.vae.activate`."""

_EARLIER_FRAMES = 2  # that a causal convolution sees
_CHANNEL_MULTIPLE = 8  # which cuDNN's fast kernels need
# Doubling a side and then convolving with three taps is a transposed convolution with these four.
_DOUBLED_TAPS = (0, 0, 1), (0, 1, 1), (1, 1, 0), (1, 0, 0)


def activate_in_pytorch(
    x: Tensor, bias: Tensor, residual: Tensor | None, gain: Tensor, out: Tensor
) -> None:
    """An `Activate` for where Triton cannot run. It takes a frame at a time, to save memory."""
    if residual is not None:
        x += residual
    for frame, target in zip(x, out, strict=True):
        target.copy_(functional.silu(functional.normalize(frame + bias, dim=-1).mul_(gain), True))


class _Sum(NamedTuple):
    """The values `x + residual + bias`, which are added up by the next pass that reads them."""

    x: Tensor
    bias: Tensor
    residual: Tensor | None = None

    def total(self) -> Tensor:
        x = self.x if self.residual is None else self.x.add_(self.residual)
        return x.add_(self.bias)


def _spread(shortcut: Any, x: Tensor, is_first: bool) -> Tensor:
    """Wan 2.2's shortcut, which repeats the channels of `x` and deals them out to new pixels."""
    sources = torch.arange(shortcut.out_channels * shortcut.factor, device=x.device)
    by_pixel = (sources // shortcut.repeats).view(shortcut.out_channels, -1).T.flatten()
    sides = shortcut.factor_t, shortcut.factor_s, shortcut.factor_s
    spread = x.index_select(3, by_pixel).unflatten(3, (*sides, -1)).permute(0, 3, 1, 4, 2, 5, 6)
    frames = spread.contiguous().flatten(4, 5).flatten(2, 3).flatten(0, 1)
    return frames[shortcut.factor_t - 1 :] if is_first else frames


class WanDecoder:
    """Decodes videos with the weights that `vae` has now, of which it keeps copies in `dtype`."""

    def __init__(
        self, vae: Any, device: torch.device, dtype: torch.dtype, activate: Activate
    ) -> None:
        self.vae, self.device, self.dtype, self.activate = vae, device, dtype, activate
        self._copies: dict[tuple[nn.Module, str], Tensor] = {}
        self._earlier: dict[nn.Module, Tensor] = {}

    def __call__(self, latents: Tensor) -> Tensor:
        """From one video's `[channels, frames, height, width]` to the same, not yet clamped."""
        frames = latents.permute(1, 2, 3, 0).to(self.device, self.dtype).contiguous()
        frames = self._pointwise(self.vae.post_quant_conv, frames)
        try:
            return torch.cat([self._chunk(x, n == 0) for n, x in enumerate(frames.split(1))], 1)
        finally:
            self._earlier.clear()

    def empty_video(self, latents: Tensor) -> Tensor:
        """A tensor like the one that these `latents` decode to."""
        vae, (_, frames, height, width) = self.vae, latents.shape
        in_time, in_space = 2 ** sum(vae.temperal_upsample), 2 ** (len(vae.decoder.up_blocks) - 1)
        size = in_time * (frames - 1) + 1, in_space * height, in_space * width
        channels = vae.decoder.conv_out.out_channels
        return torch.empty(channels, *size, dtype=self.dtype, device=self.device)

    # Weights

    def _copy(self, module: nn.Module, name: str, prepare: Callable[[Tensor], Tensor]) -> Tensor:
        if (module, name) not in self._copies:
            weight = getattr(module, name).detach().to(self.device, torch.float32)
            self._copies[module, name] = prepare(weight)
        return self._copies[module, name]

    def _bias(self, layer: nn.Module) -> Tensor:
        return self._copy(layer, "bias", Tensor.contiguous)

    def _gain(self, norm: Any) -> Tensor:
        return self._copy(norm, "gamma", lambda gamma: gamma.flatten() * norm.scale)

    def _pointwise(self, conv: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """A convolution of size 1, of `x + bias`."""
        weight = self._copy(conv, "weight", lambda weight: weight.flatten(1))
        own = self._bias(conv) if bias is None else self._bias(conv) + weight @ bias
        return functional.linear(x, weight.to(self.dtype), own.to(self.dtype))

    # Causal convolutions

    def _window(self, conv: nn.Module, like: Tensor) -> Tensor:
        """An input for `conv` that begins with its earlier frames, and has room for `like`."""
        window = like.new_empty(_EARLIER_FRAMES + len(like), *like.shape[1:])
        window[:_EARLIER_FRAMES] = self._earlier.pop(conv, 0)
        return window

    def _convolve(self, conv: Any, window: Tensor) -> _Sum:
        def prepare(weight: Tensor) -> Tensor:
            padding = weight.new_zeros(-len(weight) % _CHANNEL_MULTIPLE, *weight.shape[1:])
            return torch.cat([weight, padding]).to(self.dtype, memory_format=torch.channels_last_3d)

        self._earlier[conv] = window[-_EARLIER_FRAMES:].clone()
        weight, padding = self._copy(conv, "weight", prepare), conv.kernel_size[1] // 2
        out = functional.conv3d(
            window[None].permute(0, 4, 1, 2, 3), weight, padding=(0, padding, padding)
        )
        out = out[0].permute(1, 2, 3, 0)[..., : conv.out_channels].contiguous()
        return _Sum(out, self._bias(conv))

    def _causal(self, conv: nn.Module, x: Tensor) -> _Sum:
        window = self._window(conv, x)
        window[_EARLIER_FRAMES:] = x
        return self._convolve(conv, window)

    def _activated_causal(self, norm: nn.Module, conv: nn.Module, given: _Sum) -> _Sum:
        """Afterwards `given.x` includes the residual."""
        window = self._window(conv, given.x)
        self.activate(*given, self._gain(norm), window[_EARLIER_FRAMES:])
        return self._convolve(conv, window)

    # The decoder's blocks

    def _residual_block(self, block: Any, given: _Sum) -> _Sum:
        hidden = self._activated_causal(block.norm1, block.conv1, given)
        x, bias, _ = self._activated_causal(block.norm2, block.conv2, hidden)
        if isinstance(block.conv_shortcut, nn.Identity):
            return _Sum(x, bias + given.bias, given.x)
        return _Sum(x, bias, self._pointwise(block.conv_shortcut, given.x, given.bias))

    def _attention(self, block: Any, given: _Sum) -> _Sum:
        x = given.total()
        normed = functional.normalize(x.float(), dim=-1) * self._gain(block.norm)
        q, k, v = self._pointwise(block.to_qkv, normed.to(x).flatten(1, 2)[:, None]).chunk(3, -1)
        out = self._pointwise(block.proj, functional.scaled_dot_product_attention(q, k, v))
        return _Sum(out.view(x.shape), torch.zeros_like(given.bias), x)

    def _upsample(self, block: Any, x: Tensor, is_first: bool) -> _Sum:
        def prepare(weight: Tensor) -> Tensor:
            taps = weight.new_tensor(_DOUBLED_TAPS)
            doubled = torch.einsum("oiyx,ay,bx->ioab", weight, taps, taps)
            return doubled.to(self.dtype).contiguous(memory_format=torch.channels_last)

        if block.mode == "upsample3d" and not is_first:  # a video's first frame is not doubled
            pairs = self._causal(block.time_conv, x).total().unflatten(3, (2, -1))
            x = pairs.movedim(3, 1).flatten(0, 1)
        conv = block.resample[1]
        weight = self._copy(conv, "weight", prepare)
        out = functional.conv_transpose2d(x.permute(0, 3, 1, 2), weight, stride=2, padding=1)
        return _Sum(out.permute(0, 2, 3, 1).contiguous(), self._bias(conv))

    def _up_block(self, block: Any, x: _Sum, is_first: bool) -> _Sum:
        """Wan 2.2's have a shortcut around them, and name their upsampler otherwise."""
        shortcut, start = getattr(block, "avg_shortcut", None), x
        for resnet in block.resnets:
            x = self._residual_block(resnet, x)
            start = start if shortcut else x  # so that the input is freed
        upsamplers = getattr(block, "upsamplers", None) or [getattr(block, "upsampler", None)]
        if upsamplers[0] is not None:
            x = self._upsample(upsamplers[0], x.total(), is_first)
        if shortcut is None:
            return x
        return x._replace(residual=_spread(shortcut, start.x.add_(start.bias), is_first))

    def _chunk(self, latent_frame: Tensor, is_first: bool) -> Tensor:
        decoder = self.vae.decoder
        first, *others = decoder.mid_block.resnets
        x = self._residual_block(first, self._causal(decoder.conv_in, latent_frame))
        for attention, resnet in zip(decoder.mid_block.attentions, others, strict=True):
            x = self._residual_block(resnet, self._attention(attention, x))
        for block in decoder.up_blocks:
            x = self._up_block(block, x, is_first)
        pixels = self._activated_causal(decoder.norm_out, decoder.conv_out, x)
        return pixels.total().permute(3, 0, 1, 2)
