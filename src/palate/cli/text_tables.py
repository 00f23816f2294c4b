"""Data frames as aligned plain text."""

import textwrap

import polars as pl

from palate.cli.terminal import escape_single_line

_COLUMN_SEPARATOR = "  "
_MIN_TITLE_WIDTH = 30
_DEFAULT_DECIMALS = 4
_DECIMALS_BY_COLUMN = {
    **dict.fromkeys(("prediction", "sd", "rating", "chance", "seconds"), 2),
    **dict.fromkeys(("rmse", "mae", "mse", "train_rmse", "rmse_sd", "mae_sd", "mse_sd"), 5),
}


def format_table(frame: pl.DataFrame, max_width: int | None = None) -> str:
    """Align the columns of `frame`, omitting all-null ones. The column `because` goes below each row.

    Titles are truncated where a line would exceed `max_width` terminal cells.
    """
    from rich.cells import cell_len, set_cell_size  # CSV and JSON output do not import Rich.

    decimals_by_column = dict(_DECIMALS_BY_COLUMN)
    if "prediction" in frame:  # Otherwise they bound a metric, which needs more decimals.
        decimals_by_column |= {"low": 2, "high": 2}
    cells_by_column = {
        column.name: _format_column(column, decimals_by_column.get(column.name, _DEFAULT_DECIMALS))
        for column in frame.drop("because", strict=False)
        if column.null_count() < len(column) or column.is_empty()
    }
    widths = {name: max(map(cell_len, cells)) for name, cells in cells_by_column.items()}
    if max_width and "title" in widths:
        line_width = sum(widths.values()) + len(_COLUMN_SEPARATOR) * (len(widths) - 1)
        available_width = max_width - (line_width - widths["title"])
        widths["title"] = min(widths["title"], max(available_width, _MIN_TITLE_WIDTH))
    numeric_columns = {name for name, dtype in frame.schema.items() if dtype.is_numeric()}

    def align_cell(column_name: str, cell: str) -> str:
        padding = widths[column_name] - cell_len(cell)
        if padding < 0:
            return set_cell_size(cell, widths[column_name] - 1) + "…"
        return " " * padding + cell if column_name in numeric_columns else cell + " " * padding

    explanations = frame["because"].to_list() if "because" in frame else [None] * len(frame)
    lines = []
    # The first row is the header, which has no explanation.
    for *cells, explanation in zip(*cells_by_column.values(), [None, *explanations], strict=True):
        aligned_cells = map(align_cell, cells_by_column, cells, strict=True)
        lines.append(_COLUMN_SEPARATOR.join(aligned_cells).rstrip())
        if explanation:
            line = f"      because of {_format_cell(explanation)}"
            lines.append(textwrap.fill(line, max_width, subsequent_indent=" " * 8) if max_width else line)
    return "\n".join(lines) + "\n"


def truncate_explanation(contributions: pl.DataFrame, max_ratings: int) -> pl.DataFrame:
    """Keep the `max_ratings` ratings with the largest absolute effect, and sum the others in one row."""
    is_rating = pl.col("part").is_in(["rating", "event"])
    rating_rows = contributions.filter(is_rating)
    omitted_count = len(rating_rows) - max_ratings
    if omitted_count <= 1:
        return contributions
    rating_rows = rating_rows.sort(pl.col("effect").abs(), descending=True, maintain_order=True)
    sum_row = rating_rows[max_ratings:].select(pl.sum("effect"), part=pl.lit(f"{omitted_count:,} more"))
    other_rows = contributions.filter(~is_rating)
    baseline_row = other_rows[:1]
    return pl.concat(
        [baseline_row, rating_rows[:max_ratings], sum_row, other_rows[1:]], how="diagonal_relaxed"
    )


def _format_column(column: pl.Series, decimals: int) -> list[str]:
    """Return the header, followed by one cell per value."""
    return [escape_single_line(column.name), *(_format_cell(value, decimals) for value in column)]


def _format_cell(value: object, decimals: int = _DEFAULT_DECIMALS) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.{decimals}f}"
    if isinstance(value, list | pl.Series):
        return escape_single_line("; ".join(map(str, value)))
    return escape_single_line(str(value))
