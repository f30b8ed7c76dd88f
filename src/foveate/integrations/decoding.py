"""Faster decoding with Wan's VAE: in 16 bits, and with its tiles spread over several ranks."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from foveate.distributed.transport import Transport
from foveate.integrations.hooks import replaced
from foveate.integrations.wan_decoder import Activate, WanDecoder, activate_in_pytorch
from foveate.ranks import everyone

WAN_VAE = "AutoencoderKLWan"


def all_ranks() -> Transport | None:
    """Those of the job, if there are several."""
    return None if (group := everyone()) is None else Transport.of(group)


def can_decode_fast(vae: object) -> bool:
    return any(kind.__name__ == WAN_VAE for kind in type(vae).__mro__)


def vae_to_speed_up(pipeline: object) -> nn.Module:
    """For the setting `fast_decode`."""
    if not isinstance(vae := getattr(pipeline, "vae", None), nn.Module):
        raise ValueError("fast_decode needs a pipeline with its VAE loaded")
    if not can_decode_fast(vae):
        raise ValueError(f"fast_decode is for Wan's VAE, and this is {type(vae).__name__}")
    return vae


@contextmanager
def fast_decoding(vae: Any, ranks: Transport | None = None) -> Iterator[None]:
    """A context in which `vae.decode` is faster. All of any `ranks` must call it together."""
    from diffusers.models.autoencoders.vae import DecoderOutput

    stock = vae._decode

    def decode(z: Tensor, return_dict: bool = True) -> object:
        if torch.is_grad_enabled() and z.requires_grad:
            warnings.warn(
                "Foveate left decoding to diffusers, because gradients are enabled", stacklevel=2
            )
        elif vae.post_quant_conv.weight.is_meta:
            warnings.warn(
                "Foveate left decoding to diffusers, because the VAE is offloaded", stacklevel=2
            )
        else:
            videos = torch.stack([_decode(vae, latents, ranks) for latents in z.detach()])
            return DecoderOutput(videos) if return_dict else (videos,)
        return stock(z, return_dict=return_dict)

    with replaced(vae, "_decode", decode):
        yield


@functools.cache
def _activate_on(device: torch.device) -> Activate:
    """Triton's kernel, if it proves to work on this device."""
    if device.type != "cuda":
        return activate_in_pytorch
    generator = torch.Generator().manual_seed(0)
    x, residual, want, got = torch.randn(4, 2, 5, 7, 96, generator=generator).to(device).half()
    bias, gain = torch.randn(2, 96, generator=generator).to(device)
    activate_in_pytorch(x.clone(), bias, residual, gain, want)
    try:
        from foveate.kernels.vae import activate

        activate(x, bias, residual, gain, got)
        torch.testing.assert_close(got, want, atol=0.01, rtol=0.01)
    except Exception as error:  # a broken installation of Triton may raise anything
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        warnings.warn(f"Foveate decodes without its fused kernel: {cause}", stacklevel=2)
        return activate_in_pytorch
    return activate


def precision_on(device: torch.device) -> torch.dtype:
    """Most CPUs are slower in 16 bits."""
    return torch.float32 if device.type == "cpu" else torch.float16


def _decode(vae: Any, latents: Tensor, ranks: Transport | None) -> Tensor:
    """One video, `[3, frames, height, width]`, in the precision of its `latents`."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

    def decoded_in(dtype: torch.dtype) -> Tensor:
        decoder = WanDecoder(vae, latents.device, dtype, _activate_on(latents.device))
        tile = _in_latents(vae, vae.tile_sample_min_height, vae.tile_sample_min_width)
        is_large = latents.shape[2] > tile[0] or latents.shape[3] > tile[1]
        if is_large and (vae.use_tiling or ranks is not None):
            return _decode_tiles(vae, decoder, latents, ranks)
        return decoder(latents)

    dtype = precision_on(latents.device)
    with torch.autocast(latents.device.type, enabled=False):
        pixels = decoded_in(dtype)
        if dtype != torch.float32 and latents.isfinite().all() and not pixels.isfinite().all():
            warnings.warn("The VAE overflowed in 16 bits, so it ran again in float32", stacklevel=2)
            del pixels
            pixels = decoded_in(torch.float32)
    return unpatchify(pixels[None], vae.config.patch_size or 1)[0].to(latents.dtype).clamp_(-1, 1)


def _in_latents(vae: Any, height: int, width: int) -> tuple[int, int]:
    return height // vae.spatial_compression_ratio, width // vae.spatial_compression_ratio


def _decode_tiles(
    vae: Any, decoder: WanDecoder, latents: Tensor, ranks: Transport | None
) -> Tensor:
    """The tiles of `vae.tiled_decode`, blended as it blends them."""
    sides = vae.tile_sample_min_height, vae.tile_sample_min_width
    strides = vae.tile_sample_stride_height, vae.tile_sample_stride_width
    (height, width), (down, across) = _in_latents(vae, *sides), _in_latents(vae, *strides)
    tops, lefts = range(0, latents.shape[2], down), range(0, latents.shape[3], across)
    parts = [latents[..., y : y + height, x : x + width] for y, x in product(tops, lefts)]
    tiles = [*map(decoder, parts)] if ranks is None else _decode_in_turns(decoder, parts, ranks)

    patch = vae.config.patch_size or 1
    step_down, step_across = (stride // patch for stride in strides)
    rows = []
    for row in range(len(tops)):
        for column in range(len(lefts)):
            number = row * len(lefts) + column
            if row:
                _blend(tiles[number - len(lefts)], tiles[number], 2, sides[0] // patch - step_down)
            if column:
                _blend(tiles[number - 1], tiles[number], 3, sides[1] // patch - step_across)
        own = tiles[row * len(lefts) : (row + 1) * len(lefts)]
        rows.append(torch.cat([tile[..., :step_down, :step_across] for tile in own], 3))
    scale = vae.spatial_compression_ratio // patch
    return torch.cat(rows, 2)[..., : latents.shape[2] * scale, : latents.shape[3] * scale]


def _blend(earlier: Tensor, tile: Tensor, axis: int, overlap: int) -> None:
    """Fade from the end of the `earlier` tile into the start of this one, in place."""
    overlap = max(0, min(overlap, earlier.shape[axis], tile.shape[axis]))
    start, end = tile.narrow(axis, 0, overlap), earlier.narrow(axis, -overlap, overlap)
    shares = torch.arange(overlap, device=tile.device) / overlap
    start.copy_(torch.lerp(end.float(), start.float(), shares.view(-1, *[1] * (3 - axis))))


def _decode_in_turns(decoder: WanDecoder, parts: list[Tensor], ranks: Transport) -> list[Tensor]:
    """Every part's tile, on every rank. The ranks take the parts in turn, largest first."""
    by_size = sorted(range(len(parts)), key=lambda number: -parts[number].numel())
    owners = {number: place % ranks.count for place, number in enumerate(by_size)}
    tiles = [
        decoder(part).contiguous() if owners[number] == ranks.rank else decoder.empty_video(part)
        for number, part in enumerate(parts)
    ]
    others = [member for member in range(ranks.count) if member != ranks.rank]
    own = [tile for number, tile in enumerate(tiles) if owners[number] == ranks.rank]
    coming = [(owners[number], x) for number, x in enumerate(tiles) if owners[number] in others]
    ranks.post([(member, tile) for tile in own for member in others], coming).wait()
    return tiles
