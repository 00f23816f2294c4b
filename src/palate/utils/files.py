"""Atomic file writes, and checks that an output path is writable and is not an input."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from palate.exceptions import PalateError
from palate.utils.staging import StagedFile

PathLike = str | os.PathLike[str]

# Palate's own outputs may be written to an input directory, as they are never read as data.
_RESULT_SUFFIXES = {".palate", ".html", ".json", ".svg", ".png"}

_pending_files: ContextVar[list[StagedFile] | None] = ContextVar("pending_files", default=None)


@contextmanager
def open_atomic(path: PathLike, *, private: bool = False) -> Iterator[BinaryIO]:
    """Yield a binary stream whose contents replace `path` only if the block ends without an error.

    A replaced file keeps its mode. With `private`, a new file has mode 0600.
    """
    path = Path(path).expanduser()
    with _translate_write_errors(path):
        if _is_stream(path):
            with path.open("wb") as stream:
                yield stream
            return
        with _stage_file(path, private=private, anonymous=True) as staged_file, staged_file.write() as stream:
            yield stream


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """`open_atomic` for code that needs a path to write to. The temporary file has a name throughout."""
    path = Path(path).expanduser()
    with _translate_write_errors(path):
        if _is_stream(path):
            yield path
            return
        with _stage_file(path, private=False, anonymous=False) as staged_file, staged_file.write():
            yield staged_file.temporary_path


@contextmanager
def replace_together() -> Iterator[None]:
    """Defer the atomic writes in this block to its end, and then replace either all their targets or none."""
    staged_files: list[StagedFile] = []
    token = _pending_files.set(staged_files)
    try:
        yield
        _commit_files(staged_files)
    finally:
        _pending_files.reset(token)
        for staged_file in staged_files:
            staged_file.close()


@contextmanager
def _stage_file(path: Path, *, private: bool, anonymous: bool) -> Iterator[StagedFile]:
    staged_file = StagedFile(path.resolve(), private=private, anonymous=anonymous)
    with ExitStack() as cleanup:
        cleanup.callback(staged_file.close)
        yield staged_file
        pending_files = _pending_files.get()
        if pending_files is None:
            staged_file.link()
            staged_file.replace()
        else:
            pending_files.append(staged_file)
            cleanup.pop_all()


def _commit_files(staged_files: list[StagedFile]) -> None:
    for staged_file in staged_files:
        with _translate_write_errors(staged_file.target):
            staged_file.link()
            staged_file.back_up()
    try:
        for staged_file in staged_files:
            with _translate_write_errors(staged_file.target):
                staged_file.replace()
    except BaseException:
        for staged_file in staged_files:
            with suppress(OSError):
                staged_file.roll_back()
        raise


def check_output_file(path: PathLike, inputs: Iterable[object] = ()) -> Path:
    """Return the expanded `path`, or raise if it is not writable or is one of `inputs`.

    Inputs that are not paths, such as frames and `None`, are ignored. Nothing is created.
    """
    path = Path(path).expanduser()
    with _translate_write_errors(path):
        if path.is_dir():
            raise PalateError(f"{path} is a directory. Name a file to write.")
        if _is_stream(path):
            return path
        if path.exists():
            if any(_is_overwritten(source, path) for source in inputs):
                raise PalateError(f"{path} is an input, and would be overwritten. Choose another path.")
            if not os.access(path, os.W_OK):
                raise PalateError(f"{path} is read-only. Choose another path.")
            os.close(os.open(path, os.O_WRONLY))  # Fails on Windows if a program such as Excel has it open.
        _check_directory_writable(path.resolve().parent, path.name)
    return path


def check_output_directory(
    path: PathLike, file_names: Iterable[str] = (), inputs: Iterable[object] = ()
) -> Path:
    """Apply `check_output_file` to a directory and to each of `file_names` in it."""
    path = Path(path).expanduser()
    inputs = list(inputs)
    with _translate_write_errors(path):
        _check_directory_writable(path.resolve())
    for name in file_names:
        check_output_file(path / name, inputs)
    return path


def get_cache_directory() -> Path:
    import platformdirs

    directory = os.environ.get("PALATE_CACHE") or platformdirs.user_cache_path("palate", appauthor=False)
    return Path(directory).expanduser()


def _check_directory_writable(directory: Path, *file_names: str) -> None:
    """Raise if `file_names` cannot be created in `directory`, which need not exist."""
    existing_ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not existing_ancestor.is_dir():
        raise PalateError(f"{existing_ancestor} is a file, not a directory. Choose another path.")
    tempfile.TemporaryFile(dir=existing_ancestor).close()
    for component in (*directory.relative_to(existing_ancestor).parts, *file_names):
        with suppress(FileNotFoundError):  # Other errors, such as ENAMETOOLONG, propagate.
            (existing_ancestor / component).lstat()


def _is_overwritten(source: object, output: Path) -> bool:
    """Return whether `output` is the file `source`, or a data file in the directory `source`."""
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError):
            source_path = Path(source).expanduser()
            if source_path.is_dir():
                return output.suffix not in _RESULT_SUFFIXES and source_path.samefile(output.resolve().parent)
            return source_path.samefile(output)
    return False


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe or a device, which a rename would destroy."""
    return path.is_fifo() or path.is_char_device()


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = error.strerror or error
        raise PalateError(f"Cannot write {path}: {cause}. Fix that, or choose another path.") from error
