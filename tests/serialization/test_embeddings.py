"""The exported embeddings have the dot product that the docs state."""

import numpy as np
import polars as pl
import pytest

import palate
from palate.serialization.embeddings import write_embeddings


def read_vectors(directory, entity):
    frame = pl.read_parquet(directory / f"{entity}_embeddings.parquet")
    assert frame.columns == [entity, "embedding"]
    assert frame.schema["embedding"] == pl.List(pl.Float32)
    return {key: np.array(vector) for key, vector in frame.iter_rows()}


@pytest.fixture(scope="module")
def ratings():
    return palate.simulate(users=60, items=20, ratings=700)


@pytest.mark.parametrize("name", ["mf", "bayes"])
def test_dot_product_is_predicted_rating(ratings, name, tmp_path):
    model = palate.fit(ratings, name, rank=4, sweeps=12, clip=False, lists=False)
    write_embeddings(model, tmp_path / "vectors")
    users = read_vectors(tmp_path / "vectors", "user")
    items = read_vectors(tmp_path / "vectors", "item")
    pairs = [(user, item) for user in users for item in items]
    products = [users[user] @ items[item] for user, item in pairs]
    np.testing.assert_allclose(products, model.predict(pairs)["prediction"], atol=1e-4)
    assert (tmp_path / "vectors" / "user_embeddings.parquet").stat().st_mode & 0o077 == 0


def test_user_vector_of_log_is_weighted_mean_of_history(tmp_path):
    log = palate.simulate_events(users=60, items=20, events=700).to_frame()
    model = palate.fit(log)
    write_embeddings(model, tmp_path)
    items = read_vectors(tmp_path, "item")
    np.testing.assert_allclose(np.linalg.norm(list(items.values()), axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(list(items.values()), model.capabilities.item_embeddings)
    for user, vector in read_vectors(tmp_path, "user").items():
        counts = log.filter(user=user)["item"].value_counts()
        expected = np.average([items[item] for item in counts["item"]], 0, np.log1p(counts["count"]))
        np.testing.assert_allclose(vector, expected, atol=1e-5)


def test_model_without_embeddings_raises_and_writes_nothing(ratings, tmp_path):
    with pytest.raises(palate.PalateError, match="`popular` model has no embeddings"):
        write_embeddings(palate.fit(ratings, "popular"), tmp_path / "vectors")
    assert not list(tmp_path.iterdir())


def test_unwritable_user_file_keeps_item_file(ratings, tmp_path):
    (tmp_path / "item_embeddings.parquet").write_text("previous")
    (tmp_path / "user_embeddings.parquet").mkdir()
    with pytest.raises(palate.PalateError, match="is a directory"):
        write_embeddings(palate.fit(ratings, "mf", rank=4, sweeps=12), tmp_path)
    assert (tmp_path / "item_embeddings.parquet").read_text() == "previous"
