"""Decompression of a ZIP member with ISA-L, in about half the CPU time of `zipfile` on MovieLens 10M."""

import io
import struct
import zipfile
from typing import BinaryIO

from isal import isal_zlib

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the file name and the extra field
_READ_BYTES = 2**18
_RAW_DEFLATE_WBITS = -15


class DeflatedMemberStream(io.BufferedIOBase):
    """The decompressed bytes of `entry`, limited to its declared size and checked against its CRC-32.

    Closing this stream closes `archive_stream`. Seeking backwards restarts decompression.
    """

    _crc: int

    def __init__(self, archive_stream: BinaryIO, entry: zipfile.ZipInfo) -> None:
        self._archive_stream = archive_stream
        self._entry = entry
        archive_stream.seek(entry.header_offset)
        name_length, extra_length = _LOCAL_HEADER.unpack(archive_stream.read(_LOCAL_HEADER.size))
        self._data_offset = archive_stream.tell() + name_length + extra_length
        self._rewind()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._entry.file_size}
        target = max(origins[whence] + offset, 0)
        if target < self._position:
            self._rewind()
        while self.read(min(target - self._position, _READ_BYTES)):
            pass
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        remaining_size = self._entry.file_size - self._position
        size = remaining_size if size is None or size < 0 else min(size, remaining_size)
        chunks = []
        while size:
            chunk = self._decompress(size)
            chunks.append(chunk)
            size -= len(chunk)
            self._position += len(chunk)
            self._crc = isal_zlib.crc32(chunk, self._crc)
        if self._position == self._entry.file_size and self._crc != self._entry.CRC:
            raise zipfile.BadZipFile(f"Bad CRC-32 for file {self._entry.filename!r}")
        return b"".join(chunks)

    def close(self) -> None:
        self._archive_stream.close()
        super().close()

    def _rewind(self) -> None:
        self._archive_stream.seek(self._data_offset)
        self._decompressor = isal_zlib.decompressobj(_RAW_DEFLATE_WBITS)
        self._unread_compressed_bytes = self._entry.compress_size
        self._position = 0
        self._crc = 0

    def _decompress(self, max_length: int) -> bytes:
        compressed = self._decompressor.unconsumed_tail
        if not compressed:
            compressed = self._archive_stream.read(min(_READ_BYTES, self._unread_compressed_bytes))
            self._unread_compressed_bytes -= len(compressed)
        chunk = self._decompressor.decompress(compressed, max_length)
        if not chunk and (self._decompressor.eof or not compressed):
            raise EOFError(f"{self._entry.filename!r} is shorter than its declared size")
        return chunk
