"""Rendering of a report as one self-contained HTML page."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version

import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from palate import __version__
from palate.exceptions import PalateError
from palate.report.charts import Chart
from palate.report.formatting import format_column, format_heading, is_quantity_column
from palate.utils.files import get_cache_directory, open_atomic

_MAX_DISPLAYED_ROWS = 120


def render_page(
    title: str,
    subtitle: str,
    key_metrics: Mapping[str, str],
    findings: Sequence[str],
    sections: Sequence[object],
    charts: Mapping[str, Chart],
) -> str:
    """Render `page.html`. `sections` holds `study.Section`s, which only the template reads."""
    template = _get_jinja_environment().get_template("page.html")
    return template.render(
        title=title,
        subtitle=subtitle,
        key_metrics=key_metrics,
        findings=findings,
        sections=sections,
        chart_specs={name: chart.spec | {"title": ""} for name, chart in charts.items()},
        vega_bundle=Markup(_load_vega_bundle()),
        version=__version__,
    )


@cache
def _load_vega_bundle() -> str:
    """Return Vega, Vega-Lite and Vega-Embed as one script. Bundling takes a second, so it is cached."""
    cache_path = get_cache_directory() / f"vega-{version('vl-convert-python')}.js"
    with suppress(OSError):
        return cache_path.read_text(encoding="utf-8")
    import vl_convert

    bundle = vl_convert.javascript_bundle()  # type: ignore[call-arg]  # Its stub lacks the default.
    with suppress(PalateError), open_atomic(cache_path) as stream:
        stream.write(bundle.encode())
    return bundle


@cache
def _get_jinja_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("palate.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {
        "separators": (",", ":"),
        "ensure_ascii": False,
        "default": str,
    }
    environment.filters |= {
        "format_table": _format_table,
        "format_inline_code": _format_inline_code,
        "format_heading": format_heading,
        "make_search_data": _make_search_data,
    }
    return environment


def _format_inline_code(text: str) -> Markup:
    """Wrap backquoted model names in `<code>`. `text` is escaped first, so nothing else becomes markup."""
    return Markup(re.sub(r"`([a-z-]+)`", r"<code>\1</code>", str(escape(text))))


def _format_table(table: pl.DataFrame, significant_digits: int) -> dict[str, object]:
    """Return the displayed headings and cells. In a table of items, titles replace the ids."""
    displayed = table.head(_MAX_DISPLAYED_ROWS)
    if "title" in displayed and "user" not in displayed:
        displayed = displayed.drop("item", strict=False)
    formatted_columns = [format_column(column, significant_digits) for column in displayed]
    return {
        "headings": [format_heading(name) for name in displayed.columns],
        "is_numeric": [is_quantity_column(name, dtype) for name, dtype in displayed.schema.items()],
        "rows": list(zip(*formatted_columns, strict=True)),
        "hidden_row_count": table.height - displayed.height,
    }


def _make_search_data(table: pl.DataFrame) -> dict[str, object]:
    """Return the JSON that the search box of `page.js` reads."""
    id_column_index = table.get_column_index("item")
    text_columns = [column.to_list() for column in table.get_columns()[: id_column_index + 1]]
    # Formatted here, as in every other table, so that a value is rounded once and by one rule.
    number_columns = [format_column(column, 3) for column in table.get_columns()[id_column_index + 1 :]]
    return {"rows": list(zip(*text_columns, *number_columns, strict=True)), "idColumnIndex": id_column_index}
