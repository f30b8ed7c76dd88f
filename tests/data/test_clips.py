import os
from fractions import Fraction
from pathlib import Path

import av
import pytest
import torch
from PIL import Image

from foveate.data.cache import Cache, load
from foveate.data.clips import Data, survey
from foveate.data.codec import Codec
from foveate.data.encoders import Builtin
from foveate.data.manifest import Clip, read_manifest
from foveate.data.text import encode_text
from foveate.data.video import Facts, inspect_video, read_video, write_video
from foveate.fidelity import psnr


def smooth_video(frames, height=32, width=48):
    coarse = torch.rand(frames, 3, 2, 3) * 255
    fine = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    return fine.permute(0, 2, 3, 1).to(torch.uint8)


def test_a_written_video_is_h264_and_reads_back(tmp_path):
    video = smooth_video(5)
    write_video(tmp_path / "a:b.mp4", video, 16)
    with av.open(str(tmp_path / "a:b.mp4")) as container:
        stream = container.streams.video[0]
        assert (stream.codec.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 16)
    assert psnr(read_video(tmp_path / "a:b.mp4", 99, 32, 48), video) > 30
    assert psnr(read_video(tmp_path / "a:b.mp4", 2, 32, 32), video[:2, :, 8:40]) > 30
    assert [file.name for file in tmp_path.iterdir()] == ["a:b.mp4"]


def test_a_phones_rotation_is_undone(tmp_path):
    video, path = smooth_video(2), tmp_path / "turned.mp4"
    write_video(path, video, 16)
    # The track's matrix, as a phone held upright writes it: show this turned a quarter clockwise.
    raw = bytearray(path.read_bytes())
    matrix = raw.index(b"tkhd") + 44
    for place, value in {0: 0, 1: 1 << 16, 3: -1 << 16, 4: 0}.items():
        raw[matrix + 4 * place : matrix + 4 * place + 4] = value.to_bytes(4, "big", signed=True)
    path.write_bytes(raw)
    assert psnr(read_video(path, 2, 48, 32), video.rot90(-1, (1, 2))) > 30
    assert inspect_video(path, 9) == (2, 48, 32)


def test_each_clip_is_kept_trimmed_or_skipped_and_named(tmp_path, capsys):
    clips = [Clip(tmp_path / f"{name}.mp4", "") for name in (1, 16, 17, 50, "corrupt", "absent")]
    for clip in clips[:4]:
        write_video(clip.path, smooth_video(int(clip.path.stem)), 16)
    clips[4].path.write_bytes(b"not a video")
    data = Data(sizes=[(32, 48)], frames=[17], clip_frames=20)
    found = survey(clips, data)
    assert [(p.clip.path.stem, p.frames) for p in found.training] == [("17", 17), ("50", 20)]
    assert [(p.clip.path.stem, p.start, p.frames) for p in found.held_out] == [("50", 20, 17)]
    said = capsys.readouterr().err
    for words in (
        "16.mp4: it has 16 of the 17",
        "corrupt.mp4",
        "absent.mp4",
        "2 of 6 clips, 1 trim",
    ):
        assert words in said
    with pytest.raises(ValueError, match="none of the 2 clips"):
        survey(clips[:2], data)


def test_clips_fall_into_buckets_by_shape_size_and_length(tmp_path):
    shapes = {"wide": (9, 64, 120), "tall": (20, 130, 60), "little": (5, 40, 70)}
    for name, shape in shapes.items():
        write_video(tmp_path / f"{name}.mp4", smooth_video(*shape), 16)
    Image.fromarray(smooth_video(1, 64, 128)[0].numpy()).save(tmp_path / "still.jpg")
    (tmp_path / "wide.jpg").write_bytes(b"a thumbnail")
    for name in (*shapes, "still"):
        (tmp_path / f"{name}.txt").write_text(name)
    data = Data(sizes=[(48, 96), (96, 48), (32, 64)], frames=[5, 9], fps=16)
    found = survey(read_manifest(tmp_path), data)
    assert {piece.clip.caption: piece.bucket for piece in found.training} == {
        "wide": (9, 48, 96),
        "tall": (9, 96, 48),
        "little": (5, 32, 64),
        "still": (1, 48, 96),
    }
    assert all(piece.read(16).shape[:3] == piece.bucket for piece in found.training)


def test_whole_clips_are_held_out_when_none_has_frames_to_spare():
    clips = [Clip(Path(f"{number}.mp4"), "") for number in range(120)]
    found = survey(clips, Data(sizes=[(32, 48)], frames=[5]), lambda *_: Facts(5, 32, 48))
    assert len(found.held_out) == 2
    assert sorted(p.clip for p in found.training + found.held_out) == sorted(clips)


@pytest.mark.parametrize(
    ("milliseconds", "fps", "want"),
    [
        ([0, 100, 200, 300], 10, [0, 1, 2, 3]),
        ([0, 33, 67, 100, 133, 167, 200], 10, [0, 3, 6]),
        ([0, 100, 200], 30, [0, 0, 1, 1, 1, 2, 2, 2]),
        ([500, 520, 540, 600, 810, 900], 10, [0, 3, 3, 4, 5]),
    ],
)
def test_frames_are_resampled_by_their_timestamps(tmp_path, milliseconds, fps, want):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, options={"crf": "0"})
        stream.width = stream.height = 16
        stream.codec_context.time_base = Fraction(1, 1000)
        for number, time in enumerate(milliseconds):
            picture = torch.full((16, 16, 3), 30 * number, dtype=torch.uint8).numpy()
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    video = read_video(tmp_path / "a.mp4", 99, 16, 16, fps)
    assert (video[:, 0, 0, 0] / 30).round().tolist() == want


def test_the_cache_encodes_once_and_notices_every_change(tmp_path, monkeypatch):
    path, video = tmp_path / "a.bmp", smooth_video(2)
    encoder, cache, encoded = Builtin(Codec.fit([video])), Cache(tmp_path / "cache"), []
    real = Builtin.encode
    monkeypatch.setattr(Builtin, "encode", lambda *x: encoded.append(1) or real(*x))

    def item(caption="one", size=(32, 48), encoder=encoder):
        found = survey([Clip(path, caption)], Data(sizes=[size], frames=[1]), cache.inspect)
        return cache.items(encoder, found.training, None, cache.texts(encoder, [caption]))[0]

    Image.fromarray(video[0].numpy()).save(path)
    first, stat = item(), path.stat()
    assert item() == first and item("two").text != first.text and len(encoded) == 1
    first.latents.write_bytes(b"damaged")
    torch.testing.assert_close(
        load(item().latents)["value"], encoder.codec.encode(video[:1]).half()
    )
    assert item(size=(16, 16)).latents != first.latents
    assert item(encoder=Builtin(Codec.fit([video[1:]]))).latents != first.latents
    # Other pixels under the same name, size and time of modification.
    Image.fromarray(video[1].numpy()).save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    torch.testing.assert_close(
        load(item().latents)["value"], encoder.codec.encode(video[1:]).half()
    )


@pytest.mark.parametrize("video", [smooth_video(8), torch.full((1, 8, 8, 3), 7, dtype=torch.uint8)])
def test_the_codec_round_trips_after_saving(tmp_path, video):
    Codec.fit([video]).save(tmp_path / "codec")
    codec = Codec.load(tmp_path / "codec")
    assert codec.encode(video).shape == (16, len(video), video.shape[1] // 8, video.shape[2] // 8)
    assert psnr(codec.decode(codec.encode(video)), video) > 38


@pytest.mark.skipif("FOVEATE_TEST_CLIPS" not in os.environ, reason="FOVEATE_TEST_CLIPS is not set")
def test_the_codec_keeps_real_footage_recognisable():
    clips = read_manifest(Path(os.environ["FOVEATE_TEST_CLIPS"]))
    videos = torch.cat([read_video(clip.path, 1, 256, 512) for clip in clips])
    codec = Codec.fit(videos.split(1))
    assert psnr(codec.decode(codec.encode(videos)), videos) > 27


def test_the_text_encoder_never_changes():
    vectors = encode_text("ABC, def!")
    # SHA-256 of "abc" begins with the byte 0xba.
    assert vectors[0, :8].tolist() == [-1, 1, -1, 1, 1, 1, -1, 1]
    assert vectors.abs().sum(1).tolist() == [256, 256] + [0] * 30
    assert encode_text("word " * 99).shape == (32, 256) and not encode_text("").any()


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "flv", "h264"])
def test_every_container_gives_the_same_frames_at_a_rate(tmp_path, suffix):
    with av.open(str(path := tmp_path / f"a.{suffix}"), "w") as container:
        stream = container.add_stream("libx264", 30, options={"crf": "0"})
        stream.width = stream.height = 16
        for number in range(15):
            picture = torch.full((16, 16, 3), 16 * number, dtype=torch.uint8).numpy()
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    for fps, want in {30: range(15), 10: range(0, 15, 3), 9: [0, 3, 7, 10, 13]}.items():
        video = read_video(path, 99, 16, 16, fps)
        assert (video[:, 0, 0, 0] / 16).round().tolist() == list(want)
    if suffix in ("ts", "h264"):  # which people join end to end
        path.write_bytes(2 * path.read_bytes())
        video = read_video(path, 99, 16, 16, 10)
        assert (video[:, 0, 0, 0] / 16).round().tolist() == 2 * [0, 3, 6, 9, 12]
