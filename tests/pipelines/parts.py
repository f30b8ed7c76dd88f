"""Stand-ins for the parts of a pipeline that lie outside its denoising loop."""

from types import SimpleNamespace

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import nn

from tests.zoo import noise


class Encoded(dict):
    """What a VAE's `encode` returns, by attribute or by index."""

    def __init__(self, latents):
        moments = torch.cat([latents, torch.full_like(latents, -30)], 1)
        self.latent_dist = DiagonalGaussianDistribution(moments)
        super().__init__({0: self.latent_dist})


class Vae(nn.Module):
    """Encodes any video as noise of the right shape, and decodes any latents as a grey video."""

    def __init__(self, channels=4, space=8, time=4):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))
        self.channels, self.temperal_downsample = channels, [False, True, True]
        self.spatial_compression_ratio, self.temporal_compression_ratio = space, time
        self.mel_compression_ratio, self.latent_hop_length, self.tokens_chunk_size = 4, 1024, 5
        self.latents_mean, self.latents_std = torch.zeros(channels), torch.ones(channels)
        self.config = FrozenDict(
            **dict.fromkeys(("z_dim", "latent_channels"), channels),
            **dict.fromkeys(("scale_factor_spatial", "spatial_compression_ratio"), space),
            **dict.fromkeys(("scale_factor_temporal", "temporal_compression_ratio"), time),
            **dict.fromkeys(("sample_rate", "sampling_rate"), 16000),
            **dict.fromkeys(("invert_scale_latents", "timestep_conditioning"), False),
            latents_mean=[0.0] * channels,
            latents_std=[1.0] * channels,
            scaling_factor=1.0,
            block_out_channels=[1] * 4,
            cache_mag_vae=True,
            clip_length=17,
            mel_bins=8,
            mel_hop_length=160,
        )

    @property
    def dtype(self):
        return self.weight.dtype

    @property
    def device(self):
        return self.weight.device

    def encode(self, x, **_):
        space, time = self.spatial_compression_ratio, self.temporal_compression_ratio
        frames = [(x.shape[2] - 1) // time + 1] if x.ndim == 5 else []
        shape = len(x), self.channels, *frames, x.shape[-2] // space, x.shape[-1] // space
        return Encoded(noise(*shape).to(x.dtype))

    def decode(self, x, *_, **__):
        space, time = self.spatial_compression_ratio, self.temporal_compression_ratio
        frames = (x.shape[2] - 1) * time + 1
        video = x.new_zeros(len(x), 3, frames, x.shape[3] * space, x.shape[4] * space)
        return type("Decoded", (tuple,), {"sample": video})([video])


class SafetyChecker:
    """Cosmos' pipelines refuse to run without one."""

    def to(self, *_):
        return self

    def check_text_safety(self, _):
        return True


class Connectors(nn.Module):
    """LTX-2's, which make the prompts for the video and for its audio."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    dtype, device = Vae.dtype, Vae.device

    def forward(self, embeds, mask, **_):
        return embeds, embeds, mask


class ImageEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    dtype, device = Vae.dtype, Vae.device

    def forward(self, *_, **__):
        embeds = noise(1, 2, 8).to(self.dtype)
        return SimpleNamespace(last_hidden_state=embeds, hidden_states=[embeds] * 2)


class ImageProcessor(dict):
    def __call__(self, *_, **__):
        return self

    def to(self, *_, **__):
        return self

    preprocess = __call__


class AudioVae(Vae):
    def __init__(self, channels):
        super().__init__(channels)
        self.latents_mean, self.latents_std = torch.zeros(4), torch.ones(4)


class TemporalUpsampler(ImageEncoder):
    def forward(self, latents):
        return latents.repeat_interleave(2, 2)[:, :, 1:]


class TextConditioner(ImageEncoder):
    def forward(self, source_hidden_states, **_):
        return source_hidden_states
