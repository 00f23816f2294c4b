"""Fuzz the model loader. `python tests/support/model_fuzzing.py COUNT` runs COUNT cases."""

import json
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from format_fixtures import fit_event_models

import palate
from palate.models.factorization.calibration import Calibration
from palate.serialization.model_file import FORMAT_VERSION
from palate.utils.tensor_file import read_tensor_file, write_tensor_file

INVALID_JSON_VALUES = [
    None,
    -1,
    0,
    2**70,
    1e300,
    float("nan"),
    "",
    "bayes",
    "Int8",
    "String",
    [],
    [1],
    {},
    True,
]
DTYPES = ["uint8", "int8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bool"]
QUERIES = [
    lambda model: model.predict([(1, 2, 10**9), (0, 0, None)], at_least=3),
    lambda model: model.recommend(1, why=True),
    lambda model: model.recommend(ratings={1: 4, 2: 3}, year="1950-"),
    lambda model: model.recommend(1, history=[(2, 10**9, "cart"), 3], repeats=True, why=True),
    lambda model: model.recommend(trending=True),
    lambda model: [model.ratings.get_user_events(user) for user in range(len(model.ratings.users))],
    lambda model: model.update(model.ratings.to_frame().tail(2).with_columns(user=99), forget=[3]),
    lambda model: model.recommend_all(n=2),
    lambda model: model.explain(2, user=1),
    lambda model: model.similar(2),
    lambda model: model.search("the"),
    lambda model: model.update([(1, 2, 4, 10**9), (99, 99, 3, 2 * 10**9)], forget=[3]).recommend(99),
    lambda model: model.starters(3),
    lambda model: model.ratings.to_frame(),
    lambda model: json.dumps(model.details),
]


def choose_element(rng, choices):
    return choices[rng.integers(len(choices))]


def corrupt_bytes(content, rng):
    content = bytearray(content)
    max_offset = choose_element(rng, [16, 4000, 10**9])
    offset = rng.integers(min(len(content), max_offset))
    match rng.integers(3):
        case 0:
            del content[offset:]
        case 1:
            content[offset] ^= 1 << rng.integers(8)
        case 2:
            content[offset:offset] = rng.bytes(rng.integers(1, 9))
    return bytes(content)


def corrupt_tensor(array, rng):
    flat = array.reshape(-1).copy()
    match rng.integers(7):
        case 0:
            return array.astype(choose_element(rng, DTYPES))
        case 1:
            return flat[: rng.integers(len(flat) + 1)]
        case 2:
            return choose_element(rng, [array[None], array.T, np.tile(array, 2), np.zeros_like(array)])
        case 3:
            return rng.permutation(flat).reshape(array.shape)
        case 4 if array.ndim:
            return choose_element(rng, [array[:-1], array[..., :-1], array[:0], array[..., :0]])
        case 5 if len(flat):
            boundary_value = np.array(choose_element(rng, [-1, 0, 1, 2**31 - 1, 2**62])).astype(flat.dtype)
            flat[rng.integers(len(flat))] = boundary_value
        case _ if len(flat):
            byte = rng.integers(2 if flat.dtype == bool else 256)
            flat.view(np.uint8)[rng.integers(flat.nbytes)] = byte
    return flat.reshape(array.shape)


def corrupt_json(node, rng):
    key = choose_element(rng, list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85:
        corrupt_json(node[key], rng)
    elif rng.random() < 0.3:
        del node[key]
    else:
        node[key] = json.loads(json.dumps(choose_element(rng, INVALID_JSON_VALUES)))


def write_corrupted_file(seed_file, path, rng):
    """Most corrupted files get a valid checksum, so that the later validation is reached."""
    if rng.random() < 0.15:
        path.write_bytes(corrupt_bytes(seed_file.read_bytes(), rng))
        return
    header, tensors = deepcopy(read_tensor_file(seed_file, "model", FORMAT_VERSION))
    name = choose_element(rng, sorted(tensors))
    draw = rng.random()
    if draw < 0.2:
        corrupt_json(header, rng)
    elif draw < 0.25:
        del tensors[name]
    else:
        tensors[name] = corrupt_tensor(tensors[name], rng)
    write_tensor_file(path, "model", FORMAT_VERSION, header, tensors)


def run_fuzz_case(seed_files, path, seed):
    """Return "rejected" or "loaded". Any exception other than `PalateError` propagates."""
    seed_file = seed_files[seed % len(seed_files)]
    with warnings.catch_warnings(action="ignore"):
        write_corrupted_file(seed_file, path, np.random.default_rng(seed))
        try:
            model = palate.load(path)
        except palate.PalateError:
            return "rejected"
        for run_query in QUERIES:
            with suppress(palate.PalateError):
                run_query(model)
    return "loaded"


def write_seed_files(directory):
    """Save models of every type, which together have every section of the file format."""
    ratings = palate.simulate(users=60, items=20, ratings=700)
    frame = ratings.to_frame()
    frame.with_columns(pl.col("user").cast(str).replace("7", "ann")).write_csv(directory / "ratings.csv")
    (directory / "items.csv").write_text(
        "item,title,genres,imdb\n1,Up (2009),Comedy,tt7\n2,The End,Drama|War,\n"
    )
    (directory / "users.csv").write_text("user,age,country\n1,30,UK\n2,,UK\n3,30,FR\nbo,30,UK\n")
    (directory / "tags.csv").write_text("user,item,tag,time\n1,2,fun,1500000000\nnobody,1,long,\n")
    continuous_ratings = frame.drop("time").with_columns(pl.col("rating") + pl.int_range(pl.len()) / 1000)
    cases = [(ratings, name) for name in ("random", "item-user-time-genre", "regularised", "mf", "bayes")]
    cases += [
        (palate.read(directory / "ratings.csv", users=directory / "users.csv"), "bayes"),
        (continuous_ratings, "bayes"),
    ]
    models = [palate.fit(data, name, rank=4, sweeps=12) for data, name in cases]
    # Only large fits learn a calibration.
    bayes_model = models[4]
    predictor = bayes_model.predictor
    calibration = Calibration.create_identity(ratings, predictor.rating_mean, predictor.rating_std)
    calibrated = {"predictor": replace(predictor, calibration=calibration)}
    models.append(replace(bayes_model, components=bayes_model.components | calibrated))
    with warnings.catch_warnings(action="ignore"):
        models += fit_event_models().values()
    files = [directory / f"{index}.palate" for index in range(len(models))]
    for model, file in zip(models, files, strict=True):
        model.save(file)
    return files


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        seed_files = write_seed_files(Path(temporary_directory))
        corrupted_path = Path(temporary_directory) / "corrupted"
        print(Counter(run_fuzz_case(seed_files, corrupted_path, seed) for seed in range(int(sys.argv[1]))))
