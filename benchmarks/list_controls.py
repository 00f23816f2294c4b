"""The trade-off curves of `diversity` and `novelty`, on validation rows.

python benchmarks/list_controls.py curves DATA [--cache DIRECTORY]
"""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from harness import TableRow, create_parser, format_markdown_table

import palate

LIST_LENGTH = 10
STRENGTHS = (0.25, 0.5, 0.75, 1.0)
MAX_USER_COUNT = 600
MEASURE_NAMES = ("nDCG@10", "Cosine within a list", "Mean popularity", "Genres")


def prepare_validation(source: str, directory: Path) -> tuple[palate.Model, pl.DataFrame]:
    """Return a model and its relevant validation pairs. The test rows are split off first, and not used."""
    model_path = directory / f"{Path(source).stem}.palate"
    pairs_path = model_path.with_suffix(".parquet")
    if not model_path.exists():
        data = palate.read(source)
        method = "per-user" if data.feedback == "explicit" else "time"
        train, _ = palate.split(data, method=method, test=0.1)
        train, validation = palate.split(train, method=method, test=0.1)
        pairs = validation.to_frame()
        if "rating" in pairs:
            pairs = pairs.filter(pl.col("rating") >= pl.col("rating").median())
        pairs.select("user", "item").unique().write_parquet(pairs_path)
        palate.fit(train).save(model_path)
    return palate.load(model_path), pl.read_parquet(pairs_path)


def sample_targets(model: palate.Model, pairs: pl.DataFrame) -> pl.DataFrame:
    """Return the `pairs` of a sample of the users who have training rows."""
    data = model.ratings
    active_users = data.users.decode(np.flatnonzero(data.user_counts))
    users = pairs.filter(pl.col("user").is_in(active_users.implode())).select("user").unique().sort("user")
    return pairs.join(users.sample(min(MAX_USER_COUNT, len(users)), seed=0), "user", "semi")


def build_user_vectors(model: palate.Model) -> np.ndarray:
    """Return each item's users as a unit vector, which is independent of the model's embeddings."""
    data = model.ratings
    vectors = np.zeros((len(data.items), len(data.users)), np.float32)
    vectors[data.item_indices, data.user_indices] = 1
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1)


def measure_lists(
    model: palate.Model, targets: pl.DataFrame, vectors: np.ndarray, **controls: float
) -> np.ndarray:
    """Return the value of each of MEASURE_NAMES, as a mean over the users of `targets`."""
    genres = model.catalog.get_column("genres")
    lists = [model.recommend(user, n=LIST_LENGTH, **controls) for user in targets["user"].unique()]
    rows = []
    for top_n in lists:
        indices = model.ratings.items.encode(top_n["item"])
        cosines = (vectors[indices] @ vectors[indices].T)[np.triu_indices(LIST_LENGTH, 1)]
        genre_count = 1 if genres is None else genres.gather(indices).explode().n_unique()
        rows.append((cosines.mean(), model.ratings.item_counts[indices].mean(), genre_count))
    result = palate.evaluate(pl.concat(lists).select("user", "rank", "item"), targets, n=LIST_LENGTH)
    return np.array([result.to_dict()["ndcg"], *np.mean(rows, axis=0)])


def measure_curves(source: str, directory: Path) -> Iterator[TableRow]:
    model, pairs = prepare_validation(source, directory)
    measure = partial(measure_lists, model, sample_targets(model, pairs), build_user_vectors(model))

    def format_row(control: str, values: np.ndarray, number_format: str) -> TableRow:
        cells = (format(value, number_format) for value in values)
        return {"Control": control} | dict(zip(MEASURE_NAMES, cells, strict=True))

    baseline = measure()
    yield format_row("none", baseline, ".4g")
    for control in "diversity", "novelty":
        for strength in STRENGTHS:
            yield format_row(f"{control} {strength}", measure(**{control: strength}) / baseline - 1, "+.1%")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("measurement", choices=["curves"])
    parser.add_argument("data", metavar="DATA", help="a data set's name, or a file, directory or ZIP")
    parser.add_argument("--cache", type=Path, help="keep the fitted model in this directory")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", palate.DataWarning)
    with TemporaryDirectory() as directory:
        print(format_markdown_table(measure_curves(arguments.data, arguments.cache or Path(directory))))


if __name__ == "__main__":
    main()
