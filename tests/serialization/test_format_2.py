"""A model file holds every column of a log, and lists its components."""

import numpy as np
import polars as pl
import pytest
from format_fixtures import make_full_log
from polars.testing import assert_frame_equal

import palate
from palate.serialization.model_file import FORMAT_VERSION
from palate.utils.tensor_file import read_tensor_file, write_tensor_file

pytestmark = pytest.mark.filterwarnings("ignore::palate.DataWarning")


@pytest.mark.parametrize(
    "dropped_columns", [[], ["time"], ["position"], ["time", "position", "session", "event"]]
)
def test_log_round_trips_in_sequence_order(dropped_columns, tmp_path):
    expected = palate.fit(make_full_log().drop(dropped_columns), "popular", out=tmp_path / "model").ratings
    loaded = palate.load(tmp_path / "model").ratings
    for user in range(len(expected.users)):
        for column, expected_column in zip(
            loaded.get_user_events(user), expected.get_user_events(user), strict=True
        ):
            np.testing.assert_array_equal(column, expected_column, strict=True)
    assert not {"timestamps", "item_indices", "weights"} & vars(loaded).keys()
    assert_frame_equal(loaded.to_frame(), expected.to_frame()[expected.sequence_order])
    assert_frame_equal(loaded.seen_only, expected.seen_only)
    assert_frame_equal(loaded.catalogue, expected.catalogue)
    assert loaded.sequence_order.tolist() == list(range(len(expected)))


@pytest.mark.parametrize(
    ("component_names", "dropped_prefix", "cause"),
    [
        (["predictor", "watch"], "watch.", "missing"),
        (["predictor", "watch"], ("ratings.gaps", "ratings.long_gaps"), "missing"),
        (["predictor"], (), "unknown tensor 'watch"),
        (["other", "predictor", "watch"], (), "unknown component 'other'"),
    ],
)
def test_load_raises_if_sections_differ_from_header(
    get_fitted_model, tmp_path, component_names, dropped_prefix, cause
):
    path = tmp_path / "model"
    get_fitted_model("bayes").save(path)
    header, tensors = read_tensor_file(path, "model", FORMAT_VERSION)
    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(dropped_prefix)}
    write_tensor_file(path, "model", FORMAT_VERSION, header | {"components": component_names}, tensors)
    with pytest.raises(palate.ModelFileError, match=cause):
        palate.load(path)


def test_ratings_before_1970_keep_their_order(tmp_path):
    rows = pl.DataFrame(
        {
            "user": 1,
            "item": [1, 2, 3],
            "rating": [1, 2, 3],
            "time": ["1969-05-01", "1961-01-01", "2020-01-01"],
        }
    )
    palate.fit(rows, "mean", out=tmp_path / "model")
    assert palate.load(tmp_path / "model").ratings.get_user_events(0).ratings.tolist() == [2, 1, 3]
