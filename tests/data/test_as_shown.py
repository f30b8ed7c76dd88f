"""Pictures, videos and prompts come out as people see them."""

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from foveate.data.clips import Data, survey
from foveate.data.manifest import Clip, read_manifest
from foveate.data.video import inspect_video, read_video, write_video
from foveate.fidelity import psnr
from foveate.generate.prompts import read_prompts

GREEN = 40, 200, 60
# Its Y, Cb and Cr in the limited range, by the standards' formulas.
BT709, BT601 = (150, 83, 63), (133, 90, 68)


def coded(path, ycc, size, **tags):
    with av.open(str(path), "w") as container:
        container.metadata["title"] = "cafe"
        stream = container.add_stream("libx264", 16, options={"qp": "0"})
        stream.height, stream.width, stream.pix_fmt = *size, "yuv444p"
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        planes = np.array(ycc, np.uint8)[:, None, None] * np.ones(size, np.uint8)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv444p")))
        container.mux(stream.encode())
    return path


def colour(path):
    return read_video(path, 1, 16, 16).flatten(0, 2).float().mean(0).tolist()


@pytest.mark.parametrize(
    ("ycc", "size", "tags"),
    [
        (BT709, (720, 1280), {}),
        (BT601, (480, 640), {}),
        (BT709, (64, 64), {"colorspace": 1}),
        (BT601, (720, 1280), {"colorspace": 6}),
        ((136, 85, 59), (64, 64), {"colorspace": 6, "color_range": 2}),
    ],
)
def test_a_videos_colours_follow_its_tags_or_its_size(tmp_path, ycc, size, tags):
    assert colour(coded(tmp_path / "a.mp4", ycc, size, **tags)) == pytest.approx(GREEN, abs=3)


def test_a_written_video_is_tagged_and_has_the_standards_values(tmp_path):
    write_video(tmp_path / "a.mp4", torch.tensor(GREEN).byte().expand(2, 64, 64, 3), 16)
    with av.open(str(tmp_path / "a.mp4")) as container:
        frame = next(container.decode(video=0))
        assert (frame.colorspace, frame.color_range) == (1, 1)
        assert [bytes(plane)[0] for plane in frame.planes] == pytest.approx(BT709, abs=2)


@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_is_named(tmp_path, transfer):
    with pytest.raises(ValueError, match="HDR"):
        inspect_video(coded(tmp_path / "a.mp4", BT709, (64, 64), color_trc=transfer), 1)


def test_a_title_in_another_encoding_does_no_harm(tmp_path):
    path = coded(tmp_path / "a.avi", BT601, (64, 64))
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert colour(path) == pytest.approx(GREEN, abs=3)


def smooth(height=32, width=48):
    fine = torch.nn.functional.interpolate(torch.rand(1, 3, 3, 3), (height, width), mode="bilinear")
    return fine.movedim(1, -1).mul(255).byte()


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((-1, 0, 0, 1), lambda x: x.flip(2)),
        ((1, 0, 0, -1), lambda x: x.flip(1)),
        ((0, 1, 1, 0), lambda x: x.transpose(1, 2)),
    ],
)
def test_a_mirrored_video_is_shown_mirrored(tmp_path, matrix, shown):
    write_video(path := tmp_path / "a.mp4", video := smooth(), 16)
    raw = bytearray(path.read_bytes())
    for place, value in zip((0, 1, 3, 4), matrix, strict=True):
        start = raw.index(b"tkhd") + 44 + 4 * place
        raw[start : start + 4] = (value << 16).to_bytes(4, "big", signed=True)
    path.write_bytes(raw)
    assert psnr(read_video(path, 1, *shown(video).shape[1:3]), shown(video)) > 30


@pytest.mark.parametrize(
    ("orientation", "shown"),
    [
        (2, lambda x: x.flip(2)),
        (5, lambda x: x.transpose(1, 2)),
        (6, lambda x: x.rot90(-1, (1, 2))),
    ],
)
def test_a_pictures_orientation_is_followed(tmp_path, orientation, shown):
    stored, exif = smooth(), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored[0].numpy()).save(tmp_path / "a.jpg", exif=exif, quality=98)
    assert inspect_video(tmp_path / "a.jpg", 5) == shown(stored).shape[:3]
    assert psnr(read_video(tmp_path / "a.jpg", 1, *shown(stored).shape[1:3]), shown(stored)) > 35


def test_transparency_depth_and_profiles(tmp_path):
    Image.new("RGBA", (16, 16), (*GREEN, 0)).save(tmp_path / "hidden.png")
    Image.new("P", (16, 16), 0).save(tmp_path / "hidden.gif", transparency=0)
    Image.fromarray(np.full((16, 16), 0x4000, np.uint16)).save(tmp_path / "deep.png")
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # With its red and blue primaries swapped.
    swapped = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    Image.new("RGB", (16, 16), GREEN[::-1]).save(tmp_path / "profile.png", icc_profile=swapped)
    wanted = {"hidden.png": [255] * 3, "hidden.gif": [255] * 3, "deep.png": [64] * 3}
    for name, want in (wanted | {"profile.png": GREEN}).items():
        assert colour(tmp_path / name) == pytest.approx(want, abs=2), name


def test_half_a_picture_is_skipped_by_name_and_many_faults_are_counted(tmp_path, capsys):
    Image.fromarray(smooth(64, 64)[0].numpy()).save(whole := tmp_path / "whole.jpg")
    (tmp_path / "half.jpg").write_bytes(whole.read_bytes()[:-200])
    names = "whole.jpg", "half.jpg", *(f"{n}.mp4" for n in range(99))
    found = survey([Clip(tmp_path / n, "a") for n in names], Data(sizes=((16, 16),), frames=(1,)))
    said = capsys.readouterr().err
    assert len(found.skipped) == 100 and "half.jpg: " in said and "80 more" in said


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"prompt": "a dog, running"}\n{"Caption": "rain"}\n'),
        ("a.json", '["a dog, running", "rain"]'),
        ("a.json", '[{"prompt_en": "a dog, running"}, {"prompt_en": "rain"}]'),
        ("a.csv", 'id;Prompt\r\n1;a dog, running\r\n\r\n2;"rain"\r\n'),
        ("a.txt", "a dog, running \r\n\r\nrain"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_prompts_are_read_as_manifests_are(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == ["a dog, running", "rain"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "file_name,caption,\na.png,A dog, outdoors\n", "line 2: more cells"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"video": "a", "caption": 1}\n' * 5000, "entry 3: .* 4,997 more"),
    ],
    ids=["ambiguous", "nested", "many"],
)
def test_a_bad_table_gets_one_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    for read in (read_manifest, read_prompts):
        with pytest.raises(ValueError, match=message):
            read(tmp_path / name)


def test_links_are_followed_once_and_a_blank_caption_is_told(tmp_path, capsys):
    for name in ("set/near/a", "set/near/b", "far/c", "far/d"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.mp4").touch()
        (tmp_path / f"{name}.txt").write_text(" \n" if name[-1] == "b" else name)
    for link, target in (("set/link", "far"), ("far/loop", "set"), ("set/up", ".")):
        (tmp_path / link).symlink_to(tmp_path / target)
    assert sorted(clip.path.stem for clip in read_manifest(tmp_path / "set")) == [*"abcd"]
    assert "b.txt: the caption is empty" in capsys.readouterr().err
