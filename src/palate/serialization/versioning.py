"""Concurrent writers of one model file: a lock, and detection of a file that changed since it was loaded."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from palate.exceptions import ModelFileError

_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format


class FileVersion(NamedTuple):
    """The contents of a file when a model was last loaded from it or saved to it."""

    fingerprint: str | None
    has_unsaved_updates: bool = False


def get_current_fingerprint(versions: dict[Path, FileVersion]) -> str | None:
    """Return the fingerprint of the last of `versions` that holds the model as it is now, if any."""
    latest_first = reversed(versions.copy().values())  # Another thread may be saving.
    return next((version.fingerprint for version in latest_first if not version.has_unsaved_updates), None)


def read_fingerprint(path: Path) -> str | None:
    """Hash the file's header, which includes the checksum of its arrays. Return None if it is unreadable."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                header_size = int.from_bytes(file.read(8), "little")
                return xxhash.xxh3_128_hexdigest(file.read(min(header_size, _MAX_HEADER_BYTES)))
    return None


@contextmanager
def lock_model_file(path: Path) -> Iterator[None]:
    """Exclude other threads and processes that write `path`. The kernel releases a killed process's lock."""
    if path.exists() and not path.is_file():  # a pipe or a device has no contents to lose
        yield
        return
    from filelock import FileLock

    target = path.resolve()
    # The name is hashed because the model's own may already have the maximum length.
    lock_path = target.with_name(
        f".{xxhash.xxh3_64_hexdigest(target.name.casefold().encode(errors='replace'))}.lock"
    )
    lock = FileLock(lock_path)
    try:
        lock.acquire()
    except OSError as error:
        raise ModelFileError(f"Cannot write {path}: cannot lock {lock_path}: {error.strerror}.") from error
    try:
        yield
    finally:
        # Unlinked while it is held: a waiter that then locks the unlinked inode starts again.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()
