"""Make the fixtures of the current model format, from simulated data.

Run `python tests/support/format_fixtures.py tests/released/format-N` once, when the format is final.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

import palate
from palate.models.registry import MODEL_NAMES, RANKING_MODEL_NAMES

TESTS_DIRECTORY = Path(__file__).resolve().parents[1]
FIT_OPTIONS = {"rank": 4, "sweeps": 12}


def collect_ranking_answers(model):
    """Return the responses of a model that only ranks to fixed queries, as lists of JSON rows."""
    frames = {
        "recommend": model.recommend(1, n=3, repeats=False),
        "recommend_repeats": model.recommend(2, n=3, repeats=True),
        "recommend_history": model.recommend(history=[3, 1, 2], n=3),
        "recommend_extended": model.recommend(1, history=[3], n=3),
        "recommend_trending": model.recommend(trending=True, n=3),
        "recommend_all": model.recommend_all(n=2).gather_every(10),
        "explain": model.explain(2, user=1).head(3),
        "similar": model.similar(2, n=3),
        "starters": model.starters(3),
        "ratings": model.ratings.to_frame().tail(3),
    }
    return {name: json.loads(frame.write_json()) for name, frame in frames.items()}


def make_full_log():
    """Return shuffled rows with every optional column: ties, fractions, missing times and returns."""
    rows = palate.simulate_events(users=60, items=20, events=700).to_frame()
    rng = np.random.default_rng(0)
    milliseconds = pl.col("time").cast(pl.Int64) // 600 * 600_000 + rng.choice([0, 250], len(rows))
    return rows.with_columns(
        time=pl.when(pl.int_range(pl.len()) % 97 > 0).then(pl.from_epoch(milliseconds, "ms")),
        position=rng.choice([1, 2, 300, 10**12], len(rows)),
        weight=rng.choice([-1, 1, 1, 2, 2.5, 12], len(rows)),
        brand=pl.format("brand {}", pl.col("item") % 3),
        price=pl.col("item") * 1.1,
    ).sample(fraction=1, shuffle=True, seed=0)


def fit_event_models():
    """Return models by file stem, which together have every section that an event log can have."""
    log = make_full_log()
    models = {f"events-{name}": palate.fit(log, name, target="purchase") for name in RANKING_MODEL_NAMES}
    models["events-hybrid-unordered"] = palate.fit(
        log.select(pl.col("user").cast(str).replace("7", "ann"), "item")
    )
    batch = log.head(20).with_columns(user=pl.col("user") + 1000, weight=pl.int_range(pl.len()) + 0.5)
    models["events-hybrid-updated"] = models["events-hybrid"].update(batch, forget=[9])
    new_items = pl.DataFrame({"item": [21, 22], "brand": ["brand 1", "brand 2"], "price": [4.4, 9.9]})
    models["events-hybrid-new-items"] = models["events-hybrid"].update(items=new_items)
    return models


def fit_rating_models(directory):
    ratings = palate.simulate(users=60, items=20, ratings=700)
    models = {f"ratings-{name}": palate.fit(ratings, name, **FIT_OPTIONS) for name in MODEL_NAMES}
    frame = ratings.to_frame()
    frame.with_columns(pl.when(pl.int_range(pl.len()) > 2).then("rating")).write_csv(
        directory / "ratings.csv"
    )
    (directory / "items.csv").write_text(
        "item,title,genres,imdb\n1,Up (2009),Comedy,tt7\n2,The End,Drama|War,\n"
    )
    (directory / "users.csv").write_text("user,age,country\n1,30,UK\n2,,UK\n3,30,FR\n")
    (directory / "tags.csv").write_text("user,item,tag,time\n1,2,fun,1500000000\n")
    described = palate.fit(directory / "ratings.csv", users=directory / "users.csv", **FIT_OPTIONS)
    models["ratings-bayes-side-information"] = described
    models["ratings-bayes-updated"] = described.update([(1, 21, 4, 10**9), (99, 2, 3, 10**9)])
    new_items = pl.DataFrame({"item": [21], "title": ["Up Again (2012)"], "genres": ["Comedy"]})
    models["ratings-bayes-new-items"] = described.update(items=new_items)
    continuous = frame.drop("time").with_columns(pl.col("rating") + pl.int_range(pl.len()) / 1000)
    models["ratings-bayes-continuous"] = palate.fit(continuous, **FIT_OPTIONS)

    # Only large fits have time effects, implicit priors and a calibration, so earlier fixtures supply them.
    for stem in ("9-bayes-updated", "12-bayes-calibrated"):
        models[f"format-1-{stem}"] = palate.load(TESTS_DIRECTORY / "released" / "format-1" / f"{stem}.palate")
    # Lower limits give small data item pairs, and items outside the EASE head.
    with (
        patch("palate.models.item_item.ease._MIN_PAIR_USER_COUNT", 5),
        patch.dict("palate.models.item_item.training.MAX_HEAD_SIZE_BY_EFFORT", default=12),
    ):
        models["ratings-bayes-pairs-and-tail"] = palate.fit(ratings, **FIT_OPTIONS)
        models["events-hybrid-pairs-and-tail"] = palate.fit(make_full_log())
    models["ratings-bayes-residual-network"] = fit_model_with_residual_network()
    return models


def fit_model_with_residual_network():
    """Ratings entered in the same second share an effect, which only the network can learn."""
    rng = np.random.default_rng(0)
    bursts = np.arange(3000) // 5
    frame = pl.DataFrame(
        {
            "user": np.repeat(np.arange(1, 101), 30),
            "item": np.concatenate([rng.permutation(40)[:30] + 1 for _ in range(100)]),
            "rating": np.clip(rng.integers(1, 6, 600)[bursts] + rng.integers(-1, 2, 3000) / 2, 1, 5),
            "time": 10**9 + bursts // 6 * 3600 + bursts % 6 * 3,
        }
    )
    with patch("palate.models.factorization.stacking._MIN_RATINGS_FOR_NETWORK", 0):
        return palate.fit(frame, effort="best", lists=False, **FIT_OPTIONS)


def fit_models_with_main_network():
    """The smaller logs have too few events to train it."""
    log = palate.simulate_events(users=700, items=150, events=14_000).to_frame()
    ratings = palate.simulate(users=700, items=50, ratings=9_000)
    return {
        "events-hybrid-network": palate.fit(log, effort="quick"),
        "events-hybrid-network-sequences": palate.fit(
            log.select("user", "item", position=pl.col("time").rank("ordinal")), effort="quick"
        ),
        "events-hybrid-network-unordered": palate.fit(log.select("user", "item"), effort="quick"),
        "ratings-bayes-network": palate.fit(ratings, effort="quick", **FIT_OPTIONS),
    }


def write_fixtures(output_directory):
    sys.path.append(str(TESTS_DIRECTORY / "serialization"))
    from test_released_files import collect_answers

    output_directory.mkdir(parents=True)  # Fails if it exists, since released files never change.
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        models = fit_rating_models(Path(directory)) | fit_event_models() | fit_models_with_main_network()
    for stem, model in models.items():
        path = output_directory / f"{stem}.palate"
        model.save(path)
        answers = collect_answers(palate.load(path))
        path.with_suffix(".json").write_text(json.dumps(answers), encoding="utf-8")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
