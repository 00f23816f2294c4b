"""What an update does to lists, and to the model's file."""

import numpy as np
import polars as pl
import pytest

import palate
from palate.models.item_item import training


def make_frame(rows):
    return pl.DataFrame(rows, ["user", "item", "rating"], orient="row")


@pytest.fixture
def model(get_fitted_model):
    return get_fitted_model("bayes")


def test_update_excludes_rated_item_and_keeps_original_model(model):
    before = model.recommend_all()
    first = model.recommend(3)["item"][0]
    assert first not in model.update(make_frame([(3, first, 4)])).recommend(3, n=1000)["item"]
    assert model.recommend_all().equals(before)


def test_added_user_gets_their_cold_start_list(model, train_test_split):
    own = train_test_split[0].to_frame().filter(user=3)["item", "rating"]
    known = model.update(own.with_columns(user=9001)).recommend(9001)
    assert len(set(known["item"]) & set(model.recommend(ratings=own)["item"])) >= 9


def test_added_item_is_recommended_to_similar_users():
    rows = [(user, f"{'ab'[user % 2]}{n}", 4 + n % 2) for user in range(200) for n in range(5)]
    rows += [(user, f"c{user % 7}", 2) for user in range(200)]
    items = pl.DataFrame({"item": ["new"], "title": ["The Sequel (2030)"]})
    model = palate.fit(make_frame(rows), sweeps=10).update(
        make_frame([(u, "new", 5) for u in range(0, 80, 2)]), items=items
    )
    assert model.recommend(100, n=1)["title"].to_list() == ["The Sequel (2030)"]
    fan, other = (model.recommend(user, only=["new"])["score"][0] for user in (100, 101))
    assert fan > 10 * other and model.match({"the sequel": 4}).unmatched.is_empty()


def test_patched_neighbor_weights_match_recomputed_weights(monkeypatch):
    monkeypatch.setitem(training.MAX_HEAD_SIZE_BY_EFFORT, "default", 100)
    model = palate.fit(palate.simulate(users=500, items=300, ratings=15_000), sweeps=6)
    raters = np.random.default_rng(0).permutation(model.ratings.users.external_ids)[:120].tolist()
    batch = make_frame([(user, 9000 + n % 2, 4) for n, user in enumerate(raters)] + [(raters[0], 9001, 3)])
    recomputed = model.update(batch)
    monkeypatch.setattr(training, "_MIN_PATCH_RATING_COUNT", 0)
    patched = model.update(batch)
    assert not np.array_equal(
        patched.item_item.neighbor_weights.data, recomputed.item_item.neighbor_weights.data
    )
    for options in {"only": [9000, 9001]}, {"ratings": {9000: 5}, "min_ratings": 1}:
        found, expected = (
            one.recommend(**options) if "ratings" in options else one.recommend_all(**options)
            for one in (patched, recomputed)
        )
        assert np.corrcoef(found["score"], expected["score"])[0, 1] > 0.99
        assert found["score"].sum() == pytest.approx(expected["score"].sum(), rel=0.02)


def test_changed_ratings_move_predictions_and_can_be_changed_back(model, train_test_split):
    own = train_test_split[0].to_frame().filter(user=3).drop("time")
    pairs = pl.DataFrame({"user": 3, "item": model.ratings.items.external_ids})
    before = model.predict(pairs)["prediction"].to_numpy()
    for _ in range(3):
        lowered = model.update(own.with_columns(rating=1.0))
        assert len(lowered.ratings) == len(model.ratings)
        assert (before - lowered.predict(pairs)["prediction"].to_numpy()).mean() > 1
        model = lowered.update(own)
        # A fold-in replaces the user's sampled factors. The noise has no bias, and does not accumulate.
        errors = model.predict(pairs)["prediction"].to_numpy() - before
        assert abs(errors.mean()) < 0.03
        assert errors.std() < 0.1


def test_in_place_update_is_idempotent(cli, model, train_test_split, tmp_path):
    model.save(path := tmp_path / "m.palate")
    batch = pl.concat(
        [
            train_test_split[1].to_frame()[:50],
            train_test_split[0].to_frame()[:5].with_columns(pl.col("rating") * 0 + 1),
        ]
    )
    batch.write_csv("batch.csv")
    contents = [path.read_bytes()]
    for message in "Added 50 ratings", "Added 0 ratings and changed 0":
        status, _, err = cli("update", "m.palate", "batch.csv", "--out", "m.palate")
        assert status == 0 and message in err
        contents.append(path.read_bytes())
    assert contents[0] != contents[1] == contents[2]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["batch.csv", "m.palate"]


def test_rejected_batch_leaves_file_unchanged(cli, model, tmp_path):
    model.save(path := tmp_path / "m.palate")
    before = path.read_bytes()
    (tmp_path / "batch.csv").write_text("user,item,rating\n1,2,4\n1,3,400\n")
    assert cli("update", "m.palate", "batch.csv", "--out", "m.palate").status == 2
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "text", ["3\n7\n", "user\n3\n7\nnobody\n", "userId,reason\r\n3,options\r\n7,left\r\n"]
)
def test_forget_deletes_users_and_keeps_other_predictions(text, model, tmp_path):
    (tmp_path / "gone.csv").write_text(text)
    model.update(forget=tmp_path / "gone.csv", out=tmp_path / "model")
    after = palate.load(tmp_path / "model")
    kept = model.ratings.to_frame().filter(~pl.col("user").is_in([3, 7]))["user", "item", "rating"]
    assert sorted(after.ratings.to_frame()[kept.columns].rows()) == sorted(kept.rows())
    assert set(after.recommend_all(n=1)["user"]) == set(kept["user"])
    assert after.recommend(3)["item"].equals(after.recommend("nobody")["item"])
    assert after.predict(kept["user", "item"]).equals(model.predict(kept["user", "item"]))


def test_item_item_model_equals_refit_after_forget(model):
    after = model.update(forget=[3, 7])
    refit = palate.fit(after.ratings, sweeps=6).item_item.to_tensors()
    assert all(np.array_equal(array, refit[name]) for name, array in after.item_item.to_tensors().items())


def test_forget_raises_for_all_users(model):
    with pytest.raises(palate.PalateError, match="every rating"):
        model.update(forget=model.ratings.users.external_ids.to_list())


@pytest.mark.parametrize("share", [0.9, 0.5])
def test_many_updates_stay_near_a_refit(share, model, train_test_split):
    rows = train_test_split[0].to_frame().sample(fraction=1, shuffle=True, seed=0)
    cut = int(share * len(rows))
    updated = palate.fit(rows[:cut], rank=8, sweeps=40)
    stale = palate.evaluate(updated, train_test_split[1]).rmse
    for batch in rows[cut:].iter_slices((len(rows) - cut) // 10):
        updated = updated.update(batch)
    actual, refit = (palate.evaluate(each, train_test_split[1], ranking=True) for each in (updated, model))
    assert actual.rmse < stale
    assert actual.rmse < 1.025 * refit.rmse  # Refits with different seeds differ by about 1%.
    assert actual.ranking["ndcg"][0] > 0.9 * refit.ranking["ndcg"][0]


@pytest.mark.parametrize("header", ["category", "Category"])
def test_catalogue_update_fills_existing_category_column(header):
    model = palate.fit(palate.simulate_events(users=30, items=20, events=300), "popular")
    catalogue = model.update(items=pl.DataFrame({"item": [999], header: ["toys"]})).ratings.catalogue
    assert catalogue.columns == model.ratings.catalogue.columns
    assert catalogue["category"].to_list() == [*model.ratings.catalogue["category"], "toys"]


def test_update_reports_new_users_and_items_and_changed_entries(cli):
    palate.fit(palate.simulate_events(users=30, items=20, events=300), "popular", out="m.palate")
    pl.DataFrame({"item": [1, 2, 999], "price": [0.5, None, 3]}).write_csv("items.csv")
    pl.DataFrame({"user": [1, 777, 778], "item": [1, 1, 888], "event": "view"}).write_csv("batch.csv")
    for arguments, message in [
        (["--items", "items.csv"], "Added 1 item to the catalogue and changed 1."),
        (["--items", "items.csv"], "Added 0 items to the catalogue and changed 0."),
        (["batch.csv"], "Added 3 events and changed 0. New: 2 users and 1 item."),
    ]:
        status, _, err = cli("update", "m.palate", *arguments, "--out", "m.palate")
        assert status == 0
        assert message in err
