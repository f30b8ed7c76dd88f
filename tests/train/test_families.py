"""Each family's LoRA, objective and video, beside its own pipeline in plain diffusers."""

import numpy
import pytest
import torch
from diffusers import WanPipeline

from foveate.data.encoders import Pretrained
from foveate.generate.loading import load_sampler
from foveate.pipelines.spec import Example
from foveate.train.settings import merged
from foveate.train.trainer import train
from tests import families
from tests.families import FAMILIES, IMAGE, SIZE, build, sample, takes_image
from tests.jobs import SETTINGS

SMALL = {"data": {"sizes": [(48, 80)], "frames": [9], "held_out": 0}, "lora": {"rank": 2}}


@pytest.fixture(scope="module", params=[*FAMILIES, families.wan_first_and_last])
def saved(request, tmp_path_factory):
    pipe, folder = build(request.param), tmp_path_factory.mktemp("family")
    pipe.save_pretrained(folder)
    return pipe, folder


def test_a_lora_gives_the_same_video_here_and_in_plain_diffusers(saved, clips, tmp_path):
    (pipe, folder), run = saved, tmp_path / "run"
    second = getattr(pipe, "transformer_2", None) is not None
    given = {"model": str(folder), "tune": "lora", "steps": 2, "learning_rate": 0.05}
    train(clips, run, merged(SETTINGS, SMALL, given, {"transformer": 1 + second, "compile": True}))
    IMAGE.save(image := tmp_path / "first.png")
    sampler = load_sampler(str(run))
    options = dict.fromkeys(families.pictures_of(pipe), str(image))
    request = sampler.request(prompt="red cat", steps=3, **options)
    with sampler.accelerated(sampler.attention) as handle:
        got = sampler(request)
    assert got.shape == (9, 48, 80, 3) and handle.report().dense_calls
    assert len(sampler.encoder.decode(sampler.denoise(request).bfloat16())) >= 9
    if torch.cuda.is_available():
        return  # in 16 bits, which the comparison below would not survive

    def plain(pipe):
        frames = sample(pipe, steps=3, output_type="pt", guidance_scale=request.guidance)[0]
        return 255 * frames.permute(0, 2, 3, 1)[-9:]

    tuned = type(pipe).from_pretrained(folder)
    tuned.load_lora_weights(run, **{"load_into_transformer_2": True} if second else {})
    assert (got - plain(tuned)).abs().max() < 0.6 < (got - plain(pipe)).abs().max()


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU encodes in 16 bits")
def test_training_calls_the_model_as_the_pipeline_does_and_the_target_denoises(saved):
    """The pipeline's second call is redone from a clean video that would have led to it."""
    (pipe, folder), calls = saved, []
    encoder, model = Pretrained(str(folder)), pipe.transformer
    hook = model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    sample(pipe, steps=8, guidance_scale=1)
    theirs, family = calls[1][1], type(encoder.spec).__name__
    video = torch.from_numpy(numpy.array(IMAGE)).expand(SIZE["num_frames"], -1, -1, -1)
    clean, text = encoder.encode(video)[None], dict(encoder.embed("red cat"))
    extra = {name: x[None] for name, x in {**text, **encoder.conditions(video)}.items()}
    level = (theirs["timestep"].max()[None] + 0.5 * (family == "CogVideoXSpec")) / 1000
    example = Example(clean, torch.randn_like(clean), level, extra["value"], extra)
    encoder.spec.loss(model, example)
    hook.remove()
    names = model.forward.__wrapped__.__code__.co_varnames[1:]
    ours = dict(zip(names, calls[-1][0], strict=False)) | calls[-1][1]
    noisy, step = ours.pop("hidden_states"), theirs["timestep"].max()
    for name, value in ours.items():
        if name != "return_dict" and value is not None:
            torch.testing.assert_close(value, theirs[name], check_dtype=False, msg=name)
    assert noisy.shape == theirs["hidden_states"].shape
    if takes_image(pipe):
        given = (
            (slice(None), slice(16, None))
            if noisy.shape[1] > 16
            else (..., 0, slice(None), slice(None))
        )
        torch.testing.assert_close(noisy[given], theirs["hidden_states"][given], atol=1e-4, rtol=0)

    # The output that the scheduler would turn into the clean video has no loss.
    if family == "CogVideoXSpec":
        alpha, wanted = pipe.scheduler.alphas_cumprod[step], clean.transpose(1, 2)
        wanted = torch.cat([wanted[:, : noisy.shape[1] - wanted.shape[1]], wanted], 1)
        best = ((alpha.sqrt() * noisy - wanted) / (1 - alpha).sqrt()).float()
        found = pipe.scheduler.step(best, step, noisy).pred_original_sample
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    else:
        best = (noisy[:, :16] - clean) / level

    def perfect(*_, **__):
        return (best,)

    perfect.config = model.config
    assert encoder.spec.loss(perfect, example) < 1e-8


def test_each_of_two_transformers_gets_its_own_noise_levels(tmp_path):
    build(families.wan_two).save_pretrained(tmp_path)
    spec, normal = Pretrained(str(tmp_path)).spec, torch.randn(20_000)
    whole = (normal + torch.tensor(3.0).log()).sigmoid()
    for transformer, own in ((1, whole[whole >= 0.8]), (2, whole[whole < 0.8])):
        levels = spec.levels(normal, 3.0, 1.0, transformer)
        assert ((levels >= 0.8) == (transformer == 1)).all()
        assert float(levels.median()) == pytest.approx(float(own.median()), abs=0.01)


def test_a_model_for_text_and_images_takes_either(tmp_path):
    WanPipeline(**families.wan_parts(), expand_timesteps=True).save_pretrained(tmp_path)
    IMAGE.save(image := tmp_path / "first.png")
    size, found = {"frames": 5, "height": 48, "width": 80, "steps": 1}, []
    for options in ({}, {"image": str(image)}):
        sampler = load_sampler(str(tmp_path), image=bool(options))
        found.append(sampler.denoise(sampler.request(**size, **options))[:, :1])
    first = sampler.encoder.encode(torch.from_numpy(numpy.array(IMAGE))[None])
    assert [torch.allclose(x.float(), first, rtol=0.01, atol=0.01) for x in found] == [False, True]


def test_a_request_that_does_not_suit_the_family_is_named(saved):
    pipe, folder = saved
    if takes_image(pipe):
        for change, cause in (({}, "give --image"), ({"image": __file__}, "cannot be read")):
            with pytest.raises(ValueError, match=cause):
                load_sampler(str(folder)).request(**change)
    else:
        with pytest.raises(ValueError, match="takes no image"):
            load_sampler(str(folder), image=True)


def test_a_last_frame_is_asked_for_where_it_is_needed_and_refused_where_it_is_not(tmp_path):
    IMAGE.save(image := str(tmp_path / "a.png"))
    cases = (families.wan_first_and_last, None, "give"), (families.wan_image, image, "leave out")
    for family, last, advice in cases:
        build(family).save_pretrained(tmp_path / advice)
        with pytest.raises(ValueError, match=f"{advice} --last-image"):
            load_sampler(str(tmp_path / advice)).request(image=image, last_image=last)
