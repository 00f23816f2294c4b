"""`Evaluation`, the result of `palate.evaluate`."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

from palate.evaluation.ranking_metrics import RANKING_METRICS, drop_empty_columns
from palate.utils.formatting import format_html_table

_RATING_FIELDS = ("rmse", "mae", "mse", "n", "seen", "coverage")
_GAIN_SUFFIXES = {"gain": "_gain", "low": "_gain_low", "high": "_gain_high"}
_TABLE_FIELDS = (
    "by_basis",
    "calibration",
    "rmse_differences",
    "ranking",
    "intervals",
    "differences",
    "by_group",
)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Rating metrics, ranking metrics or both. What was not measured is None."""

    rmse: float | None = None
    mae: float | None = None
    mse: float | None = None
    n: int | None = None  # The number of ratings scored.
    seen: int = 0  # The number of test rows that are also training rows.
    coverage: float | None = None  # The share of ratings inside their 90% interval.
    by_basis: pl.DataFrame | None = None
    calibration: pl.DataFrame | None = None
    rmse_differences: pl.DataFrame | None = None  # Each other system's error, and the gain over it.
    ranking: pl.DataFrame | None = None  # Over known users: one row per cutoff `k` and ranker.
    intervals: pl.DataFrame | None = None
    differences: pl.DataFrame | None = None  # Paired, between the model and each other ranker.
    by_group: pl.DataFrame | None = None
    protocol: dict[str, Any] = field(default_factory=dict)  # `relevant`, `repeats` and, for a model, `by`.
    counts: dict[str, int] = field(default_factory=dict)

    @property
    def summary(self) -> dict[str, Any]:
        """The rating metrics or, without any, the model's ranking metrics."""
        if self.rmse is None:
            return self._flatten_ranking("model") | {"seen": self.seen}
        return {name: value for name in _RATING_FIELDS if (value := getattr(self, name)) is not None}

    @property
    def tables(self) -> dict[str, pl.DataFrame]:
        return {name: table for name in _TABLE_FIELDS if (table := getattr(self, name)) is not None}

    @property
    def display_tables(self) -> list[pl.DataFrame]:
        """The tables that the command prints, without empty columns or tables that only repeat another."""
        tables = [None if self.rmse is None else pl.DataFrame([self.summary]), self.by_basis]
        tables += [self.rmse_differences, self.ranking]
        if self.intervals is not None and self.intervals["low"].is_not_null().any():
            # The model's every metric, then the nDCG of the others.
            is_model = pl.col("ranking") == "model"
            intervals = self.intervals.filter(is_model | (pl.col("metric") == "ndcg"))
            tables.append(intervals.sort(~is_model, maintain_order=True))
            tables.append(None if self.differences is None else self.differences.filter(metric="ndcg"))
        if self.by_group is not None and (self.by_group["group"] != "known users").any():
            tables.append(self.by_group)
        return [drop_empty_columns(table) for table in tables if table is not None]

    def to_frame(self) -> pl.DataFrame:
        """Return one row: the summary, any ranking metrics, the counts, and the gains over other systems."""
        row = self.summary | self._flatten_ranking("model")
        if self.intervals is not None:
            for _, k, metric, _, low, high in self.intervals.filter(ranking="model").rows():
                row[self._format_key(f"{self._rename_metric(metric)}_low", k)] = low
                row[self._format_key(f"{self._rename_metric(metric)}_high", k)] = high
        row |= {f"popularity_{name}": value for name, value in self._flatten_ranking("popularity").items()}
        return pl.DataFrame([row | self.protocol | self.counts | self._flatten_references()])

    def to_dict(self) -> dict[str, Any]:
        """Return the row of `to_frame`, and each table as a list of rows."""
        tables = {name: table.to_dicts() for name, table in self.tables.items()}
        return self.to_frame().row(0, named=True) | tables

    def to_pandas(self) -> Any:
        return self.to_frame().to_pandas()

    def __repr__(self) -> str:
        return f"Evaluation({', '.join(f'{name}={value}' for name, value in self._round_summary().items())})"

    def _repr_html_(self) -> str:
        tables = "".join(table._repr_html_() for table in self.tables.values())
        return format_html_table("Evaluation", self._round_summary()) + tables

    def _flatten_ranking(self, name: str) -> dict[str, Any]:
        if self.ranking is None:
            return {}
        return {
            self._format_key(self._rename_metric(metric), row["k"]): row[metric]
            for row in self.ranking.filter(ranking=name).to_dicts()
            for metric in (*RANKING_METRICS, "disliked", "users")
        }

    def _flatten_references(self) -> dict[str, Any]:
        """Return the headline metric of each other system, and the model's gain over it."""
        row = {}
        if self.rmse_differences is not None:
            for difference in self.rmse_differences.to_dicts():
                prefix = f"{difference['against']}_rmse"
                row[prefix] = difference["rmse"]
                row |= {prefix + suffix: difference[name] for name, suffix in _GAIN_SUFFIXES.items()}
        if self.differences is not None:
            assert self.ranking is not None
            ndcg = self.ranking.select("k", "ndcg", against="ranking")
            differences = self.differences.filter(metric="ndcg")
            for difference in differences.join(ndcg, ["against", "k"], maintain_order="left").to_dicts():
                for name, suffix in ({"ndcg": ""} | _GAIN_SUFFIXES).items():
                    key = self._format_key(f"{difference['against']}_ndcg{suffix}", difference["k"])
                    row[key] = difference[name]
        return row

    def _rename_metric(self, metric: str) -> str:
        """Beside rating metrics, `coverage` means that of the prediction intervals."""
        return "catalogue_coverage" if metric == "coverage" and self.rmse is not None else metric

    def _format_key(self, name: str, k: int) -> str:
        has_one_cutoff = self.ranking is None or self.ranking["k"].n_unique() == 1
        return name if has_one_cutoff or name == "users" else f"{name}@{k}"

    def _round_summary(self) -> dict[str, Any]:
        return {name: round(value, 5) for name, value in self.summary.items() if value is not None}
