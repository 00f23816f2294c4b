"""Read an uploaded watchlist."""

from dataclasses import replace

import polars as pl

from palate.catalog.export_formats import detect_file_format
from palate.catalog.export_tables import HEADER_NAMES, Export
from palate.catalog.user_exports import read_export
from palate.exceptions import DataFormatError
from palate.io.archives import list_files
from palate.io.readers import read_table

_NO_RATING = pl.lit(None, pl.Float64)


def read_watchlist(upload: bytes) -> Export:
    """Return the watchlist of a site's export, or else all rows of the export or table, without ratings."""
    files = list_files(upload)
    if len(files) == 1 and detect_file_format(files[0]) is None:
        table = read_table(files[0], names=HEADER_NAMES)
        if not table.has_header:
            raise DataFormatError("The upload needs a header that names a title or item column.")
        export = read_export(table.frame.with_columns(rating=_NO_RATING))
    else:
        export = read_export(upload)
    rows = export.rows if export.watchlist.is_empty() else export.watchlist
    return replace(export, rows=rows.with_columns(rating=_NO_RATING))
