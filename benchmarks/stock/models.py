"""The peer's models: TorchRec's collections of tables under a dense head with our weights.

The head is a separate module, so that it can be compiled as a whole. TorchRec's pipelines trace the
rest with torch.fx. A model returns its loss, or in evaluation its logits, and a copy of that.
"""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.ops import fbgemm

# isort: split
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
)
from torchrec.models.dlrm import DenseArch, OverArch
from torchrec.modules.crossnet import LowRankCrossNet
from torchrec.streamable import Pipelineable

from trainer.config import Config
from trainer.data.batch import Batch
from trainer.models.build import shapes_of
from trainer.models.config import DcnV2Config
from trainer.ops.gather import length_mask

META = torch.device("meta")


@dataclass
class StockBatch(Pipelineable):
    """A batch in TorchRec's types. Each collection gets only its own ids, so it picks none out."""

    dense: Tensor  # [batch, dense width]
    labels: Tensor  # [batch]
    bags: KeyedJaggedTensor  # the ids of pooled tables
    unpooled: KeyedJaggedTensor | None  # the ids of the others

    @classmethod
    def of(cls, config: Config, batch: Batch) -> Self:
        """Convert one of Shardline's batches. If that is pinned, so is this."""
        names = list(config.features)
        ids = batch.ids.split(batch.counts.tolist())
        is_unpooled = [f.table in config.input_schema.unpooled for f in config.features.values()]

        def keyed(unpooled: bool) -> KeyedJaggedTensor | None:
            features = [n for n in range(len(names)) if is_unpooled[n] == unpooled]
            if not features:
                return None
            values = torch.cat([ids[n] for n in features])
            lengths = batch.lengths[features].flatten()
            if batch.buffer.is_pinned():
                values = values.pin_memory()
                lengths = lengths.pin_memory()
            keys = [names[n] for n in features]
            # Given the counts on the host, TorchRec need not wait for the GPU to learn them.
            counts = batch.counts[features].tolist()
            return KeyedJaggedTensor(keys, values, lengths=lengths, length_per_key=counts)

        return cls(batch.dense, batch.labels[:, 0], keyed(unpooled=False), keyed(unpooled=True))

    def to(self, device: torch.device, non_blocking: bool = False) -> "StockBatch":
        """The ids cross the bus in as few bits as Shardline's, and are widened beyond it."""

        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=non_blocking)

        def widened(ids: KeyedJaggedTensor | None) -> KeyedJaggedTensor | None:
            if ids is None:
                return None
            values = moved(ids.values()).long()
            lengths = moved(ids.lengths())
            counts = ids.length_per_key()
            return KeyedJaggedTensor(ids.keys(), values, lengths=lengths, length_per_key=counts)

        return StockBatch(
            moved(self.dense), moved(self.labels), widened(self.bags), widened(self.unpooled)
        )

    def record_stream(self, stream: torch.Stream) -> None:
        for part in vars(self).values():
            if part is not None:
                part.record_stream(stream)


def _table_configs(config: Config, unpooled: bool) -> list[Any]:
    """Return TorchRec's configs of the pooled tables, or of the unpooled ones."""
    kind = EmbeddingConfig if unpooled else EmbeddingBagConfig
    return [
        kind(
            table.rows,
            table.dim,
            name,
            data_type=DataType[table.precision.upper()],
            feature_names=[n for n, f in config.features.items() if f.table == name],
        )
        for name, table in config.tables.items()
        if (name in config.input_schema.unpooled) == unpooled
    ]


def _side_by_side(pooled: KeyedTensor, names: list[str]) -> Tensor:
    """Return the named features' embeddings in that order, as [batch, the sum of their dims]."""
    in_order = list(pooled.keys()) == names
    return pooled.values() if in_order else KeyedTensor.regroup([pooled], [names])[0]


def _loss_or_logits(head: nn.Module, logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean loss in training, and otherwise the logits [batch, 1]."""
    if not head.training:
        return logits
    return F.binary_cross_entropy_with_logits(logits.squeeze(1), labels)


class _DcnHead(nn.Module):
    """The modules of TorchRec's DLRM_DCN, which itself needs a bottom as wide as the tables."""

    def __init__(self, config: Config, ours: nn.Module, bf16: bool) -> None:
        super().__init__()
        shape = config.model
        assert isinstance(shape, DcnV2Config)
        width = shape.bottom[-1] + shapes_of(config.model_spec).pooled
        self.bottom = DenseArch(config.data.dense_width, shape.bottom)
        self.cross = LowRankCrossNet(width, shape.cross_layers, shape.cross_rank)
        self.top = OverArch(width, [*shape.top, 1])
        self._bf16 = bf16
        # Copy Shardline's weights, in the order in which its model has them.
        net = self.cross
        cross = zip(net.V_kernels, net.W_kernels, net.bias, strict=True)
        targets = [*self.bottom.parameters(), *itertools.chain(*cross), *self.top.parameters()]
        for target, source in zip(targets, ours.parameters(), strict=True):
            target.data.copy_(source)

    def forward(self, dense: Tensor, embeddings: Tensor, labels: Tensor) -> Tensor:
        """`embeddings` is [batch, the sum of the features' dims]."""
        with torch.autocast(dense.device.type, torch.bfloat16, self._bf16):
            logits = self.top(self.cross(torch.cat([self.bottom(dense), embeddings], dim=1)))
        return _loss_or_logits(self, logits.float(), labels)


@torch.fx.wrap  # a compiled module cannot be traced
def _dcn_loss(head: nn.Module, names: list[str], pooled: KeyedTensor, batch: StockBatch) -> Tensor:
    return head(batch.dense, _side_by_side(pooled, names), batch.labels)


class StockDcn(nn.Module):
    """DLRM-DCNv2. `ours` is Shardline's dense model, whose weights it starts from."""

    def __init__(self, config: Config, ours: nn.Module, bf16: bool) -> None:
        super().__init__()
        self.bags = EmbeddingBagCollection(_table_configs(config, unpooled=False), device=META)
        self.head = _DcnHead(config, ours, bf16)
        self.remap: nn.Module | None = None  # turns raw ids into rows
        self._names = list(config.features)

    def forward(self, batch: StockBatch) -> tuple[Tensor, Tensor]:
        rows = self.remap(batch.bags) if self.remap else batch.bags
        loss = _dcn_loss(self.head, self._names, self.bags(rows), batch)
        return loss, loss.detach().clone()  # a graph's next replay overwrites its outputs


class _DinHead(nn.Module):
    """TorchRec has no DIN, so this is Shardline's weights on a padded history."""

    def __init__(self, ours: Any, bf16: bool) -> None:
        super().__init__()
        self.din = ours
        self._bf16 = bf16

    def forward(self, batch: list[Tensor]) -> Tensor:
        """`item` is [batch, dim], and `history` is [batch, max_length, dim]."""
        dense, labels, bags, item, history, lengths = batch
        dtype = torch.bfloat16 if self._bf16 else torch.float32
        with torch.autocast(dense.device.type, torch.bfloat16, self._bf16):
            pooled = torch.cat([bags, item], dim=1).to(dtype)
            interest = self._interest(history.to(dtype), lengths, item.to(dtype))
            logits = self.din.top(torch.cat([self.din.bottom(dense), pooled, interest], dim=1))
        return _loss_or_logits(self, logits, labels)

    def _interest(self, history: Tensor, lengths: Tensor, item: Tensor) -> Tensor:
        (unit,) = self.din.interests
        # The first layer is folded into one matrix for each sample, [batch, dim, attention[0]],
        # which spares building [q, k, q * k], three times the size of the history.
        item_weight, history_weight, product_weight = unit.first.weight.T.chunk(3)
        matrices = history_weight + item[:, :, None] * product_weight
        first = history @ matrices + F.linear(item, item_weight.T, unit.first.bias)[:, None]
        hidden = unit.hidden(first.relu())
        # As a matrix product of one column, the last layer would not fuse with its neighbours.
        scores = (hidden * unit.last.weight.to(hidden.dtype)).sum(dim=2, keepdim=True)
        if unit.softmax:
            padding = ~length_mask(lengths, history.shape[1])[:, :, None]
            scores = scores.masked_fill(padding, torch.finfo(scores.dtype).min).softmax(dim=1)
        else:
            scores = scores + unit.last.bias
        return (scores.to(history.dtype) * history).sum(dim=1)  # the padding is zeros


@torch.fx.wrap
def _din_loss(
    head: nn.Module,
    names: list[str],
    max_length: int,
    pooled: KeyedTensor,
    rows: dict[str, JaggedTensor],
    batch: StockBatch,
) -> Tensor:
    *others, item, history = names
    jagged = rows[history]
    padded = fbgemm.ops.jagged_to_padded_dense(jagged.values(), [jagged.offsets()], [max_length])
    bags = _side_by_side(pooled, others)
    return head([batch.dense, batch.labels, bags, rows[item].values(), padded, jagged.lengths()])


class StockDin(nn.Module):
    """DIN. The config's last two features must be the candidate, a single id, and the history."""

    def __init__(self, config: Config, ours: nn.Module, bf16: bool) -> None:
        super().__init__()
        self.bags = EmbeddingBagCollection(_table_configs(config, unpooled=False), device=META)
        self.unpooled = EmbeddingCollection(_table_configs(config, unpooled=True), META)
        self.head = _DinHead(ours, bf16)
        self._names = list(config.features)
        self._max_length = config.features[self._names[-1]].max_length or 0

    def forward(self, batch: StockBatch) -> tuple[Tensor, Tensor]:
        pooled = self.bags(batch.bags)
        rows = self.unpooled(batch.unpooled)
        loss = _din_loss(self.head, self._names, self._max_length, pooled, rows, batch)
        return loss, loss.detach().clone()
