"""Input for a model is read with the ids and the format of its training data."""

import pytest
from sample_files import write_files

import palate
from palate.ingest.reader import read_batch


def fit_and_load(directory, text, file_encoding="utf-8", **options):
    (directory / "ratings.csv").write_text(text, file_encoding)
    palate.fit(directory / "ratings.csv", "item", out=directory / "m.palate", **options)
    return palate.load(directory / "m.palate")


def write_batch(directory, text, encoding="utf-8"):
    (directory / "batch.csv").write_text(text, encoding)
    return directory / "batch.csv"


def test_batch_reads_only_the_named_files(tmp_path):
    known = palate.read([(1, 2, 3)], users={"user": [1, 2, 3], "age": [30] * 3})
    write_files(tmp_path, {"items.csv": "item,title\n2,Old\n", "tags.csv": "user,item,tag\n1,2,old\n"})
    path = write_batch(tmp_path, "1,2,4\n")
    batch = read_batch(path, known)
    assert batch.catalogue is None and batch.tags is None
    batch = read_batch(path, known, items=tmp_path / "items.csv", users={"user": [1], "age": [9], "pin": [7]})
    assert batch.catalogue.item() == "Old" and batch.user_features.item() == 9


@pytest.mark.parametrize(
    ("known_items", "batch_items", "expected"),
    [
        (["1.0", "1.5"], ["1.0", "3.0"], ["1.0", "3.0"]),
        (["1.0", "1.5"], ["1"], ["1.0"]),
        (["1", "1.0"], ["1.0"], ["1.0"]),
        (["1", "2"], ["1.0", "3.0"], [1, 3]),
        (["1", "2"], ["1.0", "x", "01"], ["1", "x", "01"]),
        (["7", "x"], ["7.0"], ["7"]),
        (["NA", "x"], ["NA", "5"], ["NA", "5"]),
    ],
)
def test_batch_and_pairs_use_the_spelling_of_the_model(tmp_path, known_items, batch_items, expected):
    def format_rows(items):
        return "user,item,rating\n" + "".join(f"a,{item},3\n" for item in items)

    model = fit_and_load(tmp_path, format_rows(known_items))
    path = write_batch(tmp_path, format_rows(batch_items))
    assert read_batch(path, model.ratings).to_frame()["item"].to_list() == expected
    assert model.predict(path)["item"].cast(str).to_list() == list(map(str, expected))


@pytest.mark.parametrize(
    ("training_text", "columns", "batch_text"),
    [
        ("x,a,3\n", "item,user,rating", "y,b,4\n"),
        ("x,a,3,1700000000\n", "item,user,rating,time", "y,b,4\n"),
        ("x,a,3\n", "item,user,rating", "user,item,rating\nb,y,4\n"),
        ("item,user,rating\nx,a,3\n", None, "y,b,4\n"),
        ("wer,was,note\na,x,3\n", "user=wer,item=was,rating=note", "was,wer,note\ny,b,4\n"),
    ],
)
def test_batch_and_pairs_use_the_columns_of_the_fit(tmp_path, training_text, columns, batch_text):
    model = fit_and_load(tmp_path, training_text, columns=columns)
    path = write_batch(tmp_path, batch_text)
    assert read_batch(path, model.ratings).to_frame().rows() == [("b", "y", 4)]
    assert model.predict(path).row(0)[:2] == ("b", "y")
    assert read_batch([("b", "y", 4)], model.ratings).to_frame().rows() == [("b", "y", 4)]


@pytest.mark.parametrize(
    ("text", "encoding"), [("é~y~4\n", "cp1252"), ("é~y~4\n", "utf-8"), ("é,y,4\n", "utf-8")]
)
def test_separator_and_encoding_of_the_fit_apply_only_where_they_fit(tmp_path, text, encoding):
    model = fit_and_load(tmp_path, "é~x~3\n", "cp1252", separator="~", encoding="cp1252")
    assert read_batch(write_batch(tmp_path, text, encoding), model.ratings).to_frame().rows() == [
        ("é", "y", 4)
    ]


def test_batch_may_be_empty_and_has_no_outlier_check(tmp_path):
    known = palate.read([(1, 1, 1), (1, 2, 200)], scale=(1, 200))
    assert len(read_batch(write_batch(tmp_path, "user,item,rating,time\n"), known)) == 0
    assert len(read_batch([(1, 1, 2), (1, 2, 3), (1, 3, 190)], known)) == 3
