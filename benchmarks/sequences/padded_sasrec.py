"""SASRec as it is usually written: plain PyTorch, on sequences that are padded to one length.

It follows the recipe of a Shardline config, and shares no model, loss or metric with Shardline.
All of its data waits on the device.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.config import Config
from trainer.models.config import SasRecConfig

PADDING = -1
INIT_STD = 0.02
EVALUATED_ROWS = 1024
CUTOFF = 10
DENSE_OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


class Split(NamedTuple):
    """Items are numbered from 0."""

    sequences: Tensor  # [rows, max_length + 1]: the history's latest items, the label, and padding
    lengths: Tensor  # [rows], of those histories
    seen: Tensor  # [rows, items], bool


class Block(nn.Module):
    """A pre-norm transformer layer."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class SasRec(nn.Module):
    """Maps histories [batch, length] to the query [batch, length + 1, width] before each place."""

    def __init__(self, shape: SasRecConfig, items: nn.Embedding, max_length: int) -> None:
        super().__init__()
        width = items.embedding_dim
        self.items = items
        self.positions = nn.Parameter(INIT_STD * torch.randn(max_length, width))
        self.start = nn.Parameter(INIT_STD * torch.randn(width))
        blocks = [Block(width, shape.heads, shape.dropout) for _ in range(shape.layers)]
        self.layers = nn.Sequential(nn.Dropout(shape.dropout), *blocks, nn.LayerNorm(width))

    def forward(self, histories: Tensor) -> Tensor:
        rows = self.items(histories.clamp(min=0))
        outputs = self.layers(rows * rows.shape[2] ** 0.5 + self.positions)
        return torch.cat([self.start.expand(len(outputs), 1, -1), outputs], dim=1)


def unsupported(config: Config) -> str | None:
    """Return what this peer would need in order to follow the config, or None if it can."""
    retrieval = config.retrieval
    if not (retrieval and isinstance(config.model, SasRecConfig) and len(config.tables) == 1):
        return "sasrec over one table"
    (table,) = config.tables.values()
    needs = {
        "no feature but the item and its history": len(config.features) == 2
        and not (config.data.dense or config.data.sample_weight),
        "a model as wide as its table": config.model.width in (None, table.dim),
        "one Parquet file each for train, valid and the items": all(
            len(files) == 1 and files[0].endswith(".parquet")
            for files in (config.data.train, config.data.valid, retrieval.task.items)
        ),
        "rowwise_adagrad or adam for the table": config.optimizer.sparse.name
        in ("rowwise_adagrad", "adam"),
        "adam or adamw for the model": config.optimizer.dense.name in DENSE_OPTIMIZERS,
        f"{CUTOFF} among the task's `top`": CUTOFF in retrieval.task.top,
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


class PaddedTrainer:
    """Trains that model, either eagerly in fp32, or compiled and in bf16."""

    def __init__(self, config: Config, device: torch.device, is_compiled: bool) -> None:
        assert isinstance(config.model, SasRecConfig) and config.retrieval
        torch.manual_seed(config.run.seed)
        self._config = config
        self._retrieval = config.retrieval
        self._device = device
        self._in_bf16 = is_compiled
        self._history = config.features[str(config.retrieval.history)]
        ids = pq.read_table(config.retrieval.task.items[0])[config.retrieval.label]
        self._ids = np.unique(ids.to_numpy())
        self._train = self._read(config.data.train[0])
        self._valid = self._read(config.data.valid[0])
        labels = self._train.sequences.gather(1, self._train.lengths[:, None])[:, 0]
        self._label_shares = labels.bincount(minlength=len(self._ids)) / len(labels)

        (table,) = config.tables.values()
        items = nn.Embedding(len(self._ids), table.dim)
        nn.init.uniform_(items.weight, -table.init_scale, table.init_scale)
        self._model = SasRec(config.model, items, self._history.max_length or 0).to(device)
        self._dense = [x for x in self._model.parameters() if x is not items.weight]
        dense = config.optimizer.dense
        sparse = config.embedding_spec.optimizer_of(next(iter(config.tables)))
        self._optimizer = DENSE_OPTIMIZERS[dense.name](
            self._dense, dense.lr, dense.betas, dense.eps, dense.decay, fused=True
        )
        self._squares = torch.zeros(len(self._ids), 1, device=device)  # of row-wise Adagrad
        self._adam = torch.optim.Adam([items.weight], 0, sparse.betas, sparse.eps, fused=True)
        run_steps = config.train.epochs * -(-len(labels) // config.train.batch_size)
        self._rates = zip(dense.rates(0, run_steps), sparse.rates(0, run_steps), strict=True)
        self._batches: list[Tensor] = []  # the rows of each that the epoch has left
        self._loss: Callable[..., Tensor] = self._eager_loss
        if is_compiled:
            self._loss = torch.compile(self._eager_loss, dynamic=False)

    def train(self, steps: int) -> None:
        self._model.train()
        for _ in range(steps):
            if not self._batches:
                order = torch.randperm(len(self._train.lengths), device=self._device)
                self._batches = list(order.split(self._config.train.batch_size))
            rows = self._batches.pop(0)
            sequences = self._train.sequences[rows]
            self._model.zero_grad()
            self._loss(sequences, *self._negatives(sequences, self._train.lengths[rows])).backward()
            self._update(*next(self._rates))

    @torch.no_grad()
    def validate(self) -> float:
        """Return NDCG@10 over all items, less those that a user has seen."""
        self._model.eval()
        gains = []
        pieces = (x.split(EVALUATED_ROWS) for x in self._valid)
        for sequences, lengths, seen in zip(*pieces, strict=True):
            rows = torch.arange(len(lengths), device=self._device)
            queries, items = self._vectors(self._model(sequences[:, :-1])[rows, lengths])
            top = (queries @ items.T).masked_fill(seen, -torch.inf).topk(CUTOFF).indices
            places = torch.arange(CUTOFF, device=self._device)
            gains.append(((top == sequences[rows, lengths, None]) / (places + 2).log2()).sum(1))
        return float(torch.cat(gains).mean())

    def _read(self, path: str) -> Split:
        table = pq.read_table(path)
        histories = table[self._history.column_or(str(self._retrieval.history))].to_pylist()
        labels = self._ids.searchsorted(table[self._retrieval.label].to_numpy())
        length = self._history.max_length or 0
        sequences = np.full((len(table), length + 1), PADDING)
        seen = np.zeros((len(table), len(self._ids)), bool)
        for row, (ids, label) in enumerate(zip(histories, labels, strict=True)):
            history = self._ids.searchsorted(ids)
            seen[row, history] = True
            sequences[row, : min(len(history), length) + 1] = *history[-length:], label
        arrays = sequences, (sequences != PADDING).sum(axis=1) - 1, seen
        return Split(*(torch.from_numpy(x).to(self._device) for x in arrays))

    def _negatives(self, sequences: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        """Return the step's negatives and their log q, or nothing for the full softmax."""
        task = self._retrieval.task
        items = len(self._ids)
        if task.negatives >= items:
            return ()
        negatives = torch.randperm(items, device=self._device)[: task.negatives]
        if task.in_batch:
            negatives = torch.cat([sequences.gather(1, lengths[:, None])[:, 0], negatives])
        as_label = task.in_batch * len(sequences) * self._label_shares[negatives]
        return negatives, task.logq * (task.negatives / items + as_label).log()

    def _vectors(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Return the queries and all items, so that their products are the scores."""
        items = self._model.items.weight
        if temperature := self._retrieval.task.temperature:
            return F.normalize(queries, dim=1) / temperature, F.normalize(items, dim=1)
        return queries, items

    def _eager_loss(self, sequences: Tensor, *sampled: Tensor) -> Tensor:
        targets = sequences.flatten()
        with torch.autocast(self._device.type, torch.bfloat16, self._in_bf16):
            queries, items = self._vectors(self._model(sequences[:, :-1]).flatten(0, 1))
            if sampled:
                negatives, log_q = sampled
                own = (queries * F.embedding(targets.clamp(min=0), items)).sum(dim=1, keepdim=True)
                others = queries @ items[negatives].T - log_q
                others = others.masked_fill(targets[:, None] == negatives, -torch.inf)
                scores = torch.cat([own, others], dim=1)
                targets = targets.clamp(max=0)
            else:
                scores = queries @ items.T
            loss = F.cross_entropy(scores, targets, ignore_index=PADDING, reduction="sum")
        return loss / self._config.train.batch_size

    @torch.no_grad()
    def _update(self, dense_rate: float, sparse_rate: float) -> None:
        if norm := self._config.optimizer.dense.clip_norm:
            nn.utils.clip_grad_norm_(self._dense, norm)
        self._optimizer.param_groups[0]["lr"] = dense_rate
        self._optimizer.step()
        sparse = self._config.optimizer.sparse
        if sparse.name == "adam":
            self._adam.param_groups[0]["lr"] = sparse_rate
            self._adam.step()
            return
        table = self._model.items.weight
        assert table.grad is not None
        self._squares += table.grad.square().mean(dim=1, keepdim=True)
        table.addcdiv_(table.grad, self._squares.sqrt() + sparse.eps, value=-sparse_rate)
