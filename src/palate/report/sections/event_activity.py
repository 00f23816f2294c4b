"""Item popularity, user activity, repeats and sessions in an event log."""

import numpy as np
import polars as pl

from palate.report import binning, charts
from palate.report.charts import Chart
from palate.report.event_statistics import EventStatistics
from palate.report.formatting import format_number, format_percent, format_tie
from palate.report.pseudonyms import describe_user_labels
from palate.report.sections.user_item_activity import describe_concentration, plot_long_tail
from palate.report.statistics import make_display_titles
from palate.report.study import ReportItem, Section
from palate.utils.arrays import Array
from palate.utils.formatting import format_count

_LISTED_ROW_COUNT = 10


def build_item_section(statistics: EventStatistics) -> Section:
    items = statistics.items
    counts = items["events"].to_numpy()
    top_items = _select_top_items(items)
    caption = (
        f"{make_display_titles(top_items)[0]} leads, with {format_count(counts[0], 'event')} "
        f"by {format_count(items['users'][0], 'user')}{format_tie(items['events'])}."
    )
    report_items = [
        plot_long_tail(counts, "item", "event"),
        _plot_count_distribution(counts, "item_count_histogram", "item", "event"),
        ReportItem("most_popular_items", "Most popular items", caption, top_items, full_width=True),
    ]
    finding = f"{describe_concentration(counts, 'item', 'event')} {caption}"
    return Section("Items", report_items=report_items, findings=[finding], extra_tables={"per_item": items})


def build_user_section(statistics: EventStatistics) -> Section:
    users = statistics.users
    counts = users["events"].to_numpy()
    top_users = users.sort("events", descending=True, maintain_order=True).head(_LISTED_ROW_COUNT)
    caption = (
        f"User {top_users['user'][0]} has the most events: {counts.max():,}{format_tie(users['events'])}."
    )
    distribution = _plot_count_distribution(counts, "user_count_histogram", "user", "event")
    report_items = [
        plot_long_tail(counts, "user", "event"),
        distribution,
        ReportItem("most_active_users", "Most active users", caption, top_users, full_width=True),
    ]
    introduction = describe_user_labels(statistics.log)
    return Section(
        "Users", introduction, report_items, [distribution.caption], extra_tables={"per_user": users}
    )


def build_repeat_section(statistics: EventStatistics) -> Section:
    log = statistics.log
    if statistics.pair_count == len(log):
        return Section("Repeats", omissions=["There are none: no user has two events with one item."])
    finding = (
        f"{format_percent(log.repeat_share)} of the events are repeats: "
        "the user has an earlier event with the same item."
    )
    pair_counts = log.user_item_matrix.data.astype(np.int64)
    distribution = _plot_count_distribution(pair_counts, "pair_count_histogram", "user-item pair", "event")
    items = statistics.items.with_columns(repeats=pl.col("events") - pl.col("users"))
    items = items.filter(pl.col("repeats") > 0).sort("repeats", descending=True, maintain_order=True)
    table = _select_top_items(items).with_columns(repeat_share=pl.col("repeats") / pl.col("events"))
    caption = (
        f"{make_display_titles(table)[0]} has the most repeats: {table['repeats'][0]:,} of its "
        f"{format_count(table['events'][0], 'event')}{format_tie(items['repeats'])}."
    )
    most_repeated = ReportItem("most_repeated_items", "Most repeated items", caption, table.drop("users"))
    introduction = finding
    if len(log.event_type_names) > 1:
        introduction += " The two events may be of different types."
    return Section("Repeats", introduction, [distribution, most_repeated], [finding])


def build_session_section(statistics: EventStatistics) -> Section:
    sessions = statistics.sessions
    if sessions is None:
        return Section("Sessions", omissions=["Omitted: the log has no column of sessions or orders."])
    session_counts = np.bincount(sessions["user"].to_numpy())
    report_items = [
        _plot_count_distribution(sessions["items"].to_numpy(), "session_sizes", "session", "distinct item"),
        _plot_count_distribution(session_counts[session_counts > 0], "sessions_per_user", "user", "session"),
    ]
    introduction = (
        f"A session is one visit, basket or order. The log has {sessions.height:,}, "
        f"with a mean length of {format_number(len(statistics.log) / sessions.height)} events."
    )
    return Section("Sessions", introduction, report_items)


def _select_top_items(items: pl.DataFrame) -> pl.DataFrame:
    top_items = items.head(_LISTED_ROW_COUNT)
    return top_items.with_columns(make_display_titles(top_items)) if "title" in items else top_items


def _plot_count_distribution(counts: Array, name: str, entity: str, counted_noun: str) -> ReportItem:
    """Plot how many entities have each number of `counted_noun`. `counts` are positive, one per entity."""
    range_indices, labels = binning.assign_count_ranges(counts)
    range_column = f"{counted_noun.split()[-1]}s"
    entity_column = f"{entity.split()[-1]}s"
    table = pl.DataFrame({range_column: labels, entity_column: np.bincount(range_indices)})
    table = table.with_columns(share=pl.col(entity_column) / len(counts))
    if counts.min() == counts.max():
        caption = f"Every {entity} has {format_count(counts[0], counted_noun)}."
    else:
        median = float(np.median(counts))
        median_text = format_count(1, counted_noun) if median == 1 else f"{median:,.12g} {counted_noun}s"
        caption = f"The median {entity} has {median_text}, and the maximum is {counts.max():,}"
        caption += f"; {format_percent(table['share'][0])} have only one." if counts.min() == 1 else "."
    title = f"{counted_noun.capitalize()}s per {entity}"
    x = charts.make_category_axis(range_column, title)
    y = charts.make_numeric_axis("share", f"Share of {entity_column}")
    chart = Chart([charts.make_layer(table, {"type": "bar"}, x=x, y=y)])
    return ReportItem(name, title, caption, table, chart)
