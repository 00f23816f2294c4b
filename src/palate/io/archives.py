"""Input files in directories, archives and compressed streams. Nothing is extracted to disk."""

import bz2
import io
import lzma
import os
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from isal import igzip, isal_zlib

from palate.exceptions import DataFormatError, PalateError
from palate.io.zip_member import DeflatedMemberStream
from palate.utils.files import PathLike

MAX_DECOMPRESSED_BYTES = 64 * 10**9
MAX_IN_MEMORY_BYTES = 4 * 10**9
MAX_COMPRESSION_RATIO = 200  # Real ratings have a ratio of at most about 20.
_RATIO_CHECK_MIN_BYTES = 32 * 2**20
_PREFIX_BYTES = 4096
_ZIP_SIGNATURES = ("PK\x03\x04", "PK\x05\x06")
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "META-INF/manifest.xml"}
_TABLE_SUFFIXES = {
    *("csv", "tsv", "tab", "txt", "dat", "data", "inter", "jsonl", "ndjson"),
    *("parquet", "pq", "feather", "arrow", "xlsx", "xlsm", "xls", "ods", "zip", "tar", "tgz"),
}
_DECOMPRESSOR_BY_SIGNATURE: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": lambda raw_stream: igzip.IGzipFile(fileobj=raw_stream),
    rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.ZstdFile,  # a data frame or a skippable frame
}
_SIGNATURE_LENGTH = 10
_READ_ERRORS: tuple[Any, ...] = (
    OSError,
    EOFError,
    OverflowError,
    RuntimeError,  # an encrypted ZIP
    ValueError,
    isal_zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    zstd.ZstdError,
)


@dataclass(frozen=True, eq=False)
class InputFile:
    """A file on disk, in an archive or in memory, which can be read repeatedly."""

    name: str  # for messages
    opener: Callable[[], Any]  # returns a new binary stream
    path: Path | None = None  # of the file, or of the archive that contains it
    is_archive_member: bool = False

    @cached_property
    def base_name(self) -> str:
        """The name in lower case, without its directory or its compression suffix."""
        return strip_compression_suffix(self.name.replace("\\", "/").rpartition("/")[2].lower())

    @property
    def directory(self) -> str:
        return self.name.replace("\\", "/").rpartition("/")[0]

    @cached_property
    def prefix(self) -> str:
        """The first decompressed bytes as Latin-1, for detecting the format before the encoding is known."""
        return next(self.iter_chunks(_PREFIX_BYTES), b"").decode("latin-1")

    def iter_chunks(self, chunk_size: int) -> Iterator[bytes]:
        """Yield the decompressed content in chunks of `chunk_size` bytes."""
        with translate_read_errors(self.name), self.opener() as raw_stream:
            decompressor = _detect_decompressor(raw_stream)
            stream = raw_stream if decompressor is None else decompressor(raw_stream)
            decompressed_bytes = 0
            while chunk := stream.read(chunk_size):
                decompressed_bytes += len(chunk)
                check_decompressed_size(self.name, decompressed_bytes, raw_stream.tell())
                yield chunk

    def read_bytes(self) -> bytes:
        buffer = io.BytesIO()
        for chunk in self.iter_chunks(2**22):
            buffer.write(chunk)
            if buffer.tell() > MAX_IN_MEMORY_BYTES:
                raise DataFormatError(
                    f"{self.name} must be read into memory, and is over the limit of "
                    f"{MAX_IN_MEMORY_BYTES // 10**9} GB for that. Extract it, or save it as CSV."
                )
        return buffer.getvalue()

    def open_seekable(self) -> Path | io.BytesIO:
        """Return the path of an uncompressed file on disk, and otherwise the decompressed content."""
        if self.path is not None and not self.is_archive_member:
            with translate_read_errors(self.name), self.opener() as raw_stream:
                if _detect_decompressor(raw_stream) is None:
                    return self.path
        return io.BytesIO(self.read_bytes())


def strip_compression_suffix(name: str) -> str:
    return re.sub(r"\.(?:gz|bz2|xz|zstd?)$", "", name)


def may_be_table(file: InputFile) -> bool:
    """Return whether the name of `file` is that of a table or an archive."""
    stem, _, suffix = file.base_name.rpartition(".")
    return suffix in _TABLE_SUFFIXES and not stem.startswith(("readme", "licen", "~$"))


def list_files(source: PathLike | bytes, name: str = "the upload") -> list[InputFile]:
    """Return the files in a directory, ZIP or tar, or else `source` itself. `name` labels bytes."""
    return list_archive_files(_make_input_file(source, name))


def list_archive_files(file: InputFile) -> list[InputFile]:
    """Return the files in a directory, ZIP or tar, or else `[file]`."""
    with translate_read_errors(file.name):
        if file.path is not None and file.path.is_dir():
            return _list_directory(file.path, max_depth=2)
        if file.prefix.startswith(_ZIP_SIGNATURES):
            return _list_zip_members(file)
        if file.prefix[257:262] == "ustar":
            return _list_tar_members(file)
        return [file]


def list_sibling_files(file: InputFile) -> list[InputFile]:
    """Return the files in the directory that contains `file`."""
    if file.path is None or not os.access(file.path.parent, os.R_OK):
        return []
    return _list_directory(file.path.parent, max_depth=0)


def check_decompressed_size(name: str, decompressed_bytes: int, compressed_bytes: int) -> None:
    """Raise if the size or the compression ratio is that of a decompression bomb."""
    if decompressed_bytes > MAX_DECOMPRESSED_BYTES:
        raise DataFormatError(
            f"{name} is over the limit of {MAX_DECOMPRESSED_BYTES // 10**9} GB uncompressed. Use a subset."
        )
    if decompressed_bytes > max(_RATIO_CHECK_MIN_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise DataFormatError(
            f"{name} unpacks to over {MAX_COMPRESSION_RATIO} times its size, which is the limit. "
            "If you trust it, extract it first."
        )


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert file system and decompression errors to a `DataFormatError` about `name`."""
    try:
        yield
    except PalateError:
        raise
    except _READ_ERRORS as error:
        if isinstance(error, OSError) and error.filename is not None:
            raise DataFormatError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
        raise DataFormatError(
            f"Cannot read {name}: it is damaged, truncated or encrypted ({error}). Copy or download it again."
        ) from error


def _detect_decompressor(raw_stream: Any) -> Callable[[Any], Any] | None:
    """Return the stream class for the signature of `raw_stream`, or None if it is uncompressed. Rewinds."""
    prefix = raw_stream.read(_SIGNATURE_LENGTH)
    raw_stream.seek(0)
    for signature, decompressor in _DECOMPRESSOR_BY_SIGNATURE.items():
        if re.match(signature, prefix):
            return decompressor
    return None


def _make_input_file(source: PathLike | bytes, name: str) -> InputFile:
    if isinstance(source, bytes):
        return InputFile(name, partial(io.BytesIO, source))
    if source == "-":
        return _make_input_file(sys.stdin.buffer.read(), "standard input")
    name = os.fspath(source)
    if "://" in name:
        raise DataFormatError(f"{name} is a URL, not a file. Download it first.")
    with translate_read_errors(name):
        path = Path(name).expanduser()
        if path.is_fifo():  # A pipe can be read only once.
            return _make_input_file(path.read_bytes(), name)
        if not name or (path.exists() and not (path.is_file() or path.is_dir())):
            raise DataFormatError(
                f"{name or 'An empty name'} is neither a file nor a directory. Check the path."
            )
    return InputFile(name, partial(path.open, "rb"), path.absolute())


def _list_directory(directory: Path, max_depth: int) -> list[InputFile]:
    with os.scandir(directory) as all_entries:
        entries = [entry for entry in all_entries if not _is_hidden(entry.name)]
    entries.sort(key=lambda entry: entry.name)
    display_path = directory.relative_to(Path.cwd()) if directory.is_relative_to(Path.cwd()) else directory
    files = [
        InputFile(str(display_path / entry.name), partial(open, entry.path, "rb"), Path(entry.path))
        for entry in entries
        if entry.is_file()
    ]
    if max_depth > 0:
        for entry in entries:
            if entry.is_dir() and os.access(entry.path, os.R_OK):
                files += _list_directory(Path(entry.path), max_depth - 1)
    return files


def _is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) and part != ".." for part in PurePosixPath(name).parts)


def _list_zip_members(file: InputFile) -> list[InputFile]:
    source = file.open_seekable()
    archive = zipfile.ZipFile(source)

    def open_member(entry: zipfile.ZipInfo) -> Any:
        if entry.compress_type == zipfile.ZIP_STORED:
            return archive.open(entry)
        if entry.compress_type != zipfile.ZIP_DEFLATED:
            # zipfile decompresses the other methods with no bound on memory.
            raise DataFormatError(f"{file.name} uses an unsupported compression method. Extract it first.")
        archive.open(entry).close()  # Rejects an invalid header, overlapping members and encryption.
        archive_stream = source.open("rb") if isinstance(source, Path) else io.BytesIO(source.getvalue())
        return DeflatedMemberStream(archive_stream, entry)

    compressed_bytes = source.stat().st_size if isinstance(source, Path) else len(source.getvalue())
    check_decompressed_size(file.name, sum(entry.file_size for entry in archive.infolist()), compressed_bytes)
    if _WORKBOOK_MEMBERS.intersection(archive.namelist()):
        return [file]
    return [
        InputFile(
            f"{file.name}/{entry.filename}", partial(open_member, entry), file.path, is_archive_member=True
        )
        for entry in sorted(archive.infolist(), key=lambda entry: entry.filename)
        if not entry.filename.endswith("/") and not _is_hidden(entry.filename)
    ]


def _list_tar_members(file: InputFile) -> list[InputFile]:
    source = file.open_seekable()
    archive = tarfile.TarFile(source) if isinstance(source, Path) else tarfile.TarFile(fileobj=source)
    return [
        InputFile(
            f"{file.name}/{entry.name}",
            partial(archive.extractfile, entry),
            file.path,
            is_archive_member=True,
        )
        for entry in archive
        if entry.isfile() and not entry.issparse() and not _is_hidden(entry.name)
    ]
