"""Every user's top-N list, from Ray workers that each hold a copy of the model."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from palate.arguments.scorers import select_scorer
from palate.models.fitted import FittedModel
from palate.models.scorer import TopNBlock
from palate.parameters import RankingOption
from palate.ranking.controls import ListControls
from palate.ranking.filters import ItemFilter
from palate.ranking.top_n import TopNRanker
from palate.serialization.model_file import read_model, write_model
from palate.utils.arrays import Array, IndexArray
from palate.utils.parallel import make_batch_slices
from palate.utils.progress import track_progress
from palate.utils.ray_map import map_on_cluster

# A task prepares the scorer's tables again, so tasks are large. Their results are held in memory.
_TARGET_TASK_COUNT = 64
_MIN_USERS_PER_TASK = 4096
_MAX_OUTPUT_ROWS_PER_TASK = 1 << 22


def iter_top_n_on_cluster(
    model: FittedModel,
    by: RankingOption | None,
    worst: bool,
    controls: ListControls,
    user_indices: IndexArray,
    n: int,
    item_filter: ItemFilter,
    address: str,
    max_cpu_count: int | None,
) -> Iterator[TopNBlock]:
    """Yield the rows of `TopNRanker.iter_top_n`. The model travels once per node, in its file format."""
    with tempfile.TemporaryDirectory(prefix="palate-") as directory:
        write_model(model, Path(directory, "model"))
        model_bytes = np.fromfile(Path(directory, "model"), np.uint8)
    task_size = max(len(user_indices) // _TARGET_TASK_COUNT + 1, _MIN_USERS_PER_TASK)
    max_task_size = _MAX_OUTPUT_ROWS_PER_TASK // min(n, len(model.ratings.items)) + 1
    tasks = [
        user_indices[rows] for rows in make_batch_slices(len(user_indices), min(task_size, max_task_size))
    ]
    create_function = partial(_create_list_function, model_bytes, by, worst, controls, n, item_filter)
    with track_progress("Listing", len(user_indices), "users") as advance:
        for blocks, task in zip(
            map_on_cluster(create_function, tasks, address, max_cpu_count), tasks, strict=True
        ):
            advance(len(task))
            yield from blocks


def _create_list_function(
    model_bytes: Array,
    by: RankingOption | None,
    worst: bool,
    controls: ListControls,
    n: int,
    item_filter: ItemFilter,
    thread_count: int,
) -> Callable[[IndexArray], list[TopNBlock]]:
    with tempfile.TemporaryDirectory(prefix="palate-") as directory:
        model_bytes.tofile(Path(directory, "model"))
        model = read_model(Path(directory, "model"))
    capabilities = model.spec.import_family().build_capabilities(model.components, model.ratings)
    ranker = TopNRanker(model.ratings)
    scorer = controls.wrap_scorer(ranker, select_scorer(capabilities, by, worst))
    return lambda user_indices: list(
        ranker.iter_top_n(scorer, user_indices.copy(), n, item_filter, thread_count)
    )
