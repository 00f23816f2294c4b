"""Find the ratings files in a directory or an archive, and the files beside them."""

from dataclasses import dataclass

from palate.datasets.schemas import (
    DATASET_SCHEMAS,
    GENERIC_SCHEMA,
    SHARD_PATTERNS,
    DatasetSchema,
    FileSpec,
    detect_schema,
)
from palate.exceptions import DataFormatError
from palate.io.archives import InputFile, list_archive_files, list_files, list_sibling_files, may_be_table
from palate.utils.files import PathLike

_SIDE_FILE_PATTERNS = {
    file_spec.name_pattern
    for schema in (GENERIC_SCHEMA, *DATASET_SCHEMAS)
    for file_spec in (schema.items, schema.users, schema.tags, schema.links)
    if file_spec is not None
}
_SIDE_FILE = FileSpec("|".join(_SIDE_FILE_PATTERNS))
_CANONICAL_RATINGS_FILE = FileSpec(r"ratings?\..*|u\.data|training_set\.tar")
_EVENTS_FILE = FileSpec(r"(?:events|transactions)\..*")
_ARCHIVE_FILE = FileSpec(r".*\.(?:zip|tar|tgz)")
_MAX_ARCHIVE_DEPTH = 2


@dataclass(frozen=True)
class DatasetFiles:
    rating_files: list[InputFile]
    sibling_files: list[InputFile]  # Those in the directory of the ratings come first.
    schema: DatasetSchema
    is_single_file: bool = False  # Whether `sibling_files` only share a directory with the named file.

    def find_side_file(self, file_spec: FileSpec | None) -> InputFile | None:
        """Return the sibling that matches `file_spec`, preferring one with the stem of the ratings file."""
        matches = [] if file_spec is None else file_spec.filter_files(self.sibling_files)
        stem = self.rating_files[0].base_name.rpartition(".")[0] + "."
        return min(matches, key=lambda file: not file.base_name.startswith(stem), default=None)


def find_dataset_files(path: PathLike) -> DatasetFiles:
    files = list_files(path)
    is_single_file = len(files) == 1 and files[0].name == str(path)
    if is_single_file:
        rating_files = files
        siblings = list_sibling_files(files[0])
    else:
        rating_files, all_files = _select_rating_files(str(path), files)
        # Some data sets keep their ratings one directory below their catalogue.
        directory = f"{rating_files[0].directory}/"
        siblings = [
            file for file in all_files if not file.directory or directory.startswith(f"{file.directory}/")
        ]
    first_file = rating_files[0]
    siblings = [file for file in siblings if file.base_name != first_file.base_name]
    siblings.sort(key=lambda file: file.directory != first_file.directory)
    ratings_path = str(first_file.path) if is_single_file and first_file.path else first_file.name
    schema = detect_schema(ratings_path, first_file.prefix, siblings)
    return DatasetFiles(rating_files, siblings, schema, is_single_file)


def _select_rating_files(
    name: str, files: list[InputFile], depth: int = 0
) -> tuple[list[InputFile], list[InputFile]]:
    """Return the ratings files and all files, looking inside nested archives."""
    side_files = set(_SIDE_FILE.filter_files(files))
    tables = _select_shallowest_files(
        [file for file in files if may_be_table(file) and file not in side_files]
    )
    shards = _find_shards(tables)
    candidates = (
        shards
        or _CANONICAL_RATINGS_FILE.filter_files(tables)
        or GENERIC_SCHEMA.ratings.filter_files(tables)
        or tables
    )
    if not shards and candidates is tables and (events := _EVENTS_FILE.filter_files(candidates)):
        candidates = events
    if not candidates and len(files) == 1:
        candidates = files
    if not shards and len(candidates) != 1:
        file_names = ", ".join(file.name for file in candidates[:6])
        cause = f"several tables ({file_names})" if candidates else "no ratings file"
        raise DataFormatError(f"{name} holds {cause}. Name the file to read.")
    archives = _ARCHIVE_FILE.filter_files(candidates)
    if not archives:
        return candidates, files
    if depth == _MAX_ARCHIVE_DEPTH:
        raise DataFormatError(f"{name} holds archives within archives, past the limit. Unpack it first.")
    selections = [_select_rating_files(file.name, list_archive_files(file), depth + 1) for file in archives]
    rating_files = [file for archive_rating_files, _ in selections for file in archive_rating_files]
    _, first_archive_files = selections[0]
    return rating_files, [*first_archive_files, *files]


def _find_shards(tables: list[InputFile]) -> list[InputFile]:
    for pattern in SHARD_PATTERNS:
        if shards := FileSpec(pattern).filter_files(tables):
            return shards
    return []


def _select_shallowest_files(files: list[InputFile]) -> list[InputFile]:
    """Return the files at the minimum depth. Deeper ones are usually outputs or backups."""
    depths = [file.name.replace("\\", "/").count("/") for file in files]
    min_depth = min(depths, default=0)
    return [file for file, depth in zip(files, depths, strict=True) if depth == min_depth]
