"""Atomic writes, output path checks and temporary file cleanup."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import palate
from palate.utils.files import atomic_write, check_output_directory, check_output_file
from palate.utils.tensor_file import write_tensor_file

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


@pytest.mark.parametrize(
    ("error", "expected_error"),
    [(OSError(errno.ENOSPC, "No space left"), palate.PalateError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_failed_write_keeps_previous_file(tmp_path, error, expected_error):
    (tmp_path / "out").write_text("old")
    with pytest.raises(expected_error), atomic_write(tmp_path / "out") as temporary_path:
        temporary_path.write_text("half")
        raise error
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]


@requires_posix
def test_replaced_file_keeps_symlink_and_mode(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    with atomic_write(tmp_path / "link") as temporary_path:
        temporary_path.write_text("new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


@requires_posix
def test_named_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with atomic_write(check_output_file(tmp_path / "pipe")) as temporary_path:
        assert temporary_path.is_fifo()
    assert (tmp_path / "pipe").is_fifo()


@requires_posix
def test_output_is_rejected_if_it_aliases_an_input(tmp_path):
    data = tmp_path / "ratings.csv"
    data.write_text("user,item,rating\na,x,4\n")
    (tmp_path / "soft").symlink_to(data)
    (tmp_path / "hard").hardlink_to(data)
    model = palate.fit(data, "mean")
    for name in ("ratings.csv", "soft", "hard", f"../{tmp_path.name}/ratings.csv"):
        for write in (model.save, lambda out: palate.fit(data, "mean", out=out)):
            with pytest.raises(palate.PalateError, match="is an input"):
                write(tmp_path / name)
    with pytest.raises(palate.PalateError, match="is an input"):
        palate.fit(tmp_path, "mean", out=data)
    assert data.read_text() == "user,item,rating\na,x,4\n"


def test_output_check_rejects_invalid_paths_and_creates_nothing(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(palate.PalateError, match="is a directory"):
        check_output_file(tmp_path)
    with pytest.raises(palate.PalateError, match="not a directory"):
        check_output_file(tmp_path / "file" / "deeper" / "out")
    with pytest.raises(palate.PalateError, match="not a directory"):
        check_output_directory(tmp_path / "file")
    with pytest.raises(palate.PalateError, match="Cannot write"):
        check_output_file(tmp_path / "new" / ("n" * 300))
    check_output_file(tmp_path / "new" / "out")
    assert not (tmp_path / "new").exists()


@requires_posix
def test_model_save_keeps_file_mode_and_supports_pipes(tmp_path):
    model = palate.fit([(1, 1, 4), (2, 1, 3)], "mean")
    (tmp_path / "file").touch(0o640)
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as reader:
        received = reader.submit((tmp_path / "pipe").read_bytes)
        model.save(tmp_path / "pipe")
    model.save(tmp_path / "file")
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640
    assert (tmp_path / "pipe").is_fifo() and received.result() == (tmp_path / "file").read_bytes()


@requires_posix
def test_new_model_is_private_and_new_report_is_not(tmp_path):
    rows = [(1, 1, 4), (2, 1, 3)]
    palate.fit(rows, "mean", out=tmp_path / "fitted.palate")
    palate.run(rows, models="mean", out=tmp_path)
    (tmp_path / "ordinary").touch()
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes["fitted.palate"] == modes["model.palate"] == 0o600
    assert modes["report.html"] == modes["ordinary"]


def test_save_succeeds_without_chmod_links_or_anonymous_files(tmp_path, monkeypatch):
    def reject_call(*arguments, **keywords):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    study = palate.run([(1, 1, 4), (2, 1, 3)], models="mean")
    (tmp_path / "model.palate").write_text("previous")
    monkeypatch.setattr(os, "O_TMPFILE", 0, raising=False)  # Opening then fails, as on an old kernel.
    for name in ("chmod", "fchmod", "link"):
        monkeypatch.setattr(os, name, reject_call)
    study.save(tmp_path)
    assert len(palate.load(tmp_path / "model.palate").ratings) == 2
    assert len(list(tmp_path.iterdir())) == 4


def write_until_signal(directory, signal_name, *, anonymous, entry_point):
    """Return the exit status of a process that receives the signal before its write is committed."""
    script = f"""
import os, signal, sys
from palate.utils.files import open_atomic
def write():
    with open_atomic("model", private=True) as stream:
        stream.write(b"new")
        signal.raise_signal(signal.{signal_name})
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
if not {anonymous}:
    os.O_TMPFILE = 0
if {entry_point == "command"}:
    import palate
    from palate.cli import main
    palate.fit = lambda *arguments, **keywords: write()
    sys.argv = ["palate", "fit", "ratings.csv", "--out", "model"]
    main()
write()
"""
    (directory / "model").write_text("old")
    return subprocess.run([sys.executable, "-c", script], cwd=directory, timeout=60).returncode


@requires_posix
@pytest.mark.parametrize("signal_name", ["SIGHUP", "SIGTERM", "SIGINT"])
def test_command_removes_temporary_file_on_signal(tmp_path, signal_name):
    status = write_until_signal(tmp_path, signal_name, anonymous=False, entry_point="command")
    assert status == 128 + getattr(signal, signal_name)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model", "old")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
def test_sigkill_leaves_no_anonymous_file(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("the file system does not support O_TMPFILE")
    assert write_until_signal(tmp_path, "SIGKILL", anonymous=True, entry_point="python") == -signal.SIGKILL
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model", "old")]


@requires_posix
def test_next_save_removes_only_temporary_files_of_dead_processes(tmp_path):
    with atomic_write(tmp_path / "concurrent") as live_path:
        write_until_signal(tmp_path, "SIGKILL", anonymous=False, entry_point="python")
        (stale_path,) = set(tmp_path.glob(".*")) - {live_path}
        assert stale_path.exists()
        palate.fit([(1, 1, 4)], "mean", out=tmp_path / "model")
    assert {path.name for path in tmp_path.iterdir()} == {"model", "concurrent"}


def test_tensor_file_is_byte_identical_to_safetensors(tmp_path):
    arrays = {
        f"{prefix}.{dtype}": np.arange(int(np.prod(shape))).reshape(shape).astype(dtype)
        for dtype in ("?", "u1", "i1", "u2", "i2", "f2", "u4", "i4", "f4", "u8", "i8", "f8")
        for prefix, shape in (("matrix", (3, 5)), ("scalar", ()), ("empty", (0, 2)))
    }
    write_tensor_file(tmp_path / "file", "model", 1, {"title": 'Amélie "2"'}, arrays)
    with safetensors.safe_open(tmp_path / "file", framework="numpy") as file:
        expected = safetensors.numpy.save(arrays, file.metadata())
    assert (tmp_path / "file").read_bytes() == expected
