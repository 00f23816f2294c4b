"""Temporary files that replace their targets atomically and do not outlive the process that wrote them."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")


class StagedFile:
    """The new contents of `target`. Call `write`, then `link` and `replace`, and always `close`.

    With `anonymous`, the file has no name before `link` where O_TMPFILE is supported, so the kernel frees it
    however the process ends. A named file that a killed process left is removed by the next write beside it.
    """

    def __init__(self, target: Path, *, private: bool, anonymous: bool) -> None:
        self.target = target
        self.temporary_path = _make_temporary_path(target)
        self._backup_path = _make_temporary_path(target)
        self._private = private
        self._anonymous = anonymous
        self._anonymous_descriptor: int | None = None

    @contextmanager
    def write(self) -> Iterator[BinaryIO]:
        """Yield the open file. It gets the mode of an existing `target`, or else 0600 if `private`."""
        self.target.parent.mkdir(parents=True, exist_ok=True)
        _remove_stale_files(self.target.parent)
        existing_mode = stat.S_IMODE(self.target.stat().st_mode) if self.target.exists() else None
        default_mode = 0o600 if self._private else 0o666
        creation_mode = default_mode if existing_mode is None else existing_mode | 0o600
        with open(
            self.temporary_path, "xb", opener=lambda _, flags: self._open(flags, creation_mode)
        ) as file:
            yield file
            file.flush()
            if existing_mode is not None:
                with suppress(OSError):  # FAT and some network mounts reject chmod.
                    os.fchmod(file.fileno(), existing_mode)
            os.fsync(file.fileno())

    def link(self) -> None:
        """Give an anonymous file its `temporary_path`, as a link cannot replace an existing name."""
        if self._anonymous_descriptor is not None:
            source = _DESCRIPTOR_DIRECTORY / str(self._anonymous_descriptor)
            os.link(source, self.temporary_path, follow_symlinks=True)

    def back_up(self) -> None:
        """Keep the current `target`, if there is one, for `roll_back`."""
        if self.target.exists():
            try:
                os.link(self.target, self._backup_path)
            except OSError:  # The file system has no hard links.
                self._backup_path.touch(stat.S_IMODE(self.target.stat().st_mode) | 0o600, exist_ok=False)
                shutil.copyfile(self.target, self._backup_path)

    def replace(self) -> None:
        self.temporary_path.replace(self.target)

    def roll_back(self) -> None:
        """Undo `replace`, if it happened. Requires `link` and `back_up`."""
        if self.temporary_path.exists():
            return
        if self._backup_path.exists():
            self._backup_path.replace(self.target)
        else:
            self.target.unlink()

    def close(self) -> None:
        for path in (self.temporary_path, self._backup_path):
            with suppress(OSError):
                path.unlink()
        if self._anonymous_descriptor is not None:
            os.close(self._anonymous_descriptor)

    def _open(self, flags: int, mode: int) -> int:
        if self._anonymous and hasattr(os, "O_TMPFILE") and _DESCRIPTOR_DIRECTORY.is_dir():
            with suppress(OSError):  # NFS, among others, does not support O_TMPFILE.
                self._anonymous_descriptor = os.open(self.target.parent, os.O_TMPFILE | os.O_WRONLY, mode)
                return os.dup(self._anonymous_descriptor)
        return os.open(self.temporary_path, flags, mode)


def _get_host_prefix() -> str:
    """A process id identifies a process only on one host, and directories can be shared between hosts."""
    import socket
    import zlib

    return f".palate-{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


def _make_temporary_path(target: Path) -> Path:
    return target.with_name(f"{_get_host_prefix()}{os.getpid()}-{secrets.token_hex(6)}.part")


def _remove_stale_files(directory: Path) -> None:
    """Remove the temporary files in `directory` of this host's processes that no longer exist."""
    prefix = _get_host_prefix()
    for path in directory.glob(f"{prefix}*-*.part"):
        import psutil

        process_id = path.name.removeprefix(prefix).partition("-")[0]
        with suppress(OSError, ValueError, OverflowError):
            if not psutil.pid_exists(int(process_id)):
                path.unlink()
