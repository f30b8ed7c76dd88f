"""The files and options that users add to a checkpoint, beside plain diffusers."""

import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import foveate
from foveate import Config
from foveate.data import runs
from foveate.generate.loading import load_sampler, load_subject
from foveate.integrations.wan_decoder import WanDecoder
from foveate.pipelines import memory, spec_for
from foveate.pipelines.spec import Example
from foveate.train.trainer import train
from tests import families, oracle, wans
from tests.train.test_tuning import tuning

pytestmark = oracle.cpu_sampling
SIZE = {"frames": 5, "height": 32, "width": 48, "steps": 4}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    families.build(families.wan_two).save_pretrained(folder := tmp_path_factory.mktemp("two"))
    return folder


def ours(model, *loras, request=None, **options):
    sampler = load_sampler(str(model), *loras, **options)
    return sampler.denoise(sampler.request(prompt="cat", **SIZE, **request or {}), None)


def theirs(pipe, **options):
    size = {"num_frames": 5, "height": 32, "width": 48}
    return families.sample(pipe, "cat", 4, **size, **options)[0]


def lora_file(path, key="transformer.blocks.0.attn1.to_v.{}.weight"):
    down, up = torch.randn(2, 2, 32, generator=torch.Generator().manual_seed(0)) / 2
    save_file({key.format("lora_A"): down.clone(), key.format("lora_B"): up.T.contiguous()}, path)
    return path, up.T @ down


def test_loras_go_to_their_experts_at_their_strengths(two, tmp_path):
    (high, change), (low, _), (plain, _) = (
        lora_file(tmp_path / f"{name}.safetensors")
        for name in ("a_high_noise", "StyleLowNoise", "slow")
    )
    pipe = diffusers.WanPipeline.from_pretrained(two)
    pipe.transformer.blocks[0].attn1.to_v.weight.data += (0.5 + 2) * change
    pipe.transformer_2.blocks[0].attn1.to_v.weight.data += (1 + 2) * change
    want = theirs(pipe, guidance_scale=4, guidance_scale_2=3)
    assert oracle.error(ours(two, f"{high}:0.5", low, f"{plain}:2:both"), want) < 1e-5
    with pytest.raises(ValueError, match="adding :high"):
        load_sampler(str(two), plain)


def test_diffsynths_format_loads_and_a_larger_models_lora_is_refused(pretrained, tmp_path):
    usual, _ = lora_file(tmp_path / "a.safetensors")
    other, _ = lora_file(tmp_path / "b.safetensors", "blocks.0.self_attn.v.{}.default.weight")
    assert torch.equal(ours(pretrained, other), ours(pretrained, usual))
    larger, _ = lora_file(tmp_path / "c.safetensors", "transformer.blocks.7.attn1.to_v.{}.weight")
    save_file(load_file(usual) | load_file(larger), both := tmp_path / "d.safetensors")
    with pytest.raises(ValueError, match=r"has no transformer\.blocks\.7"):
        load_sampler(str(pretrained), both)


def test_the_scheduler_and_its_shift(pretrained):
    pipe = diffusers.WanPipeline.from_pretrained(pretrained)
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0)
    assert torch.equal(ours(pretrained, shift=2.0), theirs(pipe))
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 5.0}
    pipe.scheduler = diffusers.UniPCMultistepScheduler(**flow)
    assert torch.equal(ours(pretrained, scheduler="UniPCMultistepScheduler"), theirs(pipe))


def test_a_single_file_and_8_bits(pretrained, tmp_path):
    pipe = diffusers.WanPipeline.from_pretrained(pretrained)
    plain, pipe.transformer = theirs(pipe), wans.transformer().eval()
    save_file(weights := pipe.transformer.state_dict(), file := tmp_path / "a.safetensors")
    assert oracle.error(ours(pretrained, transformer_file=[file]), theirs(pipe)) < 1e-6
    assert 1e-4 < oracle.error(ours(pretrained, fp8=True), plain) < 0.1

    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(packed := tmp_path / "a.gguf", "wan")
    for name, x in weights.items():
        if name.endswith("to_q.weight"):
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(x.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, x.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    assert 0 < oracle.error(ours(pretrained, transformer_file=[packed]), theirs(pipe)) < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheduler": "unipc"}, "like UniPCMultistepScheduler"),
        ({"attention_backend": "quick"}, "one of .*sage"),
        ({"shift": 0}, "above 0"),
        ({"fp8": True, "compile": True}, "drop --fp8 or --compile"),
        ({"offload": "disk"}, "one of auto, none"),
    ],
)
def test_a_bad_option_is_named_before_the_model_is_looked_for(options, message):
    with pytest.raises(ValueError, match=message):
        load_sampler("absent", **options)


@pytest.mark.parametrize(
    ("family", "fps", "video"),
    [(families.wan_per_token, 24, (121, 704, 1280)), (families.cogvideox_1_5, 16, (9, 48, 80))],
)
def test_a_checkpoint_has_its_own_rate_and_size(family, fps, video, tmp_path):
    families.build(family).save_pretrained(tmp_path)
    spec = spec_for(str(tmp_path))
    assert spec.usual()[:2] == (video, fps) and spec.training_defaults()["data"]["fps"] == fps


def test_windows_count_alike_in_a_batch_whether_or_not_their_first_frame_is_given(tmp_path):
    pipe = diffusers.WanPipeline(**families.wan_parts(), expand_timesteps=True)
    pipe.save_pretrained(tmp_path)
    parts = *torch.randn(2, 2, 16, 2, 4, 4), torch.rand(2), torch.randn(2, 5, 32)
    coins, spec = torch.tensor([1.0, -1.0]), spec_for(str(tmp_path))

    def loss(rows):
        example = Example(*(x[rows] for x in parts), {"coin": coins[rows]})
        return spec.loss(pipe.transformer, example).item()

    assert loss([0, 1]) == pytest.approx((loss([0]) + loss([1])) / 2, rel=1e-5)


def test_a_finished_lora_is_a_starting_point(pretrained, clips, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    train(clips, first, tuning(pretrained, tune="lora", lora={"rank": 2}))
    train(clips, second, tuning(first, learning_rate=0))
    torch.testing.assert_close(load_file(second / runs.LORA), load_file(first / runs.LORA))
    shutil.rmtree(first)
    assert not torch.equal(ours(second), ours(pretrained))


def test_pictures_alone_cannot_teach_a_model_that_is_given_a_first_frame(tmp_path):
    families.build(families.wan_image).save_pretrained(tmp_path / "model")
    (tmp_path / "set").mkdir()
    families.IMAGE.save(tmp_path / "set/a.png")
    (tmp_path / "set/a.txt").write_text("cat")
    with pytest.raises(ValueError, match="all pictures"):
        train(tmp_path / "set", tmp_path / "run", tuning(tmp_path / "model", tune="lora"))


@pytest.mark.parametrize("offload", ["model", "group"])
def test_offloading_changes_no_video_in_any_request(two, offload):
    sampler, want = load_sampler(str(two), offload=offload), ours(two)
    assert any(hasattr(sampler.pipeline.transformer, x) for x in ("_hf_hook", "_diffusers_hook"))
    with sampler.accelerated(Config(keep=0.9999, dispatch="sparse")) as handle:
        for _ in range(2):
            got = sampler.denoise(sampler.request(prompt="cat", **SIZE), None)
            assert oracle.error(got, want) < 1e-4
    assert handle.report().sparse_calls == 2 * 4 * 2 * 2


def test_a_text_encoder_with_no_room_comes_by_layers(pretrained, monkeypatch):
    want = ours(pretrained)
    monkeypatch.setattr(memory, "capacity", lambda _: (None, 1000))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    encoder = (sampler := load_sampler(str(pretrained), offload="none")).encoder
    assert torch.equal(sampler.denoise(sampler.request(prompt="cat", **SIZE), None), want)
    layers = encoder.part(encoder.spec.TEXT_PARTS).text_encoder.modules()
    assert sum(hasattr(layer, "_diffusers_hook") for layer in layers) > 4


@pytest.mark.parametrize("fast", [False, True])
def test_a_video_that_does_not_fit_is_decoded_in_tiles(pretrained, capsys, fast, monkeypatch):
    encoder = load_sampler(str(pretrained), fast_decode=fast).encoder
    latents, chunk = torch.randn(16, 2, 4, 6), WanDecoder._chunk
    want = encoder.decode(latents)

    def refuse(*_):
        if not encoder.vae.use_tiling:
            raise torch.OutOfMemoryError

    if fast:
        monkeypatch.setattr(WanDecoder, "_chunk", lambda *x: refuse() or chunk(*x))
    else:
        encoder.vae.decoder.register_forward_pre_hook(refuse)
    assert torch.equal(encoder.decode(latents), want) and "in tiles" in capsys.readouterr().err


def test_a_broken_vae_shows_before_any_denoising(pretrained, tmp_path):
    (file,) = shutil.copytree(pretrained, tmp_path / "m").glob("vae/*.safetensors")
    save_file({n: x.clone() for n, x in load_file(file).items() if "decoder" not in n}, file)
    sampler = load_sampler(str(tmp_path / "m"))
    with pytest.raises(ValueError, match=r"the vae of .* lacks decoder"):
        sampler.prepare(sampler.request(prompt="cat"))


def test_a_bad_request_is_named_before_any_weights_load(pretrained, tmp_path):
    shutil.copytree(pretrained, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(ValueError, match="multiple of 16"):
        load_subject(str(tmp_path / "m"), ["cat"], 0, {"height": 100})


def test_a_sharded_hub_model_in_the_cache_works_offline(pretrained, hub_snapshot):
    pipe = diffusers.WanPipeline.from_pretrained(pretrained)
    pipe.save_pretrained(snapshot := hub_snapshot("some/wan"), max_shard_size="50KB")
    assert list(snapshot.glob("transformer/*.index.json"))
    sampler = load_sampler("some/wan")
    latents = sampler.denoise(request := sampler.request(prompt="cat", **SIZE), None)
    assert torch.equal(latents, theirs(pipe)) and len(sampler.decode(latents, request)) == 5


def test_the_cache_leaves_room_for_one_of_two_offloaded_transformers(two):
    pipe = load_sampler(str(two), offload="model").pipeline
    with foveate.apply(pipe) as handle:
        one = sum(weight.nbytes for weight in pipe.transformer.parameters())
        assert {model.resident().weights for model in handle._models.values()} == {one}
