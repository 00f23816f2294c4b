"""The public `Model`: ids, titles and files in, data frames out."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from palate.arguments.queries import match_ratings
from palate.catalog.catalog import Match
from palate.catalog.item_search import search_items
from palate.data.interactions import Interactions
from palate.data.ratings import Ratings
from palate.exceptions import ModelFileError, PalateError
from palate.ingest.pairs import COLD_START_STATUSES, compute_cold_start_status, encode_pairs, encode_ratings
from palate.models.base import RatingPredictor
from palate.models.predictive import (
    PredictionInterval,
    compute_prediction_interval,
    compute_probability_at_least,
)
from palate.parameters import (
    ColumnsOption,
    DataSource,
    ExternalId,
    Feedback,
    IdSource,
    ReadOptions,
    ScaleOption,
)
from palate.ranking.explanation import explain_prediction, explain_score
from palate.ranking.frames import build_item_frame
from palate.ranking.similarity import select_onboarding_items
from palate.ranking.top_n import MAX_LIST_LENGTH
from palate.recommender import Recommender
from palate.serialization.lazy_ratings import find_newest_timestamp
from palate.serialization.model_file import read_model, write_model
from palate.serialization.versioning import (
    FileVersion,
    get_current_fingerprint,
    lock_model_file,
    read_fingerprint,
)
from palate.updating import update_model
from palate.utils.arrays import FloatArray, IndexArray, TimestampArray
from palate.utils.files import PathLike, check_output_file
from palate.utils.forking import check_fork_safety
from palate.utils.formatting import format_html_table
from palate.utils.options import format_option
from palate.utils.progress import log_info
from palate.utils.validation import validate_float, validate_integer

_COLD_START_LABELS = pl.Series(COLD_START_STATUSES)
_MAX_ONBOARDING_ITEM_COUNT = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Model(Recommender):
    """A fitted model, from `palate.fit` or `palate.load`. It is immutable, so threads can share it."""

    seconds: float | None = None  # The fit time. For `bayes`, that of the rating predictor alone. Not saved.
    # By resolved path, each file that this model or an ancestor was loaded from or saved to.
    _file_versions: dict[Path, FileVersion] = field(default_factory=dict)

    def predict(
        self,
        pairs: DataSource,
        *,
        at_least: float | None = None,
        columns: ColumnsOption | None = None,
        separator: str | None = None,
        encoding: str | None = None,
    ) -> pl.DataFrame:
        """Return one row per pair, in order: user, item, prediction, sd, low, high, basis.

        Args:
            pairs: A file or frame of `user,item[,time]`, a list of such tuples, or a `Ratings`.
            at_least: Add `chance`, the probability of a rating at or above this value.
        """
        check_fork_safety()
        predictor = self.predictor
        threshold = None if at_least is None else validate_float("at_least", at_least, -1e38, 1e38)
        read_options = {"columns": columns, "separator": separator, "encoding": encoding}
        provided_options: Any = {name: value for name, value in read_options.items() if value is not None}
        ids, user_indices, item_indices, timestamps = encode_pairs(pairs, self.ratings, provided_options)
        predictions = predictor.predict(user_indices, item_indices, timestamps)
        mean, sd, low, high = compute_prediction_interval(predictions, self._clip_scale)
        statuses = _COLD_START_LABELS.gather(
            compute_cold_start_status(self.ratings, user_indices, item_indices)
        )
        output = {"prediction": mean, "sd": sd, "low": low, "high": high, "basis": statuses}
        if threshold is not None:
            output["chance"] = compute_probability_at_least(predictions, threshold, self._rating_values)
        return ids.hstack(pl.DataFrame(output))

    def explain(
        self,
        item: ExternalId,
        user: ExternalId | None = None,
        *,
        ratings: DataSource | None = None,
        history: IdSource | None = None,
        scale: ScaleOption | None = None,
        encoding: str | None = None,
    ) -> pl.DataFrame:
        """Return the terms that sum to one prediction or score, with one for each item of the history."""
        check_fork_safety()
        item_index = self.catalog.find_item(item)
        query, _ = self._query_parser.parse_query(user, ratings, history, scale, encoding)
        is_ranker = self.capabilities.predictor is None
        if query.is_empty and user is not None:
            log_info(
                f"The model has no {self.ratings.row_noun}s by user {user}, "
                f"so this is its {'score' if is_ranker else 'prediction'} for a new user."
            )
        if is_ranker:
            return explain_score(self._select_scorer(query, None, False), self.catalog, query, item_index)
        return explain_prediction(self.predictor, self.catalog, query, item_index, self._clip_scale)

    def match(
        self, ratings: DataSource, *, scale: ScaleOption | None = None, encoding: str | None = None
    ) -> Match:
        """Match a user's `ratings` to the catalogue. The result has `matched`, `unmatched` and `summary`."""
        check_fork_safety()
        return match_ratings(self.catalog, ratings, scale, encoding)

    def search(self, text: str, n: int = 10) -> pl.DataFrame:
        """Search by title, tolerating typos, and by id or part of an id."""
        check_fork_safety()
        n = validate_integer("n", n, 1, MAX_LIST_LENGTH)
        return build_item_frame(self.catalog, search_items(self.catalog, str(text).strip(), n))

    def starters(self, n: int = 24) -> pl.DataFrame:
        """Return popular, diverse items for a new user to rate."""
        check_fork_safety()
        n = validate_integer("n", n, 1, _MAX_ONBOARDING_ITEM_COUNT)
        return build_item_frame(
            self.catalog, select_onboarding_items(self.ranker, self.capabilities.item_embeddings, n)
        )

    def update(
        self,
        data: DataSource | None = None,
        *,
        forget: IdSource | None = None,
        out: PathLike | None = None,
        items: DataSource | None = None,
        users: DataSource | None = None,
        columns: ColumnsOption | None = None,
        separator: str | None = None,
        encoding: str | None = None,
        scale: ScaleOption | None = None,
        feedback: Feedback | None = None,
        target: str | None = None,
    ) -> Model:
        """Return a new model that includes `data`. It is refitted only after a large share has changed.

        Args:
            forget: Users to delete with their ratings or events: ids, or a file or frame of them.
            out: Also save the new model here. If this model came from that file and another writer has
                replaced it since, the update is applied to the file's current model.
        """
        if data is None and forget is None and items is None:
            raise PalateError(
                f"There is nothing to update with. Give new {self.ratings.row_noun}s, or users to forget."
            )
        check_fork_safety()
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
        if out is None:
            return self._apply_update(data, forget, read_options)
        path = check_output_file(out, [data, forget, items, users, *self.ratings.source.files])
        with lock_model_file(path):
            self._check_write_conflict(path)
            current = load(path) if self._is_outdated(path) else self
            model = current._apply_update(data, forget, read_options)
            model._write_file(path)
        return model

    def save(self, path: PathLike) -> None:
        """Write the model to one file, atomically. The file holds the training data."""
        check_fork_safety()
        path = check_output_file(path, self.ratings.source.files)
        with lock_model_file(path):
            self._check_write_conflict(path)
            self._write_file(path)

    def export(self, out: PathLike) -> None:
        """Write `item_embeddings.parquet` and `user_embeddings.parquet` to the directory `out`."""
        check_fork_safety()
        from palate.serialization.embeddings import write_embeddings

        write_embeddings(self, out)

    def encode(self, ratings: Interactions) -> tuple[IndexArray, IndexArray]:
        """Return this model's user and item index for each row of `ratings`."""
        return encode_ratings(ratings, self.ratings)

    def predict_intervals(
        self, user_indices: IndexArray, item_indices: IndexArray, timestamps: TimestampArray | None = None
    ) -> PredictionInterval:
        """`predict` for internal indices, as arrays."""
        predictions = self.predictor.predict(user_indices, item_indices, timestamps)
        return compute_prediction_interval(predictions, self._clip_scale)

    def build_indexes(self) -> None:
        """Build the lazily computed indexes now, so that no later request waits for one."""
        self.recommend(self.ratings.users.external_ids[0])
        self._neighbor_finder.find_neighbors([0], 1, None)
        if self.catalog.title_index is not None:
            self.match({"any title": None})

    @property
    def predictor(self) -> RatingPredictor:
        """The rating predictor, for callers that require one. See `capabilities.predictor` otherwise."""
        predictor = self.capabilities.predictor
        if predictor is None:
            raise PalateError(
                f"The model `{self.name}` ranks items, and predicts no ratings. "
                "Use recommend, or fit `bayes` to data with ratings."
            )
        return predictor

    @property
    def details(self) -> dict[str, Any]:
        """A summary of the training data and the fit options, in JSON types."""
        data = self.ratings
        newest = self._newest_timestamp
        return {
            "model": self.name,
            "source": data.source.name,
            "simulated": data.source.simulated,
            "feedback": data.feedback,
            "ratings": len(data),
            "users": len(data.users),
            "items": len(data.items),
            "scale": [data.scale.low, data.scale.high] if isinstance(data, Ratings) else None,
            "event_types": list(data.event_type_names),
            "target": data.target_event,
            "repeats": self.allows_repeats,
            "times": newest is not None,
            "newest_event": None if newest is None else f"{np.datetime64(newest, 's')}Z",
            "titles": data.catalogue is not None and "title" in data.catalogue,
            "lists": self._ranks_by_interactions,
            "clip": self.clip,
            "options": dict(self.fit_metadata),
            "updates": self.update_count,
            "checksum": get_current_fingerprint(self._file_versions),
        }

    def __repr__(self) -> str:
        return f"Model({self.name}: {self.ratings.describe()})"

    def _repr_html_(self) -> str:
        ranking = "probability of watching and liking" if self.details["lists"] else "predicted rating"
        if self.capabilities.predictor is None:
            ranking = self.spec.formula
        rows = {"source": self.ratings.source.name, "fitted on": self.ratings.describe(), "lists by": ranking}
        return format_html_table(f"Palate model: {self.name}", rows | self.fit_metadata)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the fields, without the cached properties."""
        return {member.name: getattr(self, member.name) for member in fields(self)}

    @cached_property
    def _newest_timestamp(self) -> int | None:
        return find_newest_timestamp(self.ratings)

    @cached_property
    def _rating_values(self) -> FloatArray:
        assert isinstance(self.ratings, Ratings)
        scale = self.ratings.scale
        return np.union1d(np.unique(self.ratings.values), np.array([scale.low, scale.high], np.float32))

    def _is_outdated(self, path: Path) -> bool:
        """Return whether another writer has replaced `path` since this model was loaded or saved there."""
        version = self._file_versions.get(path.resolve())
        return version is not None and read_fingerprint(path) not in (None, version.fingerprint)

    def _check_write_conflict(self, path: Path) -> None:
        if self._is_outdated(path) and self._file_versions[path.resolve()].has_unsaved_updates:
            raise ModelFileError(
                f"{path} has changed since this model was loaded, and saving would undo that change. "
                f"Load it again and call update with {format_option('out', str(path))}, or save elsewhere."
            )

    def _write_file(self, path: Path) -> None:
        write_model(self, path)
        self._file_versions.pop(path.resolve(), None)  # Keeps the latest file last.
        self._file_versions[path.resolve()] = FileVersion(read_fingerprint(path))

    def _apply_update(
        self, data: DataSource | None, forget: IdSource | None, read_options: ReadOptions
    ) -> Model:
        model = update_model(self, data, forget, read_options)
        # An empty update is marked too: saving its result could undo another writer's erasure.
        versions = {
            path: version._replace(has_unsaved_updates=True)
            for path, version in self._file_versions.copy().items()  # Another thread may be saving.
        }
        return replace(model, _file_versions=versions)


def load(path: PathLike) -> Model:
    """Read a model file. This runs no code from the file, and validates all of its contents."""
    check_fork_safety()
    # Read first: if the file is replaced in between, the model counts as outdated, which loses nothing.
    expanded_path = Path(path).expanduser()
    version = FileVersion(read_fingerprint(expanded_path))
    fitted = read_model(path)
    versions = {expanded_path.resolve(): version}
    return Model(
        fitted.name,
        fitted.ratings,
        fitted.components,
        fitted.clip,
        fitted.fit_metadata,
        update_count=fitted.update_count,
        _file_versions=versions,
    )
