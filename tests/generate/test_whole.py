"""Pipelines that the commands have no code for, beside the same calls in plain diffusers."""

import diffusers
import pytest
import torch
from PIL import Image

import foveate
from foveate.data.video import read_video, write_video
from foveate.generate.compare import compare_subject
from foveate.generate.loading import load_subject
from foveate.generate.stages import timed_stages
from foveate.runtime.model import Variant
from tests import families, oracle

pytestmark = oracle.cpu_sampling
VIDEO = {"frames": 9, "height": 48, "width": 80, "steps": 3}
CALL = {"prompt": "cat", "height": 48, "width": 80, "num_inference_steps": 3, "output_type": "pt"}


def seeded():
    return {"generator": torch.Generator().manual_seed(7), **CALL}


def assert_same(subject, frames):
    assert (subject.cases[0].video() - 255 * frames.permute(0, 2, 3, 1)).abs().max() < 0.51


@pytest.fixture(scope="module")
def from_image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cogvideox")
    parts = families.build(lambda: families.cogvideox(in_channels=32)).components
    (pipe := diffusers.CogVideoXImageToVideoPipeline(**parts)).save_pretrained(folder)
    families.IMAGE.save(folder / "first.png")
    return pipe, folder, {**VIDEO, "image": str(folder / "first.png")}


@pytest.mark.parametrize("offload", ["auto", "model", "group"])
def test_a_pipeline_of_another_class_gives_its_own_video(from_image, offload):
    pipe, folder, video = from_image
    subject = load_subject(str(folder), ["cat"], 7, video, offload=offload)
    with timed_stages(subject.pipeline) as stages:
        assert_same(subject, pipe(image=families.IMAGE, num_frames=9, **seeded()).frames[0])
    assert stages.start < stages.first < stages.last < stages.end and subject.fps == 8


def test_it_is_compared_with_sparse_attention(from_image, tmp_path):
    subject = load_subject(str(from_image[1]), ["cat"], 0, from_image[2])
    config = foveate.Config(keep=0.2, dispatch="sparse")
    (row,) = compare_subject(subject, config, Variant(), tmp_path)["videos"]
    assert row["keep"] < 0.5 and (tmp_path / "compare.html").is_file()


def test_another_class_takes_the_same_weights_and_a_video_as_an_argument(pretrained, tmp_path):
    clip = torch.randint(256, (9, 48, 80, 3), dtype=torch.uint8)
    write_video(file := tmp_path / "a.mp4", clip, 16)
    more, kind = [f"video={file}", "strength=0.7"], "WanVideoToVideoPipeline"
    video = {name: value for name, value in VIDEO.items() if name != "frames"}
    subject = load_subject(str(pretrained), ["cat"], 7, video, pipeline=kind, argument=more)
    frames = [*map(Image.fromarray, read_video(file, 9, 48, 80).numpy())]
    pipe = getattr(diffusers, kind).from_pretrained(pretrained)
    assert_same(subject, pipe(frames, strength=0.7, **seeded()).frames[0])


def test_a_modular_pipeline_takes_its_guidance_through_its_guider(pretrained, tmp_path):
    pipe = diffusers.ModularPipeline.from_pretrained(str(pretrained))
    pipe.load_components()
    pipe.save_pretrained(str(tmp_path))
    (tmp_path / "model_index.json").unlink(missing_ok=True)
    subject = load_subject(str(tmp_path), ["cat"], 7, {**VIDEO, "guidance": 2.0})
    pipe.update_components(guider=diffusers.ClassifierFreeGuidance(2.0))
    assert_same(subject, pipe(num_frames=9, **seeded(), output="videos")[0])


@pytest.mark.parametrize(
    ("video", "options", "cause"),
    [
        ({"image": None}, {}, "needs --image"),
        ({"guidance_2": 2}, {}, "takes no --guidance-2"),
        ({"steps": 0}, {}, "at least 1"),
        ({}, {"argument": ["speed=2"]}, "a name among .*eta"),
        ({}, {"argument": ["latents=absent.mp4"]}, "absent.mp4 cannot be read"),
        ({}, {"pipeline": "Pipe"}, "has no pipeline Pipe"),
    ],
)
def test_a_mistake_is_named_from_the_index_alone(from_image, tmp_path, video, options, cause):
    (tmp_path / "model_index.json").write_bytes((from_image[1] / "model_index.json").read_bytes())
    video = {name: x for name, x in (from_image[2] | video).items() if x is not None}
    with pytest.raises(ValueError, match=cause):
        load_subject(str(tmp_path), ["cat"], 0, video, **options)


def test_a_transformer_that_is_not_supported_is_named_with_the_reason(tmp_path):
    index = (
        '{"_class_name": "LattePipeline", "transformer": ["diffusers", "LatteTransformer3DModel"]}'
    )
    (tmp_path / "model_index.json").write_text(index)
    with pytest.raises(ValueError, match="in space and in time by turns"):
        load_subject(str(tmp_path), ["cat"], 0, {})
