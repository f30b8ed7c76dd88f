import json

import pytest

from foveate.data.manifest import Clip, read_manifest

CLEAN = 'file_name,caption\nsub/a.mp4,"Café, [bold]at night"\nb.mp4,Two\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        ("My clips\n\n" + CLEAN + "\n,\n").encode(),
        "Video; Prompt ;score\nsub\\a.mp4;Café, [bold]at night;1\nb.mp4;Two;2".encode(),
        "text\tFile Name\nCafé, [bold]at night\tsub/a.mp4\nTwo\tb.mp4\n".encode(),
    ],
)
def test_manifests_as_people_save_them_read_the_same(tmp_path, content):
    (tmp_path / "Metadata.csv").write_bytes(content)
    want = [Clip(tmp_path / "sub/a.mp4", "Café, [bold]at night"), Clip(tmp_path / "b.mp4", "Two")]
    assert read_manifest(tmp_path) == want


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "needs a header row"),
        (b"name,words\na.mp4,One", "needs a header row"),
        (b"file_name,caption\n", "lists no clips"),
        (b"file_name,caption\na.mp4,One, two", "line 2: more cells"),
        (b"file_name,caption\na.mp4,One\nb.mp4", "line 3: a file name and a caption"),
        (b'file_name,caption\na.mp4,"One\nb.mp4,Two\n', "line 3"),
        (CLEAN.encode("cp1252"), "line 2, is not UTF-8"),
    ],
)
def test_a_manifest_that_cannot_be_read_names_the_cause(tmp_path, content, cause):
    (tmp_path / "metadata.csv").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_manifest(tmp_path)


ROWS = [("a", "One, two"), ("b", "Três")]


def lines(form):
    return "".join(form.format(*row) + "\n" for row in ROWS)


def objects(path_key, caption_key, wrap=str):
    return [{path_key: f"{name}.mp4", caption_key: wrap(text), "fps": 24} for name, text in ROWS]


@pytest.mark.parametrize(
    ("inside", "files"),
    [
        ("", {"a.txt": "One, two\r\n", "b.TXT": "Três", "._a.txt": "junk", "a.json": "{}"}),
        ("deep/er", {"deep/er/a.txt": "One, two", "deep/er/b.txt": "Três", "c.mp4": ""}),
        ("", {"set.jsonl": "\n\n".join(map(json.dumps, objects("video_path", "caption")))}),
        ("videos", {"videos.txt": lines("videos\\{}.mp4"), "prompts.txt": lines("{1}") + "\n"}),
        ("", {"videos.txt": lines("{}.mp4"), "captions.txt": lines("{1}")}),
        ("", {"metadata.json": json.dumps(objects("video", "prompt")), "other.csv": "a"}),
        ("", {"metadata.jsonl": "\n".join(map(json.dumps, objects("File_Name", "text")))}),
        ("videos", {"videos2caption.json": json.dumps(objects("path", "cap", lambda t: [t]))}),
        ("video", {"OpenVid-1M.csv": "video,caption,motion score\n" + lines('{}.mp4,"{}",1.5')}),
        ("videos/007", {"train.csv": "videoid,name,page_dir\n" + lines('{},"{}",007')}),
    ],
)
def test_every_layout_gives_the_same_clips(tmp_path, inside, files):
    want = [Clip(tmp_path / inside / f"{name}.mp4", caption) for name, caption in ROWS]
    (tmp_path / inside).mkdir(parents=True, exist_ok=True)
    for clip in want:
        clip.path.touch()
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    assert read_manifest(tmp_path) == want


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"videos.txt": "a.mp4\nb.mp4", "prompt.txt": "One"}, r"2 lines, and prompt\.txt has 1"),
        ({"videos.txt": "a.mp4"}, "needs one of prompts"),
        ({"metadata.jsonl": '{"video": "a", "text": "b"}\n{"video":'}, "line 2, is not JSON"),
        ({"metadata.json": '[{"video": "a", "text": "b"}, {"video": 3}]'}, "entry 2: a file name"),
        ({"a.csv": CLEAN, "b.csv": CLEAN}, r"several manifests \(a\.csv, b\.csv\)"),
        ({"clips.csv": "name,words\n"}, r"clips\.csv needs a header row"),
    ],
)
def test_a_broken_or_ambiguous_layout_names_the_cause(tmp_path, files, cause):
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        read_manifest(tmp_path)


def test_one_of_several_manifests_can_be_named(tmp_path):
    (tmp_path / "a.csv").write_bytes(CLEAN.encode())
    (tmp_path / "b.csv").write_text("video,text\nc.mp4,Three")
    assert read_manifest(tmp_path / "b.csv") == [Clip(tmp_path / "c.mp4", "Three")]


def test_a_missing_manifest_says_what_is_needed(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no metadata\.csv"):
        read_manifest(tmp_path)
