import os
from pathlib import Path

import av
import pytest
import torch

from foveate.data.clips import Size, encode_clips, fit_codec
from foveate.data.codec import Codec
from foveate.data.manifest import Clip, read_manifest
from foveate.data.text import encode_text
from foveate.data.video import read_video, write_video
from foveate.generate.fidelity import psnr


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


def test_each_clip_is_kept_trimmed_or_skipped_and_named(tmp_path, capsys):
    clips = [Clip(tmp_path / f"{name}.mp4", "") for name in (1, 16, 17, 50, "corrupt", "absent")]
    for clip in clips[:4]:
        write_video(clip.path, smooth_video(int(clip.path.stem)), 16)
    clips[4].path.write_bytes(b"not a video")
    size = Size(17, 20, 32, 48)
    kept = encode_clips(clips, size, fit_codec(clips[2:3], size))
    assert [(clip.path.stem, x.shape[1]) for clip, x in kept] == [("17", 17), ("50", 20)]
    said = capsys.readouterr().err
    for words in (
        "16.mp4: it has 16 of the 17",
        "corrupt.mp4",
        "absent.mp4",
        "2 of 6 clips, 1 trim",
    ):
        assert words in said
    with pytest.raises(ValueError, match="none of the 2 clips"):
        fit_codec(clips[:2], size)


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
