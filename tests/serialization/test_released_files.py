"""A model file that a release saved opens in every later release, and answers as it did.

Each file in `tests/released` holds simulated data. The JSON file beside it holds the output of
`collect_answers` at the release that saved it. Neither ever changes.
"""

import json
from pathlib import Path

import polars as pl
import pytest
from format_fixtures import collect_ranking_answers
from safetensors.numpy import load_file

import palate
from palate.serialization.model_file import FORMAT_VERSION

RELEASED_DIRECTORY = Path(__file__).resolve().parents[1] / "released"
MODEL_PATHS = sorted(RELEASED_DIRECTORY.glob("*/*.palate"))

each_model_path = pytest.mark.parametrize(
    "model_path", MODEL_PATHS, ids=lambda path: f"{path.parent.name}-{path.stem}"
)


def collect_answers(model):
    """Return the model's responses to fixed queries, as lists of JSON rows."""
    if model.capabilities.predictor is None:
        return collect_ranking_answers(model)
    training_rows = model.ratings.to_frame().sort("user", "item")
    sampled_rows = training_rows.gather_every(len(training_rows) // 12)
    items = sampled_rows["item"].unique(maintain_order=True).to_list()
    item = 2 if 2 in training_rows["item"].cast(pl.Int64) else items[0]
    history = {1: 4, 2: 3} if item == 2 else {items[0]: 4, items[1]: 3}
    all_lists = model.recommend_all(n=2)
    frames = {
        "predict": model.predict([(1, 2, 10**9), (2, 3, None), (0, 0, None)], at_least=3),
        "predict_training_rows": model.predict(sampled_rows.drop("rating")),
        "recommend": model.recommend(1, n=3),
        "recommend_by_rating": model.recommend(2, n=3, by="rating"),
        "recommend_worst": model.recommend(2, n=3, worst=True),
        "recommend_unknown_user": model.recommend("nobody", n=3),
        "recommend_all": all_lists.gather_every(max(len(all_lists) // 12, 1)),
        "stranger": model.recommend(ratings=history, n=3),
        "long_history": model.recommend(ratings=dict.fromkeys(items[:6], 4), n=3),
        "explain": model.explain(item, user=1).head(3),
        "similar": model.similar(item, n=3),
        "starters": model.starters(3),
        "search": model.search("the", n=3),
        "ratings": model.ratings.to_frame().tail(3),
    }
    return {name: json.loads(frame.write_json()) for name, frame in frames.items()}


def assert_answers_match(model, model_path):
    answers = collect_answers(model)
    expected_answers = json.loads(model_path.with_suffix(".json").read_text(encoding="utf-8"))
    for name, expected_rows in expected_answers.items():
        for row, expected_row in zip(answers[name], expected_rows, strict=True):
            assert {column: row[column] for column in expected_row} == pytest.approx(expected_row, abs=1e-4)


def test_current_format_has_fixtures():
    assert RELEASED_DIRECTORY / f"format-{FORMAT_VERSION}" in {path.parent for path in MODEL_PATHS}


@pytest.mark.parametrize(
    "tensor_name",
    [
        "predictor.bend.weights",
        "predictor.timing.users.drift",
        "predictor.timing.users.0.values",
        "predictor.timing.items.0.values",
        "predictor.user_prior.by_item",
        "ratings.long_gaps",
        "ratings.values",
        "watch.couples",
        "watch.excess",
        "watch.link_weights",
    ],
)
def test_format_1_fixtures_hold_nonzero_values_in_optional_tensors(tensor_name):
    tensors = [load_file(path).get(tensor_name) for path in RELEASED_DIRECTORY.glob("format-1/*.palate")]
    assert any(tensor is not None and tensor.any() for tensor in tensors)


@each_model_path
def test_released_file_answers_as_it_did(model_path):
    assert_answers_match(palate.load(model_path), model_path)


@each_model_path
def test_released_file_answers_as_it_did_after_saving_again(model_path, tmp_path):
    palate.load(model_path).save(tmp_path / "copy.palate")
    assert_answers_match(palate.load(tmp_path / "copy.palate"), model_path)


@each_model_path
def test_released_file_accepts_an_update(model_path, tmp_path):
    model = palate.load(model_path)
    batch = pl.DataFrame({"user": [99_999], "item": [2], "rating": [4]})
    if model.ratings.feedback == "implicit":
        batch = model.ratings.to_frame().tail(1).with_columns(user=99_999)
    model.update(batch).save(tmp_path / "new.palate")
    assert len(palate.load(tmp_path / "new.palate").ratings) == len(model.ratings) + 1
