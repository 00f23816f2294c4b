"""Files of ids, erasure, the scale check and concurrent updates of one model file."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import palate
from palate import PalateError

USERS = [1, 2, 3, 4, 3000, 100000]


def make_frame(rows):
    return pl.DataFrame(rows, ["user", "item", "rating"], orient="row")


def fit_model(users=USERS):
    rows = [(user, item, 1 + (index + item) % 5) for index, user in enumerate(users) for item in range(1, 21)]
    return palate.fit(make_frame(rows), "item-user")


def get_users(path):
    return set(palate.load(path).ratings.users.external_ids)


@pytest.fixture
def model_path(tmp_path):
    fit_model().save(tmp_path / "m.palate")
    return tmp_path / "m.palate"


@pytest.mark.parametrize(
    ("text", "encoding", "options", "erased"),
    [
        ("id,member_id,date\n2,4,2025-03-01\n", "utf-8", [], {4}),
        ("id,reason\n2,asked\n", "utf-8", [], {2}),
        ("customer\n2.0\n1e+05\nnobody\n", "utf-8", [], {2, 100000}),
        ("2\n2.0\n3e3\n", "utf-8", [], {2, 3000}),
        ("2\r\n4\r\n", "utf-16", ["--encoding", "utf-16"], {2, 4}),
        ("id!kunde\n2!4\n", "utf-8", ["--separator", "!", "--columns", "user=kunde"], {4}),
        ("2,4\n1,3\n", "utf-8", ["--columns", "_,user"], {3, 4}),
        ("user\n", "utf-8", [], set()),
    ],
)
def test_forget_reads_id_files(text, encoding, options, erased, cli, model_path):
    model_path.with_name("ids.csv").write_bytes(text.encode(encoding))
    result = cli("update", model_path, "--forget", "ids.csv", "--out", model_path, *options)
    assert result.status == 0, result.err
    assert get_users(model_path) == set(USERS) - erased


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("77\n", "No id in --forget"),
        ("id,customer_id\n1,77\n", "No id in --forget"),
        ("id,kunde\n1,3\n", "which column"),
        ("user_id,customer_id\n1,3\n", "which column"),
        ("1,3\n2,4\n", "which column"),
        ("item\n1\n", "which column"),
    ],
)
def test_forget_rejects_ambiguous_or_unmatched_files(text, message, cli, model_path):
    model_path.with_name("ids.csv").write_text(text)
    result = cli("update", model_path, "--forget", "ids.csv", "--out", model_path)
    assert result.status == 2 and message in result.err
    assert get_users(model_path) == set(USERS)


def test_text_ids_are_not_mistaken_for_floats_or_headers(tmp_path):
    model = fit_model(["1", "1.0", "2", "member"])
    path = tmp_path / "ids.txt"
    path.write_text("1.0\n2.0\n")
    assert set(model.update(forget=path).ratings.users.external_ids) == {"1", "2", "member"}
    path.write_text("member\n2\n")
    with pytest.raises(PalateError, match="may be a header"):
        model.update(forget=path)


def test_filters_share_the_id_reader(get_fitted_model, tmp_path):
    model = get_fitted_model("item-user")
    first, second = model.recommend(3, n=2)["item"]
    path = tmp_path / "ids.csv"
    path.write_text(f"id,customer,product_id\n{second},3.0,{first}.0\n")
    assert model.recommend(3, only=path)["item"].to_list() == [first]
    for options in {"seen": path}, {"exclude": path}, {"exclude": f"{first}.0"}, {"seen": [(3.0, first)]}:
        assert model.recommend(3, n=1, **options)["item"].to_list() == [second]
    with pytest.warns(palate.DataWarning, match="exclude=: the model does not know 1 id"):
        model.recommend(3, exclude=["missing"])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["item-user", "bayes"])
def test_no_byte_of_an_erased_user_stays(name, seed, tmp_path):
    random = np.random.default_rng(seed)
    users = [f"user-{random.bytes(6).hex()}" for _ in range(8)]
    secrets = {
        user: [user, f"city-{random.bytes(6).hex()}", f"tag-{random.bytes(6).hex()}"] for user in users
    }
    late_user = users[-1]  # tags an item before rating any
    erased = [users[random.integers(7)], late_user]
    ratings = palate.read(
        make_frame([(u, i, int(random.integers(1, 6))) for u in users[:-1] for i in range(6)])
    )
    features = {"city": [secrets[user][1] for user in users[:-1]], "referrer": users[1:-1] + users[:1]}
    tags = {
        "user": np.int32([*range(7), -1]),
        "item": random.integers(6, size=8, dtype=np.int32),
        "tag": [secrets[user][2] for user in users],
        "time": [None, *range(7)],
    }
    source = replace(ratings.source, name=f"{erased[0]}.csv", notes=(f"Skipped a row of {erased[0]}.",))
    ratings = replace(ratings, user_features=pl.DataFrame(features), tags=pl.DataFrame(tags), source=source)
    path = tmp_path / "m.palate"
    model = replace(palate.fit(ratings, name, rank=2, sweeps=4), ratings=ratings)
    features_left = model.update(forget=erased[:1]).ratings.user_features
    assert set(features_left["city"]) == set(features["city"]) - {secrets[erased[0]][1]}
    assert erased[0] not in features_left["referrer"]
    model.update(make_frame([(late_user, 0, 3)]), out=path)
    palate.load(path).update(forget=erased, out=path)
    palate.load(path).update(make_frame([("new-user", 1, 3)]), out=path)
    content = path.read_bytes()
    for user in users:
        has_id, has_city, has_tag = (secret.encode() in content for secret in secrets[user])
        assert not (has_id or has_city or has_tag) if user in erased else has_id and has_tag


@pytest.mark.parametrize("rating", [-1, 0, 6, 9])
def test_update_evaluate_and_holdout_share_one_scale_check(rating):
    model = fit_model()
    batch = make_frame([(1, 50, rating), (2, 50, 3)])
    for call in (
        lambda **options: model.update(batch, **options),
        lambda **options: palate.evaluate(model, batch, **options),
        lambda **options: palate.run(model.ratings, holdout=batch, models="mean", **options),
    ):
        with pytest.raises(PalateError, match=f"the rating {rating} is outside the scale 1 to 5") as error:
            call()
    advised_scale = str(error.value).split("'")[-2]
    scale = model.update(batch, scale=advised_scale).ratings.scale
    assert (scale.low, scale.high) == (min(rating, 1), max(rating, 5))


def test_half_stars_and_larger_counts_extend_an_inferred_scale():
    assert fit_model().update(make_frame([(1, 50, 0.5)])).ratings.scale.low == 0.5
    counts = palate.fit(make_frame([(index % 9, index, index) for index in range(1, 201)]), "item")
    assert counts.update(make_frame([(1, 900, 230)])).ratings.scale.high == 230


def test_an_empty_batch_changes_nothing(model_path):
    before = model_path.read_bytes()
    model = palate.load(model_path)
    model.update(model.ratings.select_rows([]), out=model_path)
    assert model_path.read_bytes() == before
    with pytest.raises(PalateError, match="no ratings"):
        palate.evaluate(model, model.ratings.select_rows([]))


def test_concurrent_threads_lose_no_batch_and_no_erasure(model_path):
    model = palate.load(model_path)
    updates = [{"forget": [2]}, *({"data": make_frame([(user, 1, 4)])} for user in range(50, 58))]
    with ThreadPoolExecutor(len(updates)) as pool:
        list(pool.map(lambda update: model.update(**update, out=model_path), updates))
    assert get_users(model_path) == {*USERS, *range(50, 58)} - {2}
    assert list(model_path.parent.iterdir()) == [model_path]


def test_concurrent_commands_survive_a_killed_lock_holder(model_path, spawn):
    script = (
        "import pathlib, sys; from palate.serialization.versioning import lock_model_file\n"
        "with lock_model_file(pathlib.Path(sys.argv[1])): print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, model_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        processes = []
        for user in 50, 51:
            make_frame([(user, 1, 4)]).write_csv(model_path.with_name(f"{user}.csv"))
            processes.append(spawn("update", model_path, f"{user}.csv", "--out", model_path))
        holder.kill()
    assert [process.wait(120) for process in processes] == [0, 0]
    assert get_users(model_path) == {*USERS, 50, 51}
    assert not list(model_path.parent.glob(".*"))


def test_saving_an_outdated_update_cannot_undo_an_erasure(model_path):
    model = palate.load(model_path)
    for user in 50, 51:
        model = model.update(make_frame([(user, 1, 4)]))
        model.save(model_path)
    outdated = model.update(make_frame([(52, 1, 4)]))
    palate.load(model_path).update(forget=[2], out=model_path)
    with pytest.raises(PalateError, match="has changed since"):
        outdated.save(model_path)
    with pytest.raises(PalateError, match="has changed since"):
        outdated.update(make_frame([(53, 1, 4)]), out=model_path)
    assert get_users(model_path) == {*USERS, 50, 51} - {2}


def test_a_batch_with_only_a_header_succeeds(cli, model_path):
    before = model_path.read_bytes()
    model_path.with_name("today.csv").write_text("user,item,rating\n")
    result = cli("update", model_path, "today.csv", "--out", model_path)
    assert result.status == 0 and "nothing to add" in result.err
    assert model_path.read_bytes() == before


def test_a_sparse_batch_within_the_scale_is_accepted():
    model = palate.fit(make_frame([(index % 9, index, index) for index in range(1, 201)]), "item")
    batch = make_frame([(1, 901, 1), (2, 902, 2), (3, 903, 150)])
    assert len(model.update(batch).ratings) == 203
    assert palate.evaluate(model, batch).n == 3
    assert palate.run(model.ratings, holdout=batch, models="mean").model.name == "mean"


def test_an_update_reads_no_side_files(model_path):
    model_path.with_name("users.csv").write_text("user,city\n2,Oslo\n3,Oslo\n")
    model_path.with_name("today.csv").write_text("user,item,rating\n3,50,4\n")
    model = palate.load(model_path).update(forget=[2]).update(model_path.with_name("today.csv"))
    assert 2 not in model.ratings.users.external_ids and model.ratings.user_features is None


@pytest.mark.parametrize("words", [["recommend", "--user", 77], ["recommend", "--all"], ["similar", 1]])
def test_encoding_applies_to_filter_files(words, cli, get_fitted_model, tmp_path):
    get_fitted_model("bayes").save(tmp_path / "m.palate")
    (tmp_path / "stock.txt").write_text("sku\n5\n6\n", encoding="utf-16")
    result = cli(words[0], "m.palate", *words[1:], "--only", "stock.txt", "--encoding", "utf-16")
    assert result.status == 0, result.err
    items = set(pl.read_csv(result.out.encode())["item"])
    assert items and items <= {5, 6}
