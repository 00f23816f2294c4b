"""Ablations of `bayes` on one data set, at default effort. Nothing here is timed.

    python benchmarks/accuracy.py ml-100k
    python benchmarks/accuracy.py ml-10m intervals --split capstone

Every model is saved and loaded before it is evaluated. Tags are withheld.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from harness import TableRow, create_parser, format_markdown_table
from splits import add_split_arguments, load_split

import palate
from palate import Ratings


def fit_and_reload(train: Ratings, model_name: str = "bayes") -> palate.Model:
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model")
        palate.fit(train, model_name, lists=False, out=model_path)
        return palate.load(model_path)


def measure_rmse(train: Ratings, test: Ratings, model_name: str = "bayes") -> str:
    return f"{palate.evaluate(fit_and_reload(train, model_name), test).rmse:.4f}"


def measure_interval_coverage(train: Ratings, test: Ratings) -> list[TableRow]:
    predictions = fit_and_reload(train).predict(test).with_columns(rating=test.values).sort("sd")
    coverage = pl.col("rating").is_between("low", "high").mean()
    rmse = (pl.col("rating") - pl.col("prediction")).cast(float).pow(2).mean().sqrt()
    row_count = len(predictions)
    subsets = {"all": predictions}
    for quartile, name in enumerate(["narrowest sd", "second", "third", "widest sd"]):
        subsets[name] = predictions[quartile * row_count // 4 : (quartile + 1) * row_count // 4]
    return [
        {
            "rows": name,
            "RMSE": f"{subset.select(rmse).item():.4f}",
            "coverage": f"{subset.select(coverage).item():.1%}",
        }
        for name, subset in subsets.items()
    ]


def measure_time_effects(train: Ratings, test: Ratings) -> list[TableRow]:
    if train.timestamps is None:
        return []
    splits = {"as given": (train, test), "training rows, by time": palate.split(train, "time")}
    return [
        {
            "split": name,
            "bayes": measure_rmse(split_train, split_test),
            "without timestamps": measure_rmse(replace(split_train, timestamps=None), split_test),
            "regularised": measure_rmse(split_train, split_test, "regularised"),
        }
        for name, (split_train, split_test) in splits.items()
    ]


def measure_cold_start_items(train: Ratings, test: Ratings) -> list[TableRow]:
    """Withhold all ratings of a tenth of the items, and predict those ratings."""
    if train.catalogue is None:
        return []
    is_cold_item = np.random.default_rng(0).random(len(train.items)) < 0.1
    is_withheld = is_cold_item[train.item_indices]
    retained = train.select_rows(~is_withheld)
    withheld = train.select_rows(is_withheld)
    return [
        {
            "with the catalogue": measure_rmse(retained, withheld),
            "without": measure_rmse(replace(retained, catalogue=None), withheld),
        }
    ]


def measure_subsampled_data(train: Ratings, test: Ratings) -> list[TableRow]:
    rng = np.random.default_rng(0)
    order = rng.permutation(len(train))
    shuffled_users = pl.DataFrame({"user": train.user_indices[order]})
    rank_within_user = shuffled_users.select(pl.col("user").cum_count().over("user"))["user"].to_numpy()
    splits = {}
    for max_ratings in (3, 10):
        splits[f"{max_ratings} per user"] = (train.select_rows(order[rank_within_user <= max_ratings]), test)
    for row_count in (500, 5000):
        splits[f"{row_count:,} in all"] = (train.select_rows(order[:row_count]), test)
    splits["shuffled ratings"] = tuple(
        replace(ratings, values=rng.permutation(ratings.values)) for ratings in (train, test)
    )
    return [
        {"ratings": name} | {model: measure_rmse(*split, model) for model in ("bayes", "mf", "regularised")}
        for name, split in splits.items()
    ]


CHECKS = {
    "intervals": measure_interval_coverage,
    "times": measure_time_effects,
    "cold-start-items": measure_cold_start_items,
    "subsampled": measure_subsampled_data,
}


def main() -> None:
    parser = create_parser(__doc__)
    add_split_arguments(parser)
    parser.add_argument("checks", metavar="CHECK", nargs="*", default=list(CHECKS), help=", ".join(CHECKS))
    arguments = parser.parse_intermixed_args()
    train, test = load_split(arguments)
    for name in arguments.checks:
        if rows := CHECKS[name](replace(train, tags=None), test):
            print(f"{name}\n\n{format_markdown_table(rows)}\n", flush=True)


if __name__ == "__main__":
    main()
