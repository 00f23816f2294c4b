"""`palate.explore`, and the sections of any report that need no fitted model."""

from palate import __version__
from palate.data import splitting
from palate.data.interactions import Interactions
from palate.data.ratings import Ratings
from palate.data.source import Source
from palate.ingest.reader import read
from palate.ingest.splitting import parse_cutoff
from palate.parameters import (
    MAX_SEED,
    ColumnsOption,
    CutoffOption,
    DataSource,
    Feedback,
    ReadOptions,
    ScaleOption,
    SplitMethod,
)
from palate.report.event_statistics import EventStatistics
from palate.report.formatting import format_number, format_percent, format_source_name, format_source_notes
from palate.report.pseudonyms import make_pseudonym_table
from palate.report.sections import (
    event_activity,
    event_overview,
    genres,
    methodology,
    overview,
    rating_distribution,
    search,
    temporal_trends,
    user_item_activity,
)
from palate.report.split_plan import validate_split_options
from palate.report.statistics import RatingStatistics, RatingTotals
from palate.report.study import OUTPUT_FILE_NAMES, Section, Study, validate_output_directory
from palate.utils.files import PathLike
from palate.utils.validation import validate_integer


def explore(
    data: DataSource,
    *,
    out: PathLike | None = None,
    split: SplitMethod | None = None,
    test: float = 0.1,
    cutoff: CutoffOption | None = None,
    seed: int = 0,
    tables: bool = False,
    charts: bool = False,
    command: str | None = None,
    items: DataSource | None = None,
    users: DataSource | None = None,
    columns: ColumnsOption | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    scale: ScaleOption | None = None,
    feedback: Feedback | None = None,
    target: str | None = None,
) -> Study:
    """Report descriptive statistics of ratings or of an event log, without fitting a model.

    `data` and the keywords from `items` on are as for `palate.read`.

    Args:
        out: Also write `report.html` into this directory.
        split: Describe only the training rows of a split by this method.
        test: The fraction of rows that `split` holds out.
        cutoff: Describe only the rows up to this time.
        seed: The seed of the split and of the sparsity sample.
        tables: Also write each table as CSV. Requires `out`.
        charts: Also write each chart as SVG and PNG. Requires `out`.
        command: The command that the page shows for reproducing it. By default, this call.
    """
    read_options = ReadOptions(
        items=items,
        users=users,
        columns=columns,
        separator=separator,
        encoding=encoding,
        scale=scale,
        feedback=feedback,
        target=target,
    )
    validate_integer("seed", seed, 0, MAX_SEED)
    validate_split_options(split, cutoff=cutoff)
    if cutoff is not None:
        split = "time"
    inputs = [data, *read_options.values()]
    validate_output_directory(out, [OUTPUT_FILE_NAMES["report"]], inputs, is_required=tables or charts)
    if not command:
        keywords = {
            "split": split,
            "test": test if split and cutoff is None else None,
            "cutoff": cutoff,
            "seed": seed,
            **read_options,
        }
        command = methodology.format_python_call("explore", data, keywords)

    interactions = read(data, **read_options)
    instant = parse_cutoff(cutoff, interactions)
    if isinstance(interactions, Ratings):
        totals = RatingTotals([RatingStatistics(interactions)])
        if split is None:
            study = build_data_study(totals.parts[0], None, totals, seed)
        else:
            train_ratings, test_ratings = splitting.split_interactions(
                interactions, split, test, seed, instant
            )
            study = build_data_study(RatingStatistics(train_ratings), test_ratings, totals, seed)
    elif split is None:
        study = build_event_study(interactions)
    else:
        train_events, _ = splitting.split_interactions(interactions, split, test, seed, instant)
        study = build_event_study(interactions, train_events)
    study.sections.append(methodology.build_section(interactions, command, split))
    if out is not None:
        study.save(out, tables=tables, charts=charts)
    return study


def build_data_study(
    statistics: RatingStatistics, test_ratings: Ratings | None, totals: RatingTotals, seed: int
) -> Study:
    """Build the data sections. If there are `test_ratings`, `statistics` describes the training rows."""
    source = statistics.ratings.source
    is_split = test_ratings is not None
    sections = [
        overview.build_overview_section(statistics, test_ratings, totals),
        rating_distribution.build_section(statistics),
        user_item_activity.build_item_section(statistics, is_split=is_split),
        user_item_activity.build_user_section(statistics),
        overview.build_sparsity_section(statistics, seed),
        temporal_trends.build_release_year_section(statistics),
        temporal_trends.build_time_section(statistics),
        genres.build_section(statistics),
        overview.build_search_section(statistics, totals, is_split=is_split),
    ]
    return Study(
        title=format_source_name(source),
        subtitle="Palate report: the training rows" if is_split else "Palate report",
        key_metrics=_format_key_metrics(totals),
        findings=_collect_findings(sections, source),
        sections=sections,
        metrics={"palate": __version__, "data": _make_data_metrics(statistics)},
        pseudonyms=make_pseudonym_table(statistics.ratings),
        input_paths=source.files,
    )


def build_event_study(log: Interactions, train: Interactions | None = None) -> Study:
    """Build the data sections of `log`. With `train`, all but the totals and the look-up describe that."""
    totals = EventStatistics(log)
    statistics = totals if train is None else EventStatistics(train)
    sections = [
        event_overview.build_overview_section(statistics, is_training_part=train is not None),
        event_overview.build_event_section(statistics),
        event_activity.build_item_section(statistics),
        event_activity.build_user_section(statistics),
        event_activity.build_repeat_section(statistics),
        event_activity.build_session_section(statistics),
        search.build_section(totals.items, ["events", "users"], "Counts are of the whole log."),
    ]
    size_finding = event_overview.describe_size(totals)
    if train is not None:
        size_finding += f" The rest of the page describes the {len(train):,} training events."
    sizes = {"events": len(log), "users": totals.users.height, "items": totals.items.height}
    key_metrics = {name.title(): f"{count:,}" for name, count in sizes.items()}
    data_metrics = {
        "source": log.source.name,
        "simulated": log.source.simulated,
        **sizes,
        "repeat_share": log.repeat_share,
        "target": log.target_event,
        "notes": list(log.source.notes),
    }
    return Study(
        title=format_source_name(log.source),
        subtitle="Palate report" if train is None else "Palate report: the training rows",
        key_metrics=key_metrics | {"Repeats": format_percent(log.repeat_share)},
        findings=[size_finding, *_collect_findings(sections, log.source)],
        sections=sections,
        metrics={"palate": __version__, "data": data_metrics},
        pseudonyms=make_pseudonym_table(statistics.log),
        input_paths=log.source.files,
    )


def _collect_findings(sections: list[Section], source: Source) -> list[str]:
    findings = [finding for section in sections for finding in section.findings]
    return [*findings, " ".join(format_source_notes(source)) or "Nothing was dropped or skipped on reading."]


def _format_key_metrics(totals: RatingTotals) -> dict[str, str]:
    return {
        "Ratings": f"{totals.rating_count:,}",
        "Users": f"{totals.user_count:,}",
        "Items": f"{totals.items.height:,}",
        "Density": format_percent(totals.density),
        "Mean rating": format_number(totals.mean),
    }


def _make_data_metrics(statistics: RatingStatistics) -> dict[str, object]:
    """Return the `data` object of `metrics.json`."""
    source = statistics.ratings.source
    return {
        "source": source.name,
        "simulated": source.simulated,
        "ratings": len(statistics.ratings),
        "users": statistics.users.height,
        "items": statistics.items.height,
        "mean": statistics.mean,
        "sd": statistics.std,
        "notes": list(source.notes),
    }
