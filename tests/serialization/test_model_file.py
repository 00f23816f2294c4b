"""Model files round-trip exactly, and corrupted ones are rejected."""

import pickle
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from model_fuzzing import run_fuzz_case, write_seed_files

import palate
from palate.data.ratings import Scale
from palate.serialization.model_file import FORMAT_VERSION
from palate.utils.tensor_file import read_tensor_file, write_tensor_file


@pytest.fixture
def model_path(get_fitted_model, tmp_path):
    get_fitted_model("regularised").save(tmp_path / "model.palate")
    return tmp_path / "model.palate"


def rewrite_file(path, kind="model", version=FORMAT_VERSION, **replaced_tensors):
    header, tensors = read_tensor_file(path, "model", FORMAT_VERSION)
    write_tensor_file(path, kind, version, header, tensors | replaced_tensors)


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("corrupt_file", "cause"),
    [
        (Path.unlink, "Cannot read"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "not a Palate"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"true", b"null", 1)), "checksum"),
        (flip_last_bit, "checksum"),
        (lambda path: path.write_text("user,item,rating\n1,2,3\n"), "not a Palate model"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "not a Palate model"),
        (lambda path: safetensors.numpy.save_file({"a": np.ones(2)}, path), "not a Palate model"),
        (lambda path: rewrite_file(path, kind="checkpoint"), "checkpoint file, not a model"),
        (lambda path: rewrite_file(path, version=FORMAT_VERSION + 1), "newer.*Upgrade"),
        (lambda path: rewrite_file(path, **{"ratings.item": np.full(6400, 255, np.uint8)}), "out of range"),
        (lambda path: rewrite_file(path, **{"ratings.counts": np.full(200, 2**31, np.uint32)}), "counts"),
        (lambda path: rewrite_file(path, **{"predictor.mean": np.array(np.nan)}), "not a number"),
    ],
)
def test_load_raises_with_file_name_and_cause(model_path, corrupt_file, cause):
    corrupt_file(model_path)
    with pytest.raises(palate.PalateError, match=cause) as error:
        palate.load(model_path)
    assert model_path.name in str(error.value)


def test_fuzzed_file_is_rejected_or_serves_queries(tmp_path):
    seed_files = write_seed_files(tmp_path)
    outcomes = Counter(run_fuzz_case(seed_files, tmp_path / "corrupted", seed) for seed in range(300))
    assert outcomes["rejected"] > 150 and outcomes["loaded"] > 10


text_strategy = st.text(min_size=1, max_size=6).filter(lambda text: text == text.strip())
id_type_strategy = st.sampled_from(
    [
        (text_strategy, pl.String),
        (st.integers(-(2**63), 2**63 - 1), pl.Int64),
        (st.integers(0, 2**64 - 1), pl.UInt64),
        (st.integers(0, 100), pl.Int8),
    ]
)


@settings(max_examples=60)
@given(st.data(), id_type_strategy, st.sampled_from([2, 16, 17, 300]), st.booleans())
def test_ratings_round_trip_through_model_file(
    tmp_path_factory, data, id_type, distinct_rating_count, has_timestamps
):
    id_strategy, id_dtype = id_type
    user_ids = pl.Series(
        data.draw(st.lists(id_strategy, min_size=1, max_size=20, unique=True)), dtype=id_dtype
    )
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    frame = pl.DataFrame({"user": user_ids}).join(pl.DataFrame({"item": range(31)}), how="cross")
    frame = frame.sample(fraction=1, shuffle=True, seed=0)
    frame = frame.with_columns(rating=rng.permutation(len(frame)) % distinct_rating_count / 4)
    if has_timestamps:
        timestamps = pl.Series(10**9 + rng.choice([0, 1, 254, 255, 256, 10**8, 2 * 10**9], len(frame)))
        frame = frame.with_columns(
            time=timestamps.scatter(rng.integers(len(frame), size=distinct_rating_count % 2), None)
        )
    titles = data.draw(st.lists(st.none() | text_strategy, min_size=30, max_size=30))
    metadata = pl.DataFrame({"item": range(31), "title": [*titles, "Up (2009)"]}, {"item": int, "title": str})
    path = tmp_path_factory.mktemp("saved") / "model"

    expected = palate.fit(frame, "mean", items=metadata, scale=(0, 75), out=path).ratings
    loaded = palate.load(path).ratings
    assert loaded.to_frame().sort("user", "item").equals(expected.to_frame().sort("user", "item"))
    assert loaded.users.external_ids.equals(expected.users.external_ids, check_dtypes=True)
    assert (
        loaded.catalogue.equals(expected.catalogue) and loaded.catalogue.schema == expected.catalogue.schema
    )
    assert loaded.scale == expected.scale


def test_copy_of_loaded_ratings_uses_replaced_columns(model_path):
    loaded = palate.load(model_path).ratings
    copy = replace(
        loaded,
        user_indices=np.array([1, 1], np.int32),
        item_indices=np.array([0, 2], np.int32),
        values=np.array([7, 9], np.float32),
        timestamps=None,
        scale=Scale(0, 10),
    )
    assert len(copy) == 2
    assert copy.user_counts[:3].tolist() == [0, 2, 0]
    assert copy.item_counts[:3].tolist() == [1, 0, 1]
    assert [column.tolist() for column in copy.get_user_history(1)] == [[0, 2], [7, 9]]


def test_loaded_ratings_can_be_pickled(model_path):
    loaded = palate.load(model_path).ratings
    assert pickle.loads(pickle.dumps(loaded)).to_frame().equals(loaded.to_frame())
