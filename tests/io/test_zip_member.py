"""Streaming decompression of deflated ZIP members."""

import io
import struct
import zipfile

import pytest

import palate
from palate.exceptions import DataFormatError
from palate.io.archives import list_files

CONTENT = "".join(f"{user},{user * 7919 % 1009},4\n" for user in range(100_000)).encode()


def make_zip():
    buffer = io.BytesIO()
    with (
        zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("ratings.csv", "w", force_zip64=True) as member,  # Adds a local extra field.
    ):
        member.write(CONTENT)
    return buffer.getvalue()


@pytest.mark.parametrize("prefix", [b"", b"PK\x03\x04 data before the archive"])
def test_member_supports_chunked_reads_and_seeks(prefix):
    (file,) = list_files(prefix + make_zip())
    assert b"".join(file.iter_chunks(4099)) == CONTENT
    with file.opener() as stream:
        stream.seek(-5, io.SEEK_END)
        assert stream.read() == CONTENT[-5:]
        stream.seek(3)
        assert stream.read(4) == CONTENT[3:7]


@pytest.mark.parametrize(
    ("field_offset", "value"),
    [(8, 0x80001), (16, 1), (20, 1000), (24, 1000), (24, len(CONTENT) + 1)],
    ids=["encrypted", "crc", "compressed size", "size too small", "size too large"],
)
def test_member_with_wrong_directory_entry_is_rejected(tmp_path, field_offset, value):
    content = bytearray(make_zip())
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + field_offset, value)
    (tmp_path / "ratings.zip").write_bytes(content)
    with pytest.raises(DataFormatError, match="damaged, truncated or encrypted"):
        palate.read(tmp_path / "ratings.zip")
