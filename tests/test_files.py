import pytest
import torch

from foveate import files


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    files.write_text(tmp_path / "a", "old")
    with pytest.raises(OSError, match="disk full"), files.replacing(tmp_path / "a") as draft:
        draft.write_text("half")
        raise OSError("disk full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a", "old")]


@pytest.mark.parametrize(
    ("write", "read", "content"),
    [
        (files.write_json, files.read_json, {"a": 1}),
        (files.write_tensors, files.read_tensors, {"a": torch.tensor(1)}),
    ],
)
def test_other_formats_later_versions_and_damage_are_refused(tmp_path, write, read, content):
    path = tmp_path / "file"
    write(path, "kind", 2, content)
    assert read(path, "kind", 2) == content
    with pytest.raises(ValueError, match="is not a other file"):
        read(path, "other", 2)
    with pytest.raises(ValueError, match="has format version 2"):
        read(path, "kind", 1)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ValueError, match=r"damaged|not valid JSON"):
        read(path, "kind", 2)


def test_what_a_killed_writer_left_is_removed_before_the_same_file_is_written(tmp_path):
    killed, running = files.replacing(tmp_path / "a.mp4"), files.replacing(tmp_path / "b.mp4")
    (left := killed.__enter__()).write_text("half")
    (other := running.__enter__()).write_text("half")
    files.prepare_output(tmp_path / "a.mp4")
    assert not left.parent.exists() and other.exists()
