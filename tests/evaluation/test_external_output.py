import polars as pl
import pytest

import palate

TEST_EVENTS = pl.DataFrame({"user": [1, 2], "item": [10, 20]})
TEST_RATINGS = pl.DataFrame({"user": [1, 1, 2], "item": [10, 20, 10], "rating": [4, 2, 5]})


@pytest.fixture
def write_output(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "output.csv"
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize(
    "text",
    [
        "user,rank,item\n1,1,30\n1,2,10\n2,1,20\n",
        "\ufeffItem ID;User ID;Rank\r\n10;1;1\r\n20;2;0\r\n\r\n30;1;0\r\n",
        ",user,item,rank\n0,1.0,30.0,1.0\n1,1.0,10.0,2.0\n2,2.0,20.0,1.0\n",
        "user;item;score\n1;10;0,5\n1;30;0,75\n2;20;-1\n",
        "user\titem\tprediction\n1\t10\t1\n1\t30\t2\n2\t20\t1\n",
        "user,item\n1,30\n2,20\n1,10\n",
        "user,rank,item,score\n1,1,other,0\n1,1,10,9\n2,1,20,0\n",
    ],
)
def test_list_formats_give_the_same_metrics(write_output, text):
    assert palate.evaluate(write_output(text), TEST_EVENTS).to_dict()["mrr"] == 0.75


def test_missing_users_and_duplicate_items_are_misses(write_output):
    with pytest.warns(palate.DataWarning) as warnings:
        result = palate.evaluate(
            write_output("user,rank,item\n1,1,30\n1,2,30\n1,3,10\n1,4,10\n"), TEST_EVENTS
        )
    record = result.to_dict()
    assert (record["users"], record["missing_users"], record["duplicate_items"]) == (2, 1, 2)
    assert (record["mrr"], record["recall"]) == pytest.approx((1 / 6, 0.5))
    assert len(warnings) == 2


def test_skipped_ranks_stay_empty(write_output):
    path = write_output("user,rank,item\n1,4,10\n2,1,30\n2,20,20\n")
    assert palate.evaluate(path, TEST_EVENTS).to_dict()["mrr"] == 1 / 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,1,10\n1,2,20\n", "no header"),
        ("user,item,affinity\n1,10,3\n", "must name the columns"),
        ("user,rank,item\n", "no rows"),
        ("user,rank,item\n1,first,10\n", "line 2: the rank 'first' is not a number"),
        ("user,rank,item\n1,-1,10\n", "line 2: the rank -1 is negative"),
        ("user,rank,item\nu1,1,10\n", "user ids agree"),
    ],
)
def test_invalid_output_raises(write_output, text, message):
    with pytest.raises(palate.DataFormatError, match=message):
        palate.evaluate(write_output(text), TEST_EVENTS)


def test_missing_and_duplicate_predictions_are_counted(write_output):
    path = write_output("user,item,prediction\n1,10,1\n1,10,4\n1,20,2\n2,10,NA\n3,10,1\n")
    with pytest.warns(palate.DataWarning):
        result = palate.evaluate(path, TEST_RATINGS)
    assert (result.n, result.mae) == pytest.approx((3, 2 / 3))
    assert result.counts == {"missing_predictions": 1, "duplicate_predictions": 1, "unused_rows": 2}


def test_predictions_are_scored_on_constant_test_ratings():
    predictions = pl.DataFrame({"user": [1, 2], "item": 10, "prediction": [3.0, 5.0]})
    assert palate.evaluate(predictions, predictions.drop("prediction").with_columns(rating=4)).rmse == 1


def test_model_output_scores_as_the_model_does(get_fitted_model, train_test_split, tmp_path):
    train, test = train_test_split
    model = get_fitted_model("regularised")
    model.recommend_all(10, out=tmp_path / "lists.csv")
    model.save(tmp_path / "model.bin")
    expected = palate.evaluate(tmp_path / "model.bin", test, ranking=True, n=[3, 10])
    for known in (train, tmp_path / "model.bin"):
        actual = palate.evaluate(tmp_path / "lists.csv", test, train=known, n=[3, 10])
        assert actual.ranking.equals(expected.ranking)
        assert actual.intervals.equals(expected.intervals)
    assert palate.evaluate(model.predict(test), test, train=train).by_basis.equals(expected.by_basis)
    assert all(len(table) for table in expected.display_tables)
