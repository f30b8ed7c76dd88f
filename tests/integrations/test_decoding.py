"""Fast decoding, beside diffusers' own VAE."""

import warnings

import pytest
import torch
from diffusers import AutoencoderKLWan
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveate
from foveate import ranks
from foveate.integrations import decoding
from foveate.integrations.decoding import fast_decoding
from foveate.integrations.wan_decoder import activate_in_pytorch
from foveate.kernels.vae import activate
from tests import oracle, processes, wans
from tests.oracle import DEVICE

VAES = {
    "2.1": {},
    "2.2": {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12},
}


def vae_of(version="2.1", device=DEVICE):
    torch.manual_seed(0)
    spatial = 8 * VAES[version].get("patch_size", 1)
    sizes = {"base_dim": 4, "z_dim": 4, "num_res_blocks": 1, "scale_factor_spatial": spatial}
    vae = AutoencoderKLWan(**sizes, **VAES[version]).eval().requires_grad_(False)
    for name, weight in vae.named_parameters():
        if name.endswith("gamma"):
            weight.uniform_(0.5, 1.5)
    vae.tile_sample_min_height, vae.tile_sample_min_width = 3 * spatial, 4 * spatial
    vae.tile_sample_stride_height, vae.tile_sample_stride_width = 2 * spatial, 2 * spatial
    return vae.to(device)


@pytest.fixture
def precision(monkeypatch):
    return lambda dtype: monkeypatch.setattr(decoding, "precision_on", lambda _: dtype)


@pytest.mark.parametrize("version", VAES)
@pytest.mark.parametrize(("frames", "tiled"), [(1, False), (4, False), (2, True)])
def test_in_float32_the_video_is_that_of_diffusers(version, frames, tiled, precision):
    precision(torch.float32)
    vae, latents = vae_of(version), torch.randn(2 - tiled, 4, frames, 5, 7, device=DEVICE)
    vae.use_tiling = tiled
    with sdpa_kernel(SDPBackend.MATH):  # a GPU's other kernels refuse a tile of one latent
        want = vae.decode(latents).sample
        with fast_decoding(vae):
            (got,) = vae.decode(latents, return_dict=False)
    assert got.shape == want.shape and oracle.error(got, want) < (3e-3 if got.is_cuda else 1e-5)
    assert "_decode" not in vars(vae)


@pytest.mark.parametrize("version", VAES)
def test_in_16_bits_it_errs_no_more_than_diffusers_does(version, precision):
    precision(torch.float16)
    vae, latents = vae_of(version), torch.randn(1, 4, 3, 5, 7, device=DEVICE)
    want = vae_of(version).double().decode(latents.double()).sample
    with fast_decoding(vae):
        got = vae.decode(latents).sample
    assert vae.dtype == got.dtype == torch.float32
    assert 0 < oracle.error(got, want) <= oracle.error(vae.half().decode(latents.half())[0], want)


def test_an_overflow_is_decoded_again_in_float32_and_told(precision):
    precision(torch.float16)
    vae, latents = vae_of(), torch.randn(1, 4, 2, 3, 3, device=DEVICE)
    vae.decoder.up_blocks[1].resnets[0].conv2.weight *= 1e6
    want = vae.decode(latents).sample
    with fast_decoding(vae), pytest.warns(UserWarning, match="again in float32"):
        assert oracle.error(vae.decode(latents).sample, want) < 3e-3
    with fast_decoding(vae), warnings.catch_warnings(action="error"):
        assert vae.decode(latents * torch.nan).sample.isnan().all()  # which float32 cannot mend


@pytest.mark.parametrize("channels", [3, 96, 640])
@pytest.mark.parametrize("adds", [False, True])
def test_the_kernel_equals_pytorch(channels, adds):
    x, residual, out, want = torch.randn(4, 2, 3, 11, channels, device=DEVICE).half()
    bias, gain = 3 * torch.randn(2, channels, device=DEVICE)
    own, residual = x.clone(), residual if adds else None
    activate(own, bias, residual, gain, out)
    activate_in_pytorch(x, bias, residual, gain, want)
    assert torch.equal(own, x) and oracle.error(out, want.double()) < 1e-3


def test_apply_decodes_fast_only_if_asked_and_until_it_is_removed():
    pipe, calls = wans.pipeline(with_vae=True), []
    pipe.vae.decoder.register_forward_hook(lambda *_: calls.append(1))

    def decodes_with_diffusers():
        calls.clear()
        torch.testing.assert_close(wans.sample(pipe, output_type="pt"), want, atol=1e-4, rtol=0)
        return bool(calls)

    want = wans.sample(pipe, output_type="pt")
    with foveate.apply(pipe):
        assert decodes_with_diffusers()
    with foveate.apply(pipe, fast_decode=True):
        assert not decodes_with_diffusers()
        with pytest.warns(UserWarning, match="gradients are enabled"):
            assert pipe.vae.decode(torch.randn(1, 16, 1, 2, 2, requires_grad=True))[0].requires_grad
    assert decodes_with_diffusers()
    with pytest.raises(ValueError, match="needs a pipeline with its VAE"):
        foveate.apply(pipe.transformer, fast_decode=True)
    pipe.vae = torch.nn.Identity()
    with pytest.raises(ValueError, match="is for Wan's VAE"):
        foveate.apply(pipe, fast_decode=True)


def share_tiles(version):
    with ranks.launched(), pytest.MonkeyPatch.context() as patch:
        pipe, tiles, decode = wans.pipeline(), [], decoding.WanDecoder.__call__
        pipe.vae, latents = vae_of(version, "cpu"), torch.randn(1, 4, 2, 5, 7)
        patch.setattr(decoding.WanDecoder, "__call__", lambda *x: tiles.append(1) or decode(*x))
        with foveate.apply(pipe, group=ranks.everyone(), fast_decode=True):
            got = pipe.vae.decode(latents).sample
        assert len(tiles) == 12 // ranks.count()
        assert oracle.error(got, pipe.vae.tiled_decode(latents).sample) < 1e-5


@processes.cpu_ranks
@pytest.mark.parametrize(("version", "count"), [("2.1", 3), ("2.2", 2)])
def test_ranks_share_the_tiles_and_each_gets_the_tiled_video_of_diffusers(version, count):
    assert processes.as_ranks(count, share_tiles, version) == [0] * count
