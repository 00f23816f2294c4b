"""An event log as a whole: its size, its first rows, and its events by type and over time."""

import polars as pl

from palate.data.interactions import Interactions
from palate.report import charts
from palate.report.charts import Chart, Spec
from palate.report.event_statistics import EventStatistics
from palate.report.formatting import format_list, format_percent, format_tie
from palate.report.statistics import make_item_table
from palate.report.study import ReportItem, Section
from palate.utils.arrays import MISSING_TIMESTAMP
from palate.utils.formatting import format_count

_PREVIEW_ROW_COUNT = 6
_MAX_PLOTTED_TYPES = 12
_MAX_PERIOD_COUNT = 120
# Name, Polars duration, approximate seconds, and label format.
_PERIODS = (
    ("minute", "1m", 60, "%Y-%m-%d %H:%M"),
    ("hour", "1h", 3_600, "%Y-%m-%d %H:%M"),
    ("day", "1d", 86_400, "%Y-%m-%d"),
    ("week", "1w", 7 * 86_400, "%Y-%m-%d"),
    ("month", "1mo", 30 * 86_400, "%Y-%m"),
    ("year", "1y", 365 * 86_400, "%Y"),
)
_WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_MIN_DAYS_FOR_WEEKDAYS = 14


def build_overview_section(statistics: EventStatistics, *, is_training_part: bool) -> Section:
    log = statistics.log
    size = {"events": len(log), "users": statistics.users.height, "items": statistics.items.height}
    size["pairs"] = statistics.pair_count
    if statistics.sessions is not None:
        size["sessions"] = statistics.sessions.height
    table = pl.DataFrame([size])
    density = statistics.pair_count / (size["users"] * size["items"])
    caption = (
        f"{format_count(statistics.pair_count, 'distinct user-item pair')}, "
        f"which is {format_percent(density)} of the user-item matrix."
    )
    if len(statistics.times):
        dates = statistics.times.dt.date()
        table = table.with_columns(first_date=dates.min(), last_date=dates.max())
    report_items = [
        ReportItem("overview", "Size", caption, table, full_width=True),
        _tabulate_first_rows(statistics),
    ]
    introduction = "The page describes the training events only." if is_training_part else ""
    return Section("Overview", introduction, report_items)


def describe_size(statistics: EventStatistics) -> str:
    period = ""
    if len(statistics.times):
        dates = statistics.times.dt.date()
        first_date = str(dates.min())
        last_date = str(dates.max())
        period = f", on {first_date}" if first_date == last_date else f", from {first_date} to {last_date}"
    return f"The log holds {statistics.log.describe()}{period}."


def build_event_section(statistics: EventStatistics) -> Section:
    section = Section("Events")
    event_types = statistics.event_types
    if event_types is None:
        section.omissions.append("No chart by type: the log has no column of event types.")
    else:
        report_item = _plot_event_types(event_types, statistics.log)
        section.report_items.append(report_item)
        if event_types.height > 1:
            section.findings.append(report_item.caption)
    times = statistics.times
    if times.n_unique() < 2:
        reason = "every event has the same time" if len(times) else "the log has no times"
        section.omissions.append(f"No charts over time: {reason}.")
        return section
    section.introduction = "Times are in UTC."
    timestamps = statistics.log.timestamps
    assert timestamps is not None
    user_indices = statistics.log.user_indices[timestamps != MISSING_TIMESTAMP]
    events = pl.DataFrame({"time": times, "user": user_indices})
    span_seconds = _compute_span_seconds(times)
    # The two period charts come first, so that they share a row.
    section.report_items[:0] = _plot_periods(events, span_seconds)
    if span_seconds >= _MIN_DAYS_FOR_WEEKDAYS * 86_400:
        section.report_items.append(_plot_weekdays(times))
    if len(times) < len(statistics.log):
        missing_count = format_count(len(statistics.log) - len(times), "event")
        section.omissions.append(f"Omitted from the charts over time: {missing_count} with no time.")
    return section


def _compute_span_seconds(times: pl.Series) -> int:
    seconds = times.dt.epoch("s").to_numpy()
    return int(seconds.max() - seconds.min())


def _tabulate_first_rows(statistics: EventStatistics) -> ReportItem:
    log = statistics.log
    rows = slice(_PREVIEW_ROW_COUNT)
    table = log.to_frame(rows).with_columns(user=statistics.user_labels.gather(log.user_indices[rows]))
    caption = f"The first {format_count(table.height, 'event')} as read."
    if log.timestamps is not None:
        timestamps = pl.Series(log.timestamps[rows]).replace(MISSING_TIMESTAMP, None)
        table = table.with_columns(time=pl.from_epoch(timestamps))
    if log.session_indices is not None:
        # A session id can be a credential or an order number, so it is never shown.
        numbers = pl.Series(log.session_indices[rows]).rank("dense")
        table = table.with_columns(session="S" + numbers.cast(pl.String))
        caption += " Session ids are replaced by pseudonyms."
    table = table.with_columns(make_item_table(log, log.item_indices[rows]).drop("item"))
    return ReportItem("first_rows", "First rows", caption, table, full_width=True)


def _plot_event_types(table: pl.DataFrame, log: Interactions) -> ReportItem:
    shares = [f"“{name}” ({format_percent(share)})" for name, share in table["event", "share"].head(4).rows()]
    if table.height > len(shares):
        shares.append(format_count(table.height - len(shares), "rarer type"))
    caption = f"By type, the events are {format_list(shares)}."
    if log.target_event is not None:
        caption += f" The type to predict is “{log.target_event}”."
    plotted = table.head(_MAX_PLOTTED_TYPES)
    x = charts.make_numeric_axis("events", domain=[0, 1.2 * table["events"][0]], nice=False)
    chart = charts.make_horizontal_chart(plotted, "event", x, value_format=",d")
    return ReportItem("event_types", "Events by type", caption, table, chart)


def _plot_periods(events: pl.DataFrame, span_seconds: int) -> list[ReportItem]:
    """Plot the events and the active users in each period. `events` has the columns `time` and `user`."""
    unit, duration, _, label_format = next(
        (period for period in _PERIODS if span_seconds <= _MAX_PERIOD_COUNT * period[2]), _PERIODS[-1]
    )
    counts = events.group_by(pl.col("time").dt.truncate(duration)).agg(
        events=pl.len(), users=pl.n_unique("user")
    )
    periods = counts.select(pl.datetime_range(pl.min("time"), pl.max("time"), duration))
    table = periods.join(counts, "time", how="left", maintain_order="left").fill_null(0)
    table = table.select(pl.col("time").dt.strftime(label_format).alias(unit), "events", "users")
    axis = {"ticks": False, "labelSeparation": 24, "labelPadding": 9}
    x: Spec = {"field": unit, "type": "ordinal", "title": unit.title(), "axis": axis}
    report_items = []
    for column, title, noun in (("events", "Events", "event"), ("users", "Active users", "user")):
        peak_period, peak_count = table.sort(column, maintain_order=True)[unit, column].row(-1)
        period_text = f"the week of {peak_period}" if unit == "week" else peak_period
        caption = (
            f"The peak is {period_text}, with {format_count(peak_count, noun)}{format_tie(table[column])}. "
            f"The first and the last {unit} may be incomplete."
        )
        y = charts.make_numeric_axis(column)
        chart = Chart([charts.make_layer(table, {"type": "bar"}, x=x, y=y)])
        report_items.append(ReportItem(f"{column}_over_time", f"{title} by {unit}", caption, table, chart))
    return report_items


def _plot_weekdays(times: pl.Series) -> ReportItem:
    counts = dict(times.dt.weekday().value_counts().rows())
    table = pl.DataFrame({"weekday": _WEEKDAYS, "events": [counts.get(day, 0) for day in range(1, 8)]})
    table = table.with_columns(share=pl.col("events") / len(times))
    weekday, _, share = table.sort("events", maintain_order=True).row(-1)
    caption = f"{weekday} has the most events, {format_percent(share)}{format_tie(table['events'])}."
    x = charts.make_numeric_axis("share", "Share of events", domain=[0, 1.2 * share], nice=False)
    chart = charts.make_horizontal_chart(table, "weekday", x, value_format=".1%")
    return ReportItem("events_by_weekday", "Events by day of the week", caption, table, chart)
