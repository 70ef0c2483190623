"""Writing files."""

import errno
import os
import stat

import pytest

from mindcraft_tl.base.storage import write_atomically


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_file_that_is_replaced_keeps_its_mode(mode, tmp_path):
    (tmp_path / "a").touch()
    (tmp_path / "a").chmod(mode)
    (tmp_path / "link").symlink_to("a")
    write_atomically(tmp_path / "link", b"new")
    assert (tmp_path / "a").read_bytes() == b"new" and stat.S_IMODE((tmp_path / "a").stat().st_mode) == mode


def test_a_write_protected_file_is_not_replaced(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    (tmp_path / "a").chmod(0o444)
    (tmp_path / "link").symlink_to("a")
    for name in ("a", "link"):
        with pytest.raises(PermissionError, match=f"{name}' is write-protected"):
            write_atomically(tmp_path / name, b"new")
    assert (tmp_path / "a").read_bytes() == b"old"


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "a")
    with pytest.raises(ValueError, match="is a device or a pipe"):
        write_atomically(tmp_path / "a", b"new")


def test_a_failure_names_the_users_file_and_leaves_it_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device", ".draft.tmp")

    (tmp_path / "a").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(
        OSError, match="^Cannot write '.*a': No space left on device. The file .* unchanged.$"
    ) as caught:
        write_atomically(tmp_path / "a", b"new")
    assert caught.value.errno == errno.ENOSPC and [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_a_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "a").touch()
    write_atomically(tmp_path / "b", b"")
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "b").stat().st_mode
