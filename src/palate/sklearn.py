"""Palate as a scikit-learn regressor."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import polars as pl
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from palate.exceptions import InvalidParameterError
from palate.ingest.column_mapping import parse_columns
from palate.ingest.reader import read_pairs
from palate.models.registry import RANKING_MODEL_NAMES, RATING_MODEL_NAMES
from palate.parameters import ColumnsOption, DataSource, Effort, ScaleOption
from palate.training import fit
from palate.utils.arrays import Array
from palate.utils.parallel import count_usable_cores

_DEFAULT_COLUMN_ROLES = ("user", "item", "time")


class PalateRegressor(RegressorMixin, BaseEstimator):
    """Predicts the rating `y` from rows `X` of user, item and, optionally, time.

    A frame's columns are found by their names, or by `columns`. An array's are taken in that order,
    or in the order of the frame that `fit` was given.
    The other parameters are those of `palate.fit`. After `fit`, `model_` is the `palate.Model`.
    """

    def __init__(
        self,
        model: str = "bayes",
        *,
        effort: Effort = "default",
        seed: int = 0,
        threads: int | None = None,
        rank: int | None = None,
        sweeps: int | None = None,
        penalty: float | None = None,
        clip: bool = True,
        lists: bool = False,
        items: DataSource | None = None,
        users: DataSource | None = None,
        scale: ScaleOption | None = None,
        columns: ColumnsOption | None = None,
    ) -> None:
        self.model = model
        self.effort = effort
        self.seed = seed
        self.threads = threads
        self.rank = rank
        self.sweeps = sweeps
        self.penalty = penalty
        self.clip = clip
        self.lists = lists
        self.items = items
        self.users = users
        self.scale = scale
        self.columns = columns

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to `X` of shape (rating_count, 2 or 3) and the ratings `y` of shape (rating_count,)."""
        if self.model in RANKING_MODEL_NAMES:
            raise InvalidParameterError(
                "model", f"`{self.model}` ranks items. Choose from {', '.join(RATING_MODEL_NAMES)}."
            )
        check_consistent_length(X, y)
        targets = column_or_1d(y, dtype=np.float64, warn=True)
        assert_all_finite(targets, input_name="y")
        ratings = self._read_pairs(X, reset=True).with_columns(rating=targets)
        fit_keywords = self.get_params(deep=False)
        del fit_keywords["columns"]  # Already applied by `_read_pairs`.
        if self.threads is None:
            fit_keywords["threads"] = _get_default_thread_count()
        self.model_ = fit(ratings, feedback="explicit", **fit_keywords)  # Constant targets are ratings too.
        return self

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Return the predictive means, shape (len(X),), and with `return_std` the standard deviations."""
        check_is_fitted(self)
        predictions = self.model_.predict(self._read_pairs(X, reset=False))
        means = predictions["prediction"].to_numpy().astype(np.float64)
        if not return_std:
            return means
        return means, predictions["sd"].to_numpy().astype(np.float64)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True
        tags.input_tags.string = True
        return tags

    def _read_pairs(self, X: Any, reset: bool) -> pl.DataFrame:
        if issparse(X):
            raise InvalidParameterError(
                "X", "X must have a row for each rating. A sparse matrix is not supported."
            )
        is_frame = hasattr(X, "columns")
        # Without dtype=object, NumPy would cast a list's integer ids to the type of its other columns.
        dtype = object if isinstance(X, list | tuple) else None
        table = X if is_frame else np.asarray(X, dtype=dtype)
        if len(table.shape) != 2:
            raise InvalidParameterError(
                "X", f"X must be 2-dimensional, not of shape {table.shape}. Reshape your data."
            )
        validate_data(self, table, reset=reset, skip_check_array=True)
        fitted_names = getattr(self, "feature_names_in_", None)
        if fitted_names is None:
            _check_shape(table.shape)
            return read_pairs(_build_frame(table, self._get_array_columns()))
        if is_frame and list(X.columns) == list(fitted_names):
            return read_pairs(X, columns=self.columns)
        return read_pairs(_build_frame(table, fitted_names), columns=self.columns)

    def _get_array_columns(self) -> Sequence[str]:
        """Return the roles of unnamed columns: `columns` if it lists them in order, or else the default."""
        roles = parse_columns(self.columns).listed
        return roles if {"user", "item"} <= set(roles) else _DEFAULT_COLUMN_ROLES


def _get_default_thread_count() -> int:
    """Respect OMP_NUM_THREADS, through which joblib divides the cores among `n_jobs` processes."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal() and int(limit) > 0:
        return min(int(limit), count_usable_cores())
    return count_usable_cores()


def _check_shape(shape: tuple[int, int]) -> None:
    """The wording for too few columns is that of scikit-learn's own estimators."""
    requirement = "X must have the columns user, item and optionally time"
    if shape[1] < 2:
        raise InvalidParameterError(
            "X",
            f"{requirement}. Found {shape[1]} feature(s) (shape={shape}) while a minimum of 2 is required.",
        )
    if shape[1] > 3:
        raise InvalidParameterError("X", f"{requirement}, not shape {shape}.")


def _build_frame(table: Any, column_names: Iterable[str]) -> pl.DataFrame:
    """Name the columns of `table`, an array or a frame, by position."""
    if isinstance(table, pl.DataFrame):
        return pl.DataFrame(dict(zip(column_names, table, strict=False)))
    array = np.asarray(table, dtype=object if hasattr(table, "columns") else None)
    columns = []
    for name, values in zip(column_names, array.T, strict=False):
        if name in ("user", "item") and array.dtype.kind == "f":
            assert_all_finite(values, input_name="X")
        columns.append(pl.Series(name, values.tolist() if array.dtype == object else values, strict=False))
    return pl.DataFrame(columns)
