"""A model's embeddings as Parquet files, for a vector database."""

import polars as pl

from palate.data.id_map import IdMap
from palate.exceptions import PalateError
from palate.io.writers import write_table
from palate.models.fitted import FittedModel
from palate.utils.arrays import FloatArray
from palate.utils.files import PathLike, check_output_directory, open_atomic, replace_together

_ITEM_FILE_NAME = "item_embeddings.parquet"
_USER_FILE_NAME = "user_embeddings.parquet"


def write_embeddings(model: FittedModel, out: PathLike) -> None:
    """Write the item and the user embeddings to the directory `out`, replacing both files or neither."""
    data = model.ratings
    output_directory = check_output_directory(out, [_ITEM_FILE_NAME, _USER_FILE_NAME], data.source.files)
    embeddings = model.spec.import_family().build_capabilities(model.components, data).compute_embeddings()
    if embeddings is None:
        raise PalateError(
            f"This `{model.name}` model has no embeddings. "
            "Fit `bayes` or `mf` to ratings, or `hybrid` to an event log with the default effort."
        )
    with replace_together():
        with open_atomic(output_directory / _ITEM_FILE_NAME) as stream:
            write_table(_build_frame("item", data.items, embeddings.items), stream, "parquet")
        with open_atomic(output_directory / _USER_FILE_NAME, private=True) as stream:
            write_table(_build_frame("user", data.users, embeddings.users), stream, "parquet")


def _build_frame(id_column: str, ids: IdMap, vectors: FloatArray) -> pl.DataFrame:
    embeddings = pl.Series(vectors).cast(pl.List(pl.Float32))
    return pl.DataFrame({id_column: ids.external_ids, "embedding": embeddings})
