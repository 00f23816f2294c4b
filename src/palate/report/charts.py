"""`Chart`, a Vega-Lite chart, and builders for its encodings and layers.

Users' text enters a specification only as data, never as a field name or an expression.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import polars.selectors as cs

from palate.exceptions import InvalidParameterError
from palate.report.formatting import format_heading, is_count_column, is_fraction_column, is_label_column
from palate.utils.files import PathLike, open_atomic

type Spec = dict[str, Any]

# The Okabe-Ito palette, which is distinguishable under each type of color blindness.
BLUE = "#0072b2"
ORANGE = "#e69f00"
SKY_BLUE = "#56b4e9"
_GREEN = "#009e73"
_PINK = "#cc79a7"
_RED = "#d55e00"
_TEXT_COLOR = "#1d2733"
_MUTED_COLOR = "#5b6673"
_GRID_COLOR = "#e8ebef"

SI_LABEL_EXPRESSION = "format(datum.value, abs(datum.value) >= 1000 ? '~s' : '.6~r')"  # 1500 as 1.5k
_WIDTH_PIXELS = 480
_ROW_HEIGHT_PIXELS = 21
_MAX_POINT_MARKERS = 45
_TEXT_OUTLINE = {"stroke": "white", "strokeWidth": 3, "strokeJoin": "round"}

_THEME: Spec = {
    "font": "system-ui, Helvetica, Arial, sans-serif",
    "view": {"stroke": None},
    "mark": {"color": BLUE},
    "line": {"strokeWidth": 2, "strokeJoin": "round"},
    "text": {"color": _TEXT_COLOR, "fontSize": 11},
    "range": {"category": [BLUE, ORANGE, _GREEN, _PINK, SKY_BLUE, _RED]},
    "title": {"anchor": "start", "color": _TEXT_COLOR, "fontSize": 14, "offset": 10},
    "axis": {
        "domainColor": "#b9c0c9",
        "tickColor": "#b9c0c9",
        "gridColor": _GRID_COLOR,
        "labelColor": _MUTED_COLOR,
        "labelFontSize": 11,
        "labelSeparation": 6,
        "titleColor": _MUTED_COLOR,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "titlePadding": 8,
    },
    "axisX": {"labelAngle": 0, "labelOverlap": "greedy"},
    "axisY": {"domain": False, "ticks": False, "labelPadding": 6},
    "legend": {
        "orient": "top",
        "labelColor": _TEXT_COLOR,
        "labelFontSize": 11,
        "offset": 8,
        "titleColor": _MUTED_COLOR,
        "titleFontWeight": "normal",
    },
}


@dataclass(frozen=True, eq=False, repr=False)
class Chart:
    """A chart that displays in a notebook and saves as an image.

    `spec` is plain Vega-Lite with inline data, so `altair.Chart.from_dict` accepts it.
    """

    layers: list[Spec]
    height: int = 230  # pixels
    title: str = ""

    @property
    def spec(self) -> Spec:
        return {
            "$schema": "https://vega.github.io/schema/vega-lite/v6.json",
            "title": self.title,
            "width": _WIDTH_PIXELS,
            "height": self.height,
            "autosize": {"type": "fit-x", "contains": "padding"},
            "layer": self.layers,
            "config": _THEME,
        }

    def svg(self) -> str:
        import vl_convert

        return vl_convert.vegalite_to_svg(self.spec)

    def png(self, scale: float = 2) -> bytes:
        return convert_svg_to_png(self.svg(), scale)

    def save(self, path: PathLike) -> None:
        """Write a PNG or SVG image, according to the suffix of `path`."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".png", ".svg"):
            raise InvalidParameterError(
                "path", f"There is no image format called {suffix!r}. Choose from .png, .svg."
            )
        with open_atomic(path) as stream:
            stream.write(self.png() if suffix == ".png" else self.svg().encode())

    def __repr__(self) -> str:
        return f"<Chart: {self.title}>"

    def _repr_svg_(self) -> str:
        return self.svg()


def convert_svg_to_png(svg: str, scale: float = 2) -> bytes:
    import vl_convert

    return vl_convert.svg_to_png(svg, scale=scale)


# Encodings


def make_numeric_axis(column: str, title: str | None = None, *, grid: bool = True, **scale: Any) -> Spec:
    """Encode `column` on a quantitative axis. `scale` takes Vega-Lite's scale properties."""
    axis: Spec = {"grid": grid, "tickCount": 5}
    if is_fraction_column(column):
        axis["format"] = ".3~%"
    elif is_label_column(column) or is_count_column(column):
        integer_label = SI_LABEL_EXPRESSION if is_count_column(column) else "format(datum.value, 'd')"
        axis |= {"labelExpr": f"datum.value % 1 ? '' : {integer_label}", "tickMinStep": 1}
    else:
        axis["labelExpr"] = SI_LABEL_EXPRESSION
    # No chart is stacked, and Vega's stack transform fails on a category such as "constructor".
    return _make_channel(column, "quantitative", title) | {"axis": axis, "scale": scale, "stack": None}


def make_x_axis(column: str, title: str | None = None, **scale: Any) -> Spec:
    """Encode `column` on a quantitative axis with no grid, whose domain is the data's range."""
    default_scale = {"zero": False, "nice": False, "padding": 8}
    return make_numeric_axis(column, title, grid=False, **default_scale | scale)


def apply_log_scale(encoding: Spec, counts: pl.Series) -> Spec:
    """Return `encoding` on a log scale, with a tick density that suits the range of `counts`."""
    values = counts.to_numpy()
    mantissas = (1, 3) if values.max() >= 30 * values.min() else (1, 2, 3, 5, 7)
    tick_values = [mantissa * 10**exponent for exponent in range(10) for mantissa in mantissas]
    return encoding | {
        "title": f"{encoding['title']} (log scale)",
        "axis": encoding["axis"] | {"values": tick_values, "tickCount": 50},
        "scale": {"type": "log", "nice": False, "padding": encoding["scale"].get("padding", 8)},
    }


def make_category_axis(column: str, title: str | None = None) -> Spec:
    """Encode `column` as nominal values, in row order."""
    return _make_channel(column, "nominal", title) | {"sort": None}


def make_series_encoding(column: str) -> Spec:
    """Encode `column` as the series of a legend."""
    return make_category_axis(column) | {"title": None, "legend": {"columns": 2, "labelLimit": 170}}


def _make_channel(column: str, field_type: str, title: str | None = None) -> Spec:
    return {"field": column, "type": field_type, "title": title or format_heading(column)}


def _make_tooltip_field(column: str, dtype: pl.DataType) -> Spec:
    if not dtype.is_numeric() or is_label_column(column, dtype):
        return _make_channel(column, "nominal")
    if is_fraction_column(column):
        number_format = ".3~%"
    elif dtype.is_integer():
        number_format = ",d"
    else:
        number_format = ",.5~r"
    return _make_channel(column, "quantitative") | {"format": number_format}


# Layers


def make_layer(table: pl.DataFrame, mark: Spec, *, tooltip: bool = True, **encoding: Spec) -> Spec:
    """Return a layer with `table` as inline data. The tooltip shows every column."""
    rows = table.with_columns(cs.float().round_sig_figs(7).fill_nan(None)).to_dicts()
    channels: Spec = dict(encoding)
    if tooltip:
        channels["tooltip"] = [_make_tooltip_field(name, dtype) for name, dtype in table.schema.items()]
    return {"data": {"values": rows}, "mark": mark, "encoding": channels}


def make_bar_layer(
    table: pl.DataFrame, x_column: str, y_column: str, y_title: str | None = None, **encoding: Spec
) -> Spec:
    x = make_category_axis(x_column)
    y = make_numeric_axis(y_column, y_title)
    return make_layer(table, {"type": "bar"}, tooltip=True, x=x, y=y, **encoding)


def make_histogram_layer(
    bins: pl.DataFrame, x_title: str, y_title: str | None = None, *, log_x: bool = False
) -> Spec:
    """Draw `bins`, whose columns are `from`, `to` and the bar height."""
    x = make_x_axis("from", x_title, padding=0)
    if log_x:
        x = apply_log_scale(x, bins["to"])
    y = make_numeric_axis(bins.columns[2], y_title, zero=True)
    mark = {"type": "rect", "stroke": "white", "strokeWidth": 0.75}
    return make_layer(bins, mark, x=x, x2={"field": "to"}, y=y, y2={"datum": 0})


def make_line_layer(table: pl.DataFrame, x: Spec, y: Spec, *, series_column: str | None = None) -> Spec:
    """Draw one line per series. Series differ in marker or dash as well as color, for grayscale printing."""
    mark: Spec = {"type": "line"}
    has_markers = table.n_unique(x["field"]) <= _MAX_POINT_MARKERS
    if has_markers:
        mark["point"] = {"size": 36}
    encoding = {"x": x, "y": y}
    if series_column:
        # Vega-Lite merges the two legends only if their domains are explicit.
        domain = table[series_column].unique(maintain_order=True).to_list()
        series = make_series_encoding(series_column) | {"scale": {"domain": domain}}
        encoding["color"] = series
        encoding["shape" if has_markers else "strokeDash"] = series
    return make_layer(table, mark, tooltip=True, **encoding)


def make_trend_layer(table: pl.DataFrame, x: Spec, y: Spec) -> Spec:
    return make_layer(table, {"type": "line", "color": _RED, "strokeWidth": 2.5}, tooltip=False, x=x, y=y)


def make_reference_line_layer(table: pl.DataFrame, x: Spec, y: Spec) -> Spec:
    mark = {"type": "line", "color": _MUTED_COLOR, "strokeWidth": 1, "strokeDash": [4, 3]}
    return make_layer(table, mark, tooltip=False, x=x, y=y)


def make_scatter_layer(points: pl.DataFrame, x: Spec, y: Spec) -> Spec:
    """Draw circles whose size encodes the count in the last column of `points`."""
    count_column = points.columns[-1]
    max_count = max(points[count_column].to_numpy().max(), 30)
    min_area = 14 if points.height > 100 else 50
    scale = {"type": "sqrt", "domain": [1, max_count], "range": [min_area, 110]}
    size = {"field": count_column, "type": "quantitative", "scale": scale, "legend": None}
    return make_layer(points, {"type": "circle", "opacity": 0.45}, x=x, y=y, size=size)


def make_vertical_rule_layers(x_value: float, label: str) -> list[Spec]:
    """Draw a dashed vertical rule at `x_value`, with `label` above it."""
    x = {"datum": x_value, "type": "quantitative"}
    table = pl.DataFrame({"text": [label]})
    rule_mark = {"type": "rule", "color": _TEXT_COLOR, "strokeDash": [4, 3], "opacity": 0.7}
    text_mark = {"type": "text", "baseline": "bottom", "dy": -3}
    return [
        make_layer(table, rule_mark, tooltip=False, x=x),
        make_layer(table, text_mark, tooltip=False, x=x, y={"value": 0}, text={"field": "text"}),
    ]


def make_text_layers(table: pl.DataFrame, text_column: str, x: Spec, y: Spec) -> list[Spec]:
    """Draw text with a white outline, which keeps it legible over other marks."""
    text_mark = {"type": "text", "dy": -9, "limit": 150}
    return [
        make_layer(table, mark, tooltip=False, x=x, y=y, text={"field": text_column})
        for mark in (text_mark | _TEXT_OUTLINE, text_mark)
    ]


def _make_value_label_layer(
    table: pl.DataFrame, column: str, value_format: str, offset_pixels: int, position: dict[str, Spec]
) -> Spec:
    text = {"field": column, "type": "quantitative", "format": value_format}
    mark = {"type": "text", "align": "left", "dx": offset_pixels, "color": _MUTED_COLOR}
    return make_layer(table, mark, tooltip=False, text=text, **position)


# Complete charts


def make_horizontal_chart(
    table: pl.DataFrame,
    category_column: str,
    x: Spec,
    *,
    use_dots: bool = False,
    value_format: str | None = None,
    background_layers: list[Spec] | None = None,
    color: Spec | None = None,
) -> Chart:
    """Draw a horizontal bar per category. Columns `low` and `high`, if present, become error bars.

    Args:
        use_dots: Draw a dot plot, whose axis need not include zero.
        value_format: The d3 format of a label beside each mark. None draws no labels.
    """
    y_axis = {"labelLimit": 190, "labelColor": _TEXT_COLOR, "grid": use_dots}
    y = make_category_axis(category_column) | {"title": None, "axis": y_axis}
    layers = list(background_layers or [])
    label_x = x
    if "low" in table.columns:
        label_x = x | {"field": "high"}
        error_bar = {"type": "rule", "color": BLUE, "strokeWidth": 2}
        low_x = x | {"field": "low"}
        layers.append(make_layer(table, error_bar, tooltip=False, x=low_x, x2={"field": "high"}, y=y))
    mark = {"type": "circle", "size": 70, "opacity": 1} if use_dots else {"type": "bar"}
    encoding = {"x": x, "y": y}
    if color:
        encoding["color"] = color
    layers.append(make_layer(table, mark, tooltip=True, **encoding))
    if value_format:
        offset_pixels = 8 if use_dots else 4
        label_position = {"x": label_x, "y": y}
        layers.append(_make_value_label_layer(table, x["field"], value_format, offset_pixels, label_position))
    return Chart(layers, height=_ROW_HEIGHT_PIXELS * table.height + 6)


def make_grouped_bar_chart(
    table: pl.DataFrame, category_column: str, x: Spec, *, series_column: str
) -> Chart:
    """Draw a horizontal bar for each series within each category."""
    position = {
        "x": x,
        "y": make_category_axis(category_column) | {"title": None, "axis": {"labelColor": _TEXT_COLOR}},
        "yOffset": make_category_axis(series_column),
    }
    color = make_series_encoding(series_column)
    bars = make_layer(table, {"type": "bar"}, tooltip=True, color=color, **position)
    labels = _make_value_label_layer(table, x["field"], ".3r", 4, position)
    return Chart([bars, labels], height=45 * table[category_column].n_unique())
