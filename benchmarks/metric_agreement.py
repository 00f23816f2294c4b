"""Compare Palate's ranking metrics with those of ranx, on the same lists.

ranx runs in an environment of its own, so Palate does not depend on it:

    python -m venv ranx-venv && ranx-venv/bin/pip install ranx
    python benchmarks/metric_agreement.py ranx-venv/bin/python
"""

import json
import subprocess

import polars as pl
from harness import create_parser

import palate

CUTOFFS = (1, 5, 10, 20)
METRICS = ("ndcg", "recall", "precision", "hit_rate", "mrr")
RANX_PROGRAM = """
import json, sys
import ranx

qrels, run, metrics = json.load(sys.stdin)
results = ranx.evaluate(ranx.Qrels(qrels), ranx.Run(run), metrics, make_comparable=True)
json.dump({name: float(value) for name, value in results.items()}, sys.stdout)
"""


def group_by_user(frame: pl.DataFrame, value: pl.Expr) -> dict[str, dict[str, float]]:
    groups: dict[str, dict[str, float]] = {}
    for user, item, number in frame.select(pl.col("user", "item").cast(pl.String), value).rows():
        groups.setdefault(user, {})[item] = number
    return groups


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("python", help="A Python that has ranx.")
    parser.add_argument("--data", default="sample")
    parser.add_argument("--model", default="item-knn")
    arguments = parser.parse_args()

    train, test = palate.split(arguments.data, test=0.2)
    lists = palate.fit(train, arguments.model).recommend_all(max(CUTOFFS))
    # Some users lose their list, and some the end of it, since libraries differ on those cases.
    user_number = pl.col("user").rank("dense")
    lists = lists.filter(user_number % 17 > 0, (user_number % 5 > 0) | (pl.col("rank") <= 3))
    actual = palate.evaluate(lists, test, n=CUTOFFS, relevant="all").to_dict()

    names = [f"{metric}@{k}" for metric in METRICS for k in CUTOFFS]
    request = [group_by_user(test.to_frame(), pl.lit(1)), group_by_user(lists, 1 / pl.col("rank")), names]
    command = [arguments.python, "-c", RANX_PROGRAM]
    expected = json.loads(subprocess.check_output(command, input=json.dumps(request), text=True))
    for name in names:
        print(f"{name:14} palate {actual[name]:.10f}  ranx {expected[name]:.10f}")
    largest_difference = max(abs(actual[name] - expected[name]) for name in names)
    print(f"Largest difference over {actual['users']:,} users: {largest_difference:.1e}")


if __name__ == "__main__":
    main()
