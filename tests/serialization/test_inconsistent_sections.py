"""Model files with a valid checksum whose sections contradict each other."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import palate
from palate.serialization.model_file import FORMAT_VERSION
from palate.utils.tensor_file import read_tensor_file, write_tensor_file


@cache
def get_model():
    events = palate.simulate_events(users=60, items=20, events=700).to_frame()
    milliseconds = pl.col("time").cast(pl.Int64) * 1000 + 250
    return palate.fit(events.with_columns(time=pl.from_epoch(milliseconds, "ms")))


@pytest.fixture
def load_modified(tmp_path):
    def load(modify_contents):
        get_model().save(tmp_path / "original.palate")
        header, tensors = read_tensor_file(tmp_path / "original.palate", "model", FORMAT_VERSION)
        modify_contents(header, tensors)
        write_tensor_file(tmp_path / "modified.palate", "model", FORMAT_VERSION, header, tensors)
        return palate.load(tmp_path / "modified.palate")

    return load


def delete_column(header, tensors, name, key_prefixes):
    header["data"]["columns"].remove(name)
    for key in [key for key in tensors if key.startswith(key_prefixes)]:
        del tensors[key]


@pytest.mark.parametrize(
    ("key", "width"),
    [("statistics.features", 0), ("statistics.features", 3), ("embeddings.directions", 0)],
)
def test_ranker_matrix_with_wrong_width_is_rejected(load_modified, key, width):
    def truncate_matrix(header, tensors):
        for name in [name for name in tensors if "network." in name]:
            del tensors[name]
        tensors[f"ranker.{key}"] = tensors[f"ranker.{key}"][:, :width]

    with pytest.raises(palate.ModelFileError, match="damaged"):
        load_modified(truncate_matrix)


def test_timed_ranker_falls_back_if_rows_have_no_times(load_modified):
    def delete_times(header, tensors):
        delete_column(header, tensors, "time", ("ratings.gaps", "ratings.long_gaps"))
        delete_column(header, tensors, "nanoseconds", "ratings.nanoseconds.")

    model = load_modified(delete_times)
    assert model.recommend_all()["item"].to_list() == model.recommend_all(by="watch")["item"].to_list()


def test_update_counts_no_event_types_if_rows_have_none(load_modified):
    model = load_modified(lambda header, tensors: delete_column(header, tensors, "event", "ratings.event."))
    updated = model.update(items=pl.DataFrame({"item": [999], "title": ["Kettle"]}))
    extractor = updated.components["ranker"].extractor
    type_features = extractor.statistics.features[:, 4 + extractor.has_repeats]
    assert type_features == pytest.approx(np.log(0.5 / (updated.ratings.item_counts + 5)), rel=1e-5)


@pytest.mark.parametrize("offset", [-(2**62), 10**13])
def test_time_out_of_range_is_reported(load_modified, offset):
    def shift_times(header, tensors):
        tensors["ratings.long_gaps"] = tensors["ratings.long_gaps"].astype(np.int64)
        tensors["ratings.long_gaps"][0] += offset

    with pytest.raises(palate.ModelFileError, match="a time is out of range"):
        load_modified(shift_times).ratings.to_frame()
