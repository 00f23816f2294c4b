"""Fit one of implicit's models to `task.npz` in the working directory, and recommend.

For the peers' environment. The arguments are `als` or `item-knn`, and the hyperparameters as JSON.
"""

import json
import sys
import time
import warnings

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender, TFIDFRecommender
from implicit.utils import ParameterWarning
from scipy import sparse
from threadpoolctl import threadpool_limits

KNN_CLASSES = {"cosine": CosineRecommender, "tfidf": TFIDFRecommender, "bm25": BM25Recommender}


def main(model_name: str, parameters_json: str) -> None:
    warnings.simplefilter("ignore", ParameterWarning)  # The kNN weightings pass COO matrices internally.
    parameters = json.loads(parameters_json)
    task = np.load("task.npz")
    options = {"N": int(task["n"]), "filter_already_liked_items": not task["repeats"]}
    with threadpool_limits(1, "blas"):
        if model_name == "als":
            model = AlternatingLeastSquares(random_state=0, **parameters)
            options["recalculate_user"] = bool(task["has_inputs"])
        else:
            model = KNN_CLASSES[parameters["weighting"]](K=parameters["neighbors"])
        model.fit(sparse.csr_matrix(sparse.load_npz("training.npz")), show_progress=False)
    histories = sparse.csr_matrix(sparse.load_npz("histories.npz"))
    if model_name == "item-knn":
        histories = histories.astype(np.float64)
    # implicit's authors advise one BLAS thread, but no limit may be faster. The lower time is reported.
    blas_thread_limits = (1, None) if task["is_timed"] else (1,)
    durations = []
    for thread_limit in blas_thread_limits:
        with threadpool_limits(thread_limit, "blas"):
            start_time = time.perf_counter()
            items, scores = model.recommend(task["query_users"], histories, **options)
            durations.append(time.perf_counter() - start_time)
    if model_name == "item-knn":
        items[scores <= 0] = -1  # It filters an item by setting its score to zero.
    np.savez("recommendations.npz", items=items, seconds=min(durations))


if __name__ == "__main__":
    main(*sys.argv[1:])
