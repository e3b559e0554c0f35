"""The peer's HSTU: a TorchRec table under plain PyTorch layers, with padded attention.

Only the attention is padded. The linear layers and the loss work on the real tokens.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.ops import fbgemm  # noqa: F401

# isort: split
from torchrec import DataType, EmbeddingCollection, EmbeddingConfig, JaggedTensor

from benchmarks.stock.models import META, StockBatch
from trainer.config import Config
from trainer.data.batch import Batch
from trainer.models.built_in.hstu import NORM_EPS
from trainer.ops.attention import DISTANCES, GAPS

ITEM = "item"  # the name of the table, and of the feature with the labels and the negatives
HISTORY = "history"


@dataclass
class HistoryBatch(StockBatch):
    """A batch whose rows are the samples and then the negatives. `labels` has each one's log q."""

    times: Tensor  # [tokens]

    @classmethod
    def of(cls, config: Config, batch: Batch) -> Self:
        times = torch.tensor(batch.bags(len(config.features))[1], dtype=torch.int64)
        times = times.pin_memory() if batch.buffer.is_pinned() else times
        return cls(**vars(StockBatch.of(config, batch)), times=times)

    def to(self, device: torch.device, non_blocking: bool = False) -> "HistoryBatch":
        moved = vars(super().to(device, non_blocking))
        return HistoryBatch(**moved, times=self.times.to(device, non_blocking=non_blocking))


class _Head(nn.Module):
    """Computes the loss with the weights of Shardline's model, `ours`, and none of its code."""

    def __init__(self, config: Config, ours: Any, bf16: bool) -> None:
        super().__init__()
        self.ours = ours
        self._samples = config.train.batch_size
        self._max_length = config.features[HISTORY].max_length or 0
        self._bf16 = bf16

    def forward(self, batch: list[Tensor]) -> Tensor:
        """Return the loss, summed over each sample's positions and averaged over the samples."""
        history, history_ids, times, lengths, items, item_ids, log_q = batch
        count = self._samples
        ends = lengths[:count].cumsum(0)
        tokens = torch.arange(history.shape[0], device=history.device)
        samples = torch.bucketize(tokens, ends, right=True)
        positions = tokens - (ends - lengths[:count])[samples]
        with torch.autocast(history.device.type, torch.bfloat16, self._bf16):
            outputs = self._encode(
                history, times, positions, samples * self._max_length + positions
            )
            before = outputs.roll(1, 0).where(positions[:, None] > 0, self.ours.start)
            queries = torch.cat([outputs[ends - 1], before])
            own = (queries * torch.cat([items[:count], history])).sum(dim=1, keepdim=True)
            is_hit = torch.cat([item_ids[:count], history_ids])[:, None] == item_ids
            others = (queries @ items.T - log_q).masked_fill(is_hit, -torch.inf)
            losses = torch.logaddexp(own, others.logsumexp(dim=1, keepdim=True)) - own
        return losses.sum() / count

    def _encode(self, history: Tensor, times: Tensor, positions: Tensor, cells: Tensor) -> Tensor:
        """`cells` [tokens] are the tokens' places in the padded batch."""
        encoder = self.ours.encoder
        shape = self._samples, self._max_length

        def padded(x: Tensor) -> Tensor:
            blank = x.new_zeros(shape[0] * shape[1], *x.shape[1:])
            return blank.index_copy(0, cells, x).unflatten(0, shape)

        places = torch.arange(self._max_length, device=history.device)
        distances = DISTANCES.of(places[:, None] - places).byte()
        times = padded(times)
        gaps = GAPS.of(times[:, None, :, None] - times[:, None, None]).byte()
        x = encoder.scale * history + F.embedding(positions, encoder.positions)
        for block in encoder.blocks:
            u, *parts = F.silu(block.uvqk(_normed(x))).chunk(4, dim=1)
            v, q, k = (padded(y).unflatten(2, (block.heads, -1)).transpose(1, 2) for y in parts)
            bias = _looked_up(block.position_bias, distances) + _looked_up(block.time_bias, gaps)
            weights = F.silu(q @ k.mT * q.shape[3] ** -0.5 + bias).tril() / self._max_length
            attended = (weights @ v).transpose(1, 2).flatten(2).flatten(0, 1)[cells]
            x = x + block.out(u * _normed(attended))
        outputs: Tensor = encoder.norm(x)
        return outputs


def _normed(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[1:], eps=NORM_EPS)


def _looked_up(bias: Tensor, buckets: Tensor) -> Tensor:
    """Each row has a copy of the bias, or all of the gradient's atomics would queue for one."""
    return bias.expand(*buckets.shape[:-1], -1).gather(-1, buckets.long())


@torch.fx.wrap  # a compiled module cannot be traced
def _loss(head: nn.Module, rows: dict[str, JaggedTensor], batch: HistoryBatch) -> Tensor:
    assert batch.unpooled
    ids = batch.unpooled.to_dict()
    # The compiler would guard on the tensors that these are views of.
    of_tokens = [x.clone() for x in (rows[HISTORY].values(), ids[HISTORY].values(), batch.times)]
    of_rows = ids[HISTORY].lengths(), rows[ITEM].values(), ids[ITEM].values(), batch.labels
    for tensor in of_tokens:
        torch._dynamo.mark_dynamic(tensor, 0)
    loss: Tensor = head([*of_tokens, *(x.clone() for x in of_rows)])
    return loss


class StockHstu(nn.Module):
    """Next-item prediction from one table. No history may be empty, and no batch short."""

    def __init__(self, config: Config, ours: nn.Module, bf16: bool) -> None:
        super().__init__()
        table = config.tables[ITEM]
        data_type = DataType(table.precision.upper())
        tables = [EmbeddingConfig(table.rows, table.dim, ITEM, data_type, list(config.features))]
        self.unpooled = EmbeddingCollection(tables, META)
        self.head = _Head(config, ours, bf16)

    def forward(self, batch: HistoryBatch) -> tuple[Tensor, Tensor]:
        loss = _loss(self.head, self.unpooled(batch.unpooled), batch)
        return loss, loss.detach().clone()
