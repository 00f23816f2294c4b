"""The protocols of the ranking benchmark, and their splits as cached CSV files."""

import hashlib
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

import palate
from palate import Interactions

SPLIT_FILE_NAMES = ("train.csv", "test.csv")


@dataclass(frozen=True)
class Protocol:
    """`split_method` cuts the test rows, unless the data has its own, and the peers' validation rows."""

    split_method: str
    n: int = 10
    repeats: bool = False
    has_own_split: bool = False
    recall_metric: str = "recall"

    def split_rows(self, data: Interactions, test_fraction: float) -> tuple[Interactions, Interactions]:
        if self.split_method == "last":
            return palate.split(data, "last")
        return palate.split(data, self.split_method, test=test_fraction)


PROTOCOLS = {
    "next-item": Protocol("last", recall_metric="hit_rate"),
    "top-n": Protocol("per-user", n=20, has_own_split=True),
    "future": Protocol("time"),
    "future-repeats": Protocol("time", repeats=True),
}


def prepare_split(
    protocol: Protocol, data: Path, test_fraction: float, columns: str | None, scratch_directory: Path
) -> Path:
    """Return a directory with train.csv and test.csv, which are written on first use.

    They hold only the ratings or positive events that have a user, and no item metadata.
    """
    cache_key = (data.resolve(), data.stat().st_mtime_ns, test_fraction, columns)
    digest = hashlib.sha256(repr(cache_key).encode()).hexdigest()[:8]
    directory = scratch_directory / f"{data.stem}-{protocol.split_method}-{digest}"
    if directory.exists():
        return directory
    temporary_directory = directory.with_name(f"{directory.name}.tmp")
    temporary_directory.mkdir(parents=True, exist_ok=True)
    if protocol.has_own_split:
        _copy_split_files(data, temporary_directory)
    else:
        parts = protocol.split_rows(palate.read(data, columns=columns), test_fraction)
        for name, part in zip(SPLIT_FILE_NAMES, parts, strict=True):
            part.to_frame().write_csv(temporary_directory / name)
    return temporary_directory.rename(directory)


def _copy_split_files(data: Path, output_directory: Path) -> None:
    root = data if data.is_dir() else zipfile.Path(data)
    for name in SPLIT_FILE_NAMES:
        matches = [*root.glob(name), *root.glob(f"*/{name}")]
        if len(matches) != 1:
            raise palate.PalateError(f"{data} must contain one {name}, but has {len(matches)}.")
        with matches[0].open("rb") as source, (output_directory / name).open("wb") as destination:
            shutil.copyfileobj(source, destination)
