"""`Study`, the result of `palate.run` and `palate.explore`, and its sections."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl
from markupsafe import escape

from palate.exceptions import InvalidParameterError
from palate.io.writers import write_table
from palate.report.charts import Chart, convert_svg_to_png
from palate.report.formatting import format_list
from palate.report.html import render_page
from palate.utils.files import PathLike, check_output_directory, open_atomic, replace_together
from palate.utils.options import format_option

if TYPE_CHECKING:
    from palate.model import Model

OUTPUT_FILE_NAMES = {"report": "report.html", "metrics": "metrics.json", "model": "model.palate"}


@dataclass(frozen=True, eq=False)
class ReportItem:
    """A table, an optional chart of it, and a caption computed from the data."""

    name: str  # The key in `Study.tables` and `Study.charts`.
    title: str
    caption: str
    table: pl.DataFrame
    chart: Chart | None = None
    full_width: bool = False
    collapsed: bool = False
    highlighted_row_index: int | None = None
    divider_row_index: int | None = None  # The first row after omitted rows.
    significant_digits: int = 3  # Of each column's largest magnitude.


@dataclass(eq=False)
class Section:
    """One titled part of the page.

    Attributes:
        findings: Sentences for the top of the page.
        omissions: What the section omits, and why.
        extra_tables: Tables that are too long for the page.
        search_table: The rows of the search box: an optional `title`, a string `item`, then numeric columns.
        bullet_lists: Lines of text by heading.
        command: The command that reproduces the report.
    """

    title: str
    introduction: str = ""
    report_items: list[ReportItem] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)
    extra_tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    search_table: pl.DataFrame | None = None
    bullet_lists: dict[str, list[str]] = field(default_factory=dict)
    command: str = ""

    @property
    def anchor(self) -> str:
        return self.title.lower().replace(" ", "-")


class _SuggestingDict[Value](dict[str, Value]):
    """A dictionary whose `KeyError` lists the closest keys, since a report has dozens of names."""

    def __missing__(self, name: str) -> Value:
        closest_names = get_close_matches(str(name), self, cutoff=0)
        raise KeyError(f"This study has no {name!r}. The nearest names are {format_list(closest_names)}.")


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """A report's findings, tables and charts; after `run`, also its metrics and model."""

    title: str
    subtitle: str
    key_metrics: dict[str, str]  # Formatted values by label, for the top of the page.
    findings: list[str]
    sections: list[Section]
    metrics: dict[str, Any]
    model: "Model | None" = None  # noqa: UP037  (`inspect.signature` would evaluate it)
    comparison_summary: str = ""  # The findings of the model comparison.
    pseudonyms: pl.DataFrame | None = None  # `pseudonym` and `user`, if ids are hidden. Never saved.
    # The evaluated model's output for the test rows, with real user ids. At most one of them is set.
    predictions: pl.DataFrame | None = None
    recommendations: pl.DataFrame | None = None
    input_paths: tuple[Path, ...] = ()  # `save` never overwrites these.
    files: dict[str, Path] = field(default_factory=dict)  # The paths that the last `save` wrote.

    @cached_property
    def tables(self) -> dict[str, pl.DataFrame]:
        """Every table by name. Each chart has a table of the same name."""
        tables = _SuggestingDict[pl.DataFrame]()
        for section in self.sections:
            tables.update({report_item.name: report_item.table for report_item in section.report_items})
            tables.update(section.extra_tables)
        return tables

    @cached_property
    def charts(self) -> dict[str, Chart]:
        """Every chart by name."""
        return _SuggestingDict(
            (report_item.name, replace(report_item.chart, title=report_item.title))
            for section in self.sections
            for report_item in section.report_items
            if report_item.chart is not None
        )

    @property
    def notes(self) -> list[str]:
        """What the report omits, and why."""
        return [f"{section.title}. {omission}" for section in self.sections for omission in section.omissions]

    def html(self) -> str:
        """Render the report as one page that makes no network request."""
        return render_page(
            self.title, self.subtitle, self.key_metrics, self.findings, self.sections, self.charts
        )

    def save(self, folder: PathLike, *, tables: bool = False, charts: bool = False) -> dict[str, Path]:
        """Write the report, and any metrics, test output and model. All files are replaced, or none.

        Args:
            folder: The output directory.
            tables: Also write each table as CSV, in the subdirectory `tables`.
            charts: Also write each chart as SVG and PNG, in the subdirectory `charts`.
        """
        output_names = (
            {"report": OUTPUT_FILE_NAMES["report"]} if self.model is None else dict(OUTPUT_FILE_NAMES)
        )
        tables_by_path = (
            {f"tables/{name}.csv": table for name, table in self.tables.items()} if tables else {}
        )
        for name, table in (("predictions", self.predictions), ("recommendations", self.recommendations)):
            if table is not None:
                output_names[name] = f"{name}.csv"
                tables_by_path[output_names[name]] = table
        directory = check_output_directory(
            folder, [*output_names.values(), *tables_by_path], self.input_paths
        )
        html = self.html()  # Rendering may write to the cache, which is not part of the transaction.
        with replace_together():
            for relative_path, table in tables_by_path.items():
                write_table(table, directory / relative_path)
            if charts:
                self._write_charts(directory / "charts")
            _write_bytes(html.encode(errors="replace"), directory / output_names["report"])
            if self.model is not None:
                metrics_json = json.dumps(self.metrics, indent=2) + "\n"
                _write_bytes(metrics_json.encode(), directory / output_names["metrics"])
                # Replaced last, so that a server does not load a model that is then rolled back.
                self.model.save(directory / output_names["model"])
        if tables:
            output_names["tables"] = "tables"
        if charts:
            output_names["charts"] = "charts"
        self.files.clear()
        self.files.update({key: directory / name for key, name in output_names.items()})
        return dict(self.files)

    def _write_charts(self, directory: Path) -> None:
        for name, chart in self.charts.items():
            svg = chart.svg()
            _write_bytes(svg.encode(), directory / f"{name}.svg")
            _write_bytes(convert_svg_to_png(svg), directory / f"{name}.png")

    def __repr__(self) -> str:
        return "\n".join([f"Study of {self.title}", *(f"- {finding}" for finding in self.findings)])

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.html())}"></iframe>'


def validate_output_directory(
    out: PathLike | None, file_names: Iterable[str], inputs: Iterable[object], *, is_required: bool
) -> Path | None:
    """Check, before any work starts, that `file_names` can be written in `out` and overwrite no `inputs`."""
    if out is not None:
        return check_output_directory(out, file_names, inputs)
    if is_required:
        raise InvalidParameterError(
            "out", f"Tables and charts need an output directory. Specify {format_option('out')}."
        )
    return None


def _write_bytes(content: bytes, path: Path) -> None:
    with open_atomic(path) as stream:
        stream.write(content)
