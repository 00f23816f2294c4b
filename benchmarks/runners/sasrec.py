"""SASRec with full cross-entropy, on one CPU thread. Runs in an environment with PyTorch and NumPy.

    micromamba create -y -p benchmarks/.peers/torch -c conda-forge "pytorch=2.14.1=cpu*" numpy
    benchmarks/.peers/torch/bin/python benchmarks/runners/sasrec.py events.csv lists.csv

EVENTS has the columns `user,item,position`. Each user's last event is the test event, and is discarded.
The second last is the target for early stopping, and an input for the lists. The others train the model.
LISTS gets the best epoch's `user,rank,item`, and a JSON file beside it gets the epochs and CPU seconds.

The defaults are those of Klenitskiy and Vasilev (2023) for MovieLens 1M. For Amazon's sparse sets,
Kang and McAuley (2018) use `--max-length 50 --dropout 0.5`.
"""

import argparse
import csv
import json
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

EMBEDDING_SIZE = 64
BLOCK_COUNT = 2
BATCH_SIZE = 128
LEARNING_RATE = 1e-3
INITIAL_WEIGHT_STD = 0.02
EARLY_STOPPING_EPOCHS = 10
MAX_VALIDATION_USERS = 10_000
TOP_N = 10
# A batch is encoded in groups of similar length, which avoids most padding and keeps the same gradient.
LENGTH_GROUP_SIZE = 32
# The logits of this many rows stay in the CPU cache.
LOGIT_CHUNK_ROWS = 256


class AttentionBlock(nn.Module):
    """Single-head causal self-attention and a feed-forward layer, normalized as in the authors' code."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.attention_norm = nn.LayerNorm(EMBEDDING_SIZE, eps=1e-8)
        self.query = nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE)
        self.key_value = nn.Linear(EMBEDDING_SIZE, 2 * EMBEDDING_SIZE)
        self.output = nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE)
        self.feed_forward_norm = nn.LayerNorm(EMBEDDING_SIZE, eps=1e-8)
        self.feed_forward = nn.Sequential(
            nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE),
            nn.Dropout(dropout),
        )

    def forward(self, states: Tensor) -> Tensor:
        keys, values = self.key_value(states).chunk(2, dim=-1)
        states = self.attention_norm(states)
        attended = functional.scaled_dot_product_attention(
            self.query(states), keys, values, dropout_p=self.dropout if self.training else 0, is_causal=True
        )
        states = self.feed_forward_norm(states + self.output(attended))
        return states + self.feed_forward(states)


class SASRec(nn.Module):
    def __init__(self, item_count: int, max_length: int, dropout: float) -> None:
        super().__init__()
        self.max_length = max_length
        self.item_embeddings = nn.Embedding(item_count, EMBEDDING_SIZE)
        self.position_embeddings = nn.Embedding(max_length, EMBEDDING_SIZE)
        self.layers = nn.Sequential(
            nn.Dropout(dropout),
            *(AttentionBlock(dropout) for _ in range(BLOCK_COUNT)),
            nn.LayerNorm(EMBEDDING_SIZE, eps=1e-8),
        )
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=INITIAL_WEIGHT_STD)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, sequences: Sequence[Tensor]) -> Tensor:
        """Return the state after every event, shape (event_count, EMBEDDING_SIZE). Sort by length first."""
        states = []
        for group in batched(sequences, LENGTH_GROUP_SIZE, strict=False):
            # The padding follows the events, so the causal mask hides it.
            item_indices = pad_sequence(list(group), batch_first=True, padding_value=-1)
            inputs = self.item_embeddings(item_indices.clamp(min=0)) * math.sqrt(EMBEDDING_SIZE)
            inputs = inputs + self.position_embeddings.weight[: item_indices.shape[1]]
            states.append(self.layers(inputs)[item_indices >= 0])
        return torch.cat(states)


def read_histories(path: Path) -> tuple[list[str], list[str], list[Tensor]]:
    """Return the user ids, the item ids, and each user's item indices without the test event."""
    events_by_user = defaultdict(list)
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            events_by_user[row["user"]].append((int(row["position"]), row["item"]))
    index_by_item: dict[str, int] = {}
    histories = {}
    for user_id, events in events_by_user.items():
        events.sort(key=lambda event: event[0])
        item_indices = [index_by_item.setdefault(item_id, len(index_by_item)) for _, item_id in events[:-1]]
        if item_indices:
            histories[user_id] = torch.tensor(item_indices)
    return list(histories), list(index_by_item), list(histories.values())


@torch.no_grad()
def compute_loss_gradients(states: Tensor, embeddings: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the mean cross-entropy over all items, for `states` and for `embeddings`."""
    state_gradients = []
    embedding_gradient = torch.zeros_like(embeddings)
    logit_buffer = torch.empty(LOGIT_CHUNK_ROWS, len(embeddings))
    for chunk_states, chunk_targets in zip(
        states.split(LOGIT_CHUNK_ROWS), targets.split(LOGIT_CHUNK_ROWS), strict=True
    ):
        residuals = torch.mm(chunk_states, embeddings.T, out=logit_buffer[: len(chunk_states)])
        torch.softmax(residuals, dim=1, out=residuals)
        residuals[torch.arange(len(residuals)), chunk_targets] -= 1
        state_gradients.append(residuals @ embeddings)
        embedding_gradient.addmm_(residuals.T, chunk_states)
    return torch.cat(state_gradients) / len(targets), embedding_gradient / len(targets)


def train_epoch(model: SASRec, optimizer: torch.optim.Optimizer, sequences: list[Tensor]) -> None:
    model.train()
    embeddings = model.item_embeddings.weight
    for batch_indices in torch.randperm(len(sequences)).split(BATCH_SIZE):
        batch = sorted((sequences[index][-model.max_length - 1 :] for index in batch_indices), key=len)
        states = model([sequence[:-1] for sequence in batch])
        targets = torch.cat([sequence[1:] for sequence in batch])
        optimizer.zero_grad()
        state_gradient, embeddings.grad = compute_loss_gradients(states, embeddings, targets)
        states.backward(state_gradient)
        optimizer.step()


@torch.no_grad()
def score_unseen_items(model: SASRec, histories: list[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
    """Yield indices into `histories`, and their scores for all items. Seen items score minus infinity."""
    model.eval()
    order = sorted(range(len(histories)), key=lambda index: len(histories[index]))
    for indices in batched(order, LOGIT_CHUNK_ROWS, strict=False):
        batch = [histories[index] for index in indices]
        inputs = [history[-model.max_length :] for history in batch]
        last_rows = torch.tensor([len(sequence) for sequence in inputs]).cumsum(0) - 1
        scores = model(inputs)[last_rows] @ model.item_embeddings.weight.T
        rows = torch.repeat_interleave(torch.tensor([len(history) for history in batch]))
        scores[rows, torch.cat(batch)] = -math.inf
        yield list(indices), scores


def compute_validation_ndcg(model: SASRec, histories: list[Tensor]) -> float:
    """Return nDCG@TOP_N for the last event of each history."""
    targets = torch.stack([history[-1] for history in histories])
    total_gain = 0.0
    for indices, scores in score_unseen_items(model, [history[:-1] for history in histories]):
        target_scores = scores.gather(1, targets[indices, None])
        ranks = np.count_nonzero(scores.numpy() >= target_scores.numpy(), axis=1)
        total_gain += float((1 / np.log2(ranks[ranks <= TOP_N] + 1)).sum())
    return total_gain / len(histories)


def write_lists(
    path: Path, model: SASRec, user_ids: list[str], item_ids: list[str], histories: list[Tensor]
) -> None:
    temporary_path = path.with_suffix(".tmp")
    with temporary_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["user", "rank", "item"])
        for indices, scores in score_unseen_items(model, histories):
            for index, top_items in zip(indices, scores.topk(TOP_N).indices.tolist(), strict=True):
                writer.writerows(
                    (user_ids[index], rank, item_ids[item]) for rank, item in enumerate(top_items, start=1)
                )
    temporary_path.replace(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("events", metavar="EVENTS", type=Path)
    parser.add_argument("lists", metavar="LISTS", type=Path)
    parser.add_argument("--max-length", type=int, default=200, help="the latest events that the model reads")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--max-epochs", type=int, default=100)
    parser.add_argument(
        "--max-seconds", type=float, default=math.inf, help="start no epoch after this much CPU time"
    )
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(arguments.seed)
    user_ids, item_ids, histories = read_histories(arguments.events)
    training_sequences = [history[:-1] for history in histories if len(history) > 2]
    shuffled_histories = [histories[index] for index in torch.randperm(len(histories))]
    validation_histories = [history for history in shuffled_histories if len(history) > 1]
    validation_histories = validation_histories[:MAX_VALIDATION_USERS]
    model = SASRec(len(item_ids), arguments.max_length, arguments.dropout)
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True)

    best_ndcg = -math.inf
    best_epoch = 0
    cpu_seconds = 0.0  # Training and validation, without reading the events or writing the lists.
    for epoch in range(1, arguments.max_epochs + 1):
        start_time = time.process_time()
        train_epoch(model, optimizer, training_sequences)
        ndcg = compute_validation_ndcg(model, validation_histories)
        cpu_seconds += time.process_time() - start_time
        print(f"Epoch {epoch}: validation nDCG {ndcg:.4f} after {cpu_seconds:.0f} CPU seconds", flush=True)
        if ndcg > best_ndcg:
            best_ndcg = ndcg
            best_epoch = epoch
            write_lists(arguments.lists, model, user_ids, item_ids, histories)
        stop_conditions = {
            "early stopping": epoch - best_epoch >= EARLY_STOPPING_EPOCHS,
            "max_epochs": epoch == arguments.max_epochs,
            "max_seconds": time.process_time() >= arguments.max_seconds,
        }
        stop_reason = next((reason for reason, is_met in stop_conditions.items() if is_met), None)
        summary = {
            "cpu_seconds": round(cpu_seconds, 1),
            "epochs": epoch,
            "best_epoch": best_epoch,
            "validation_ndcg": round(best_ndcg, 4),
            "stopped_by": stop_reason or "unfinished",
            "max_length": arguments.max_length,
            "dropout": arguments.dropout,
        }
        arguments.lists.with_suffix(".json").write_text(json.dumps(summary), encoding="utf-8")
        if stop_reason:
            break


if __name__ == "__main__":
    main()
