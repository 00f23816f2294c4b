"""How well items with no events are ranked from their catalogue entries.

    python benchmarks/new_items.py online-retail.zip
    python benchmarks/new_items.py online-retail.zip --fold 1     the tenth that the constants were chosen on

A tenth of the items are withheld whole, and then added by a catalogue-only update. Among those items, a
user's relevant ones are those that they have an event of. The ordinary lists are scored on a separate random
tenth of the other user-item pairs, in which no new item is relevant, so any new item there is a loss.
"""

import warnings
from functools import partial

import numpy as np
import polars as pl
from harness import create_parser, format_markdown_table, measure_median_seconds, time_call
from sklearn.feature_extraction.text import TfidfVectorizer

import palate

LIST_LENGTH = 10
FOLD_COUNT = 10


def compute_ndcg(lists: pl.DataFrame, relevant_pairs: pl.DataFrame) -> str:
    """Return the mean over the users who have both a list and a relevant item."""
    targets = relevant_pairs.select("user", "item").unique(maintain_order=True).join(lists, "user", "semi")
    result = palate.evaluate(lists.select("user", "item"), targets, n=LIST_LENGTH)
    return f"{result.to_dict()['ndcg']:.4f}"


def flatten_lists(lists: dict) -> pl.DataFrame:
    return pl.DataFrame({"user": list(lists), "item": list(lists.values())}).explode("item")


def group_distinct_items(frame: pl.DataFrame) -> dict:
    groups = frame.group_by("user", maintain_order=True).agg(pl.col("item").unique(maintain_order=True))
    return dict(groups.iter_rows())


def rank_by_tfidf(catalogue: pl.DataFrame, histories: dict, new_items: list) -> dict:
    """Rank by the sum of the cosines between an item's title and the titles of the history."""
    vectors = TfidfVectorizer().fit_transform(catalogue["title"].fill_null(""))
    row_by_item = {item: row for row, item in enumerate(catalogue["item"])}
    cosines = (vectors @ vectors[[row_by_item[item] for item in new_items]].T).toarray()
    lists = {}
    for user, items in histories.items():
        scores = cosines[[row_by_item[item] for item in items]].sum(axis=0)
        lists[user] = [new_items[column] for column in np.argsort(-scores)[:LIST_LENGTH]]
    return lists


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data")
    parser.add_argument("--fold", type=int, default=0, choices=range(FOLD_COUNT))
    parser.add_argument("--users", type=int, default=1000, help="the users who rank the new items")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", palate.DataWarning)

    rng = np.random.default_rng(0)
    data = palate.read(arguments.data)
    catalogue = data.catalogue.with_columns(item=data.items.external_ids)
    new_indices = rng.permutation(np.flatnonzero(data.item_counts))[arguments.fold :: FOLD_COUNT]
    new_items = catalogue["item"].gather(new_indices).to_list()
    is_new = pl.col("item").is_in(new_items)
    events = data.to_frame()
    test_pairs = events.filter(~is_new).select("user", "item").unique(maintain_order=True)
    test_pairs = test_pairs.sample(fraction=0.1, seed=0)
    train = events.filter(~is_new).join(test_pairs, ["user", "item"], "anti", maintain_order="left")
    before = palate.fit(train, items=catalogue.join(train, "item", "semi", maintain_order="left"))
    after, update_seconds = time_call(before.update, items=catalogue.filter(is_new))

    new_item_events = events.filter(is_new)
    relevant_users = set(new_item_events["user"])
    histories = group_distinct_items(train)
    users = [user for user in histories if user in relevant_users]
    users = rng.permutation(users)[: arguments.users].tolist()
    lists_by_method = {
        "random": {user: rng.permutation(new_items)[:LIST_LENGTH].tolist() for user in users},
        "TF-IDF neighbors": rank_by_tfidf(catalogue, {user: histories[user] for user in users}, new_items),
        "Palate": {user: after.recommend(user, only=new_items)["item"].to_list() for user in users},
    }
    print(f"{len(new_items)} new items, added in {update_seconds:.1f} s; {len(users)} users\n")
    rows = [
        {"order": name, "nDCG@10": compute_ndcg(flatten_lists(lists), new_item_events)}
        for name, lists in lists_by_method.items()
    ]
    print(format_markdown_table(rows), end="\n\n")

    rows = []
    for name, model in ("before the update", before), ("after", after):
        lists = model.recommend_all(repeats=False)
        list_seconds = [measure_median_seconds(partial(model.recommend, user)) for user in users[:100]]
        default_lists, batch_seconds = time_call(model.recommend_all)
        rows.append(
            {
                "ordinary lists": name,
                "nDCG@10 without repeats": compute_ndcg(lists, test_pairs),
                "new items, without repeats": f"{lists.select(is_new.mean()).item():.1%}",
                "new items, by default": f"{default_lists.select(is_new.mean()).item():.1%}",
                "one list (ms)": f"{1000 * np.median(list_seconds):.2f}",
                "all lists (s)": f"{batch_seconds:.2f}",
            }
        )
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
