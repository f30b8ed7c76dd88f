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


def test_a_missing_manifest_says_what_is_needed(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no metadata\.csv"):
        read_manifest(tmp_path)
