"""A mutation fuzzer for the readers. Run `python tests/support/reader_fuzzing.py FIRST_SEED LAST_SEED`."""

import gzip
import io
import json
import re
import sys
import tarfile
import tempfile
import zipfile
from collections import Counter
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import polars as pl
from sample_files import SAMPLE_DATASETS

import palate

FUZZ_TOKENS = [
    *"\n\r\t \",;|:'\\#=-+.*^$\0\x1f\ufeff\u2028é٣４",
    *["", "::", '""', "\r\n", "NA", "nan", "inf", "-1", "0", "007", "7.0", "1e+05", "1e400", "1,994", "99"],
    *["9" * 19, "9" * 45, "-9223372036854775808", "03/04/2020", "31.02.2020", "0000-00-00", "24:61", "42:"],
    *["9999-12-31T23:59:59-14:00", "user", "item", "rating", "time", "title", "genres", "year", "id", "tag"],
    *["[]", "{}", "[1,[2]]", "null", "true", "(2999)", "tt1", "genre:", "^.*$", "literal", "x" * 5000],
]
READ_OPTIONS = [
    *(
        {"columns": value}
        for value in ["item,user,rating", "_,user,item,rating", "time=", "time:dmy", "rating=1"]
    ),
    *({"separator": value} for value in [";", "tab", "::", " ", "~~", "é", "0", ".", "\\"]),
    *({"encoding": value} for value in ["latin-1", "utf-16", "utf-7", "unicode_escape", "idna"]),
    {"scale": "0-10"},
]
EXPORTS = [
    'Date,Name,Year,Letterboxd URI,Rating\n2024-03-09,Up,2009,a,3.5\n2024-03-10,"Salt, Smoke",1996,b,1\n',
    "Const,Your Rating,Title,Original Title,Title Type,Year\ntt0012345,8,Oben,Up,Film,2009\ntt7,,B,,TV,\n",
    "movie_id,imdb_id,tmdb_id,rating,average_rating,title\n2,0012345,678,4.0,3.61234,Up (2009)\n",
    "title,year,rating\nUp,2009,4\nSalt,,2\n",
]
RATINGS = pl.DataFrame(
    {
        "user": [1, 1, 2, 2, 3, 3],
        "item": [2, 3, 2, 4, 3, 4],
        "rating": [4.5, 3, 2, 1, 5, 3],
        "time": [f"2020-04-{day} 10:30:00" for day in range(11, 17)],
    }
)
SIDE_FILES = {
    "items.csv": b'item,title,genres,year,imdb\n2,Up,Comedy|Drama,2009,tt12345\n3,"Salt, Smoke (1996)",,,\n',
    "users.csv": b"user,age,country\n1,30,FR\n2,,UK\n",
    "tags.csv": b"user,item,tag,time\n1,2,fun,1500000000\n",
}


@cache
def build_seed_corpus():
    datasets = [
        {name: text.encode(encoding) for name, text in files.items()}
        for files, encoding, *_ in SAMPLE_DATASETS.values()
    ]
    workbook = io.BytesIO()
    parquet = io.BytesIO()
    RATINGS.write_excel(workbook)
    RATINGS.write_parquet(parquet, compression="uncompressed")
    numeric_csv = RATINGS.with_columns(time=10**9).write_csv(include_header=False)
    ratings_files = {
        "ratings.csv": RATINGS.write_csv().encode(),
        "ratings.txt": numeric_csv.replace(",", " ").encode(),
        "ratings.dat": numeric_csv.replace(",", "::").encode(),
        "ratings.json": json.dumps(RATINGS.to_dicts()).encode(),
        "ratings.jsonl": RATINGS.write_ndjson().encode(),
        "ratings.xlsx": workbook.getvalue(),
        "ratings.parquet": parquet.getvalue(),
    }
    return [*datasets, *({name: content} | SIDE_FILES for name, content in ratings_files.items())]


@cache
def get_fitted_model():
    return palate.fit(RATINGS, "item-user", items=pl.read_csv(SIDE_FILES["items.csv"]))


def build_archive(files, archive_format):
    content = io.BytesIO()
    if archive_format == "zip":
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, member in files.items():
                archive.writestr(zipfile.ZipInfo(name), member, zipfile.ZIP_DEFLATED)
    else:
        with tarfile.TarFile(fileobj=content, mode="w") as archive:
            for name, member in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(member)
                archive.addfile(entry, io.BytesIO(member))
    return content.getvalue()


def mutate_bytes(content, random):
    if content.startswith(b"PK") and random.random() < 0.6:  # Otherwise nearly all fail the CRC check.
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        name = random.choice([*members, *[name for name in members if "sheet" in name] * 3])
        return build_archive(members | {name: mutate_bytes(members[name], random)}, "zip")
    for _ in range(random.choice([1, 1, 2, 3, 6])):
        offset = random.randrange(len(content) + 1)
        token = random.choice(FUZZ_TOKENS).encode()
        cell = random.choice(list(re.finditer(rb'[^,;|\t\n:"<>]+|$', content)))
        lines = content.splitlines(keepends=True) or [b""]
        content = random.choice(
            [
                content[:offset] + token + content[offset:],
                content[:offset] + content[offset + random.choice([1, 1, 4, 10**6]) :],
                *[content[:offset] + random.randbytes(1) + content[offset + 1 :]] * 2,
                *[content[: cell.start()] + token + content[cell.end() :]] * 3,
                content.replace(cell[0] or b"\n", token[:50]),
                b"".join(random.choices(lines, k=len(lines) + 1)),
            ]
        )
    return content


def read_mutated_files(directory, random):
    files = dict(random.choice(build_seed_corpus()))
    ratings_name = next(iter(files))
    archive_format = random.choice([None] * 12 + ["zip", "tar", "gz"])
    if archive_format:
        content = (
            gzip.compress(files[ratings_name], mtime=0)
            if archive_format == "gz"
            else build_archive(files, archive_format)
        )
        ratings_name = f"set.{archive_format}"
        files = {ratings_name: content}
    name = random.choice([ratings_name, *files])
    for file_name, content in (files | {name: mutate_bytes(files[name], random)}).items():
        (directory / file_name).write_bytes(content)
    if random.random() < 0.1:
        return get_fitted_model().predict(directory / ratings_name)
    ratings = palate.read(
        directory / ratings_name, **(random.choice(READ_OPTIONS) if random.random() < 0.15 else {})
    )
    assert ratings.values is None or np.isfinite(ratings.values).all()
    assert ratings.user_indices.min() == ratings.item_indices.min() == 0
    assert ratings.values is None or not ratings.to_frame()["user", "item"].is_duplicated().any()
    if random.random() < 0.2:
        palate.fit(ratings, "item-user-time-genre", out=directory / "model")
        assert len(palate.load(directory / "model").predict(ratings)) == len(ratings)
    return ratings


def recommend_from_mutated_export(random):
    content = random.choice(EXPORTS).encode()
    if random.random() < 0.1:
        content = build_archive({"ratings.csv": content, "watched.csv": EXPORTS[0].encode()}, "zip")
    return get_fitted_model().recommend(ratings=mutate_bytes(content, random))


def run_fuzz_case(seed):
    """Return "read", or "rejected" for a `PalateError`. Any other exception propagates."""
    random = Random(seed)
    with tempfile.TemporaryDirectory() as directory:
        try:
            if seed % 6 == 0:
                recommend_from_mutated_export(random)
            else:
                read_mutated_files(Path(directory), random)
        except palate.PalateError:
            return "rejected"
    return "read"


if __name__ == "__main__":
    print(Counter(map(run_fuzz_case, range(*map(int, sys.argv[1:])))))
