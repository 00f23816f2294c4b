"""Fit one Python peer on the arrays in the working directory. This runs in the peers' own environment."""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse


class Interactions(NamedTuple):
    user: np.ndarray
    item: np.ndarray
    day: np.ndarray | None


def read_interactions(split_name: str) -> Interactions:
    paths = (Path(f"{split_name}_{column}") for column in Interactions._fields)
    user, item, day = (np.fromfile(path, np.int32) if path.exists() else None for path in paths)
    assert user is not None and item is not None
    return Interactions(user, item, day)


def run_surprise(
    train: Interactions, rating: np.ndarray, test: Interactions, threads: int, algo: str, **options: Any
) -> Any:
    import surprise

    frame = pd.DataFrame({"user": train.user, "item": train.item, "rating": rating})
    reader = surprise.Reader(rating_scale=(rating.min(), rating.max()))
    trainset = surprise.Dataset.load_from_df(frame, reader).build_full_trainset()
    model = getattr(surprise, algo)(random_state=0, **options).fit(trainset)
    return [model.predict(*pair).est for pair in zip(test.user.tolist(), test.item.tolist(), strict=True)]


def run_cmfrec(
    train: Interactions, rating: np.ndarray, test: Interactions, threads: int, **options: Any
) -> Any:
    import cmfrec

    shape = (train.user.max() + 2, train.item.max() + 2)  # A last row and column for cold-start ids.
    model = cmfrec.CMF(nthreads=threads, precompute_for_predictions=False, verbose=False, **options)
    model.fit(sparse.coo_matrix((rating, (train.user, train.item)), shape))
    return model.predict(test.user, test.item)


def run_myfm(
    train: Interactions,
    rating: np.ndarray,
    test: Interactions,
    threads: int,
    n_iter: int,
    implicit_features: bool,
    **options: Any,
) -> Any:
    """With `implicit_features`, fit timeSVD++ flipped: add each row's interactions, and the day."""
    import myfm

    shape = (train.user.max() + 2, train.item.max() + 2)
    rated = sparse.csr_matrix((np.ones(len(rating)), (train.user, train.item)), shape)
    feature_tables = []
    group_sizes = []
    for matrix in rated, rated.T.tocsr():
        feature_blocks = [sparse.identity(matrix.shape[0])]
        if implicit_features:
            feature_blocks.append(sparse.diags(np.maximum(matrix.getnnz(axis=1), 1) ** -0.5) @ matrix)
        feature_tables.append(sparse.hstack(feature_blocks, format="csr"))
        group_sizes += [block.shape[1] for block in feature_blocks]
    days = np.unique(train.day) if implicit_features and train.day is not None else None

    def build_design(rows: Interactions) -> tuple[Any, list[Any]]:
        blocks = [
            myfm.RelationBlock(indices, table)
            for indices, table in zip(rows[:2], feature_tables, strict=True)
        ]
        if days is None or rows.day is None:
            return None, blocks
        known_day_rows = np.flatnonzero(np.isin(rows.day, days))
        coordinates = (known_day_rows, np.searchsorted(days, rows.day[known_day_rows]))
        return sparse.csr_matrix(
            (np.ones(len(known_day_rows)), coordinates), (len(rows.day), len(days))
        ), blocks

    day_features, blocks = build_design(train)
    model = myfm.MyFMRegressor(random_seed=0, **options)
    model.fit(
        day_features,
        rating,
        X_rel=blocks,
        n_iter=n_iter,
        n_kept_samples=n_iter - min(n_iter // 2, max(5, n_iter // 10)),
        group_shapes=group_sizes if days is None else [len(days), *group_sizes],
    )
    return model.predict(*build_design(test), n_workers=threads)


def main(peer: str, parameters_json: str) -> None:
    run = {"surprise": run_surprise, "cmfrec": run_cmfrec, "myfm": run_myfm}[peer]
    importlib.import_module(peer)  # Excludes the import from the time.
    train = read_interactions("train")
    test = read_interactions("test")
    rating = np.fromfile("train_rating")
    start_time = time.perf_counter()
    predictions = run(train, rating, test, **json.loads(parameters_json))
    Path("seconds").write_text(str(time.perf_counter() - start_time))
    np.asarray(predictions, np.float64).tofile("predictions")


if __name__ == "__main__":
    main(*sys.argv[1:])
