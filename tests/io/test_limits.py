"""Archives are read without extraction, and input over a limit is rejected."""

import gzip
import json
import os
import threading
import zipfile
from collections import Counter

import pytest
import xlsxwriter
from reader_fuzzing import run_fuzz_case

import palate
from palate import PalateError

LINE = b"1,2,3.000000000000000000000000000000000000000000000000000000000\n"


def test_zip_member_paths_are_never_extracted(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    monkeypatch.chdir(tmp_path / "in")
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr("../ratings.csv", "1,2,3\n")
        archive.writestr("../items.csv", "item,title\n2,Up\n")
    assert palate.read("set.zip").catalogue.item() == "Up"
    assert [path.name for path in tmp_path.rglob("*")] == ["in", "set.zip"]


def test_excessive_compression_ratio_is_rejected(tmp_path):
    content = LINE * 600_000
    (tmp_path / "r.csv.gz").write_bytes(gzip.compress(content))
    with zipfile.ZipFile(tmp_path / "r.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("ratings.csv", content)
    for name in ("r.csv.gz", "r.zip"):
        with pytest.raises(PalateError, match="over 200 times its size"):
            palate.read(tmp_path / name)


def test_corrupted_files_are_read_or_rejected():
    outcomes = Counter(map(run_fuzz_case, range(150)))
    assert min(outcomes["read"], outcomes["rejected"]) > 30


def test_row_limit_applies_to_read_and_update(monkeypatch):
    model = palate.fit([(1, 1, 3), (1, 2, 4)], "mean")
    monkeypatch.setattr("palate.data.validation.MAX_ROW_COUNT", 2)
    assert len(model.update([(1, 2, 3)]).ratings) == 2
    for operation in (
        lambda: palate.read([(1, 1, 3), (1, 2, 4), (2, 1, 3)]),
        lambda: model.update([(2, 1, 3)]),
    ):
        with pytest.raises(PalateError, match="over the limit of 2 rows"):
            operation()


def test_zip_with_wrong_crc_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "r.zip", "w") as archive:
        archive.writestr("ratings.csv", "1,2,3\n")
    (tmp_path / "r.zip").write_bytes((tmp_path / "r.zip").read_bytes().replace(b"1,2,3", b"1,2,1"))
    with pytest.raises(PalateError, match="damaged"):
        palate.read(tmp_path / "r.zip")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINE + b"7" * 2**21 + b",2,3\n", "line 2: the line is over the limit"),
        (b"user,item,rating" + b",x" * 2000 + b"\n1,2,3\n", "2,003 columns, over the limit"),
        (json.dumps({f"u{n}": {"up": 4} for n in range(2000)}).encode(), "2,000 different names"),
    ],
    ids=["line", "columns", "names"],
)
def test_line_and_column_limits_are_enforced(tmp_path, content, message):
    (tmp_path / "r.csv").write_bytes(content)
    with pytest.raises(PalateError, match=message):
        palate.read(tmp_path / "r.csv")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.csv", "Cannot read gone.csv"),
        ("ml-10", "The names are sample"),
        ("", "empty"),
        ("a\0.csv", "Cannot"),
    ],
)
def test_missing_or_invalid_path_is_rejected(name, message):
    with pytest.raises(PalateError, match=f"(?i){message}"):
        palate.read(name)


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_named_pipe_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[LINE], daemon=True).start()
    assert palate.read(tmp_path / "pipe").to_frame().rows() == [(1, 2, 3)]


def test_archive_nesting_depth_is_limited(tmp_path):
    def write_zip(name, content):
        with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
            archive.writestr(name, content)
        return (tmp_path / "set.zip").read_bytes()

    content = write_zip("inner.zip", write_zip("ratings.csv", LINE))
    assert len(palate.read(tmp_path / "set.zip")) == 1
    write_zip("inner.zip", write_zip("inner.zip", content))
    with pytest.raises(PalateError, match="archives within archives"):
        palate.read(tmp_path / "set.zip")


@pytest.mark.parametrize(("cell", "cause"), [("XFD1048576", "over the limit"), ("CU999999", "GB of memory")])
def test_workbook_with_distant_cell_is_rejected(tmp_path, monkeypatch, cell, cause):
    monkeypatch.setattr("palate.utils.memory._get_available_memory", lambda: 10**9)
    with xlsxwriter.Workbook(tmp_path / "r.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, [1, 2, 3])
        sheet.write(cell, "oops")
    with pytest.raises(PalateError, match=f"{cause}.*stray cell"):
        palate.read(tmp_path / "r.xlsx")
