"""The peer: TorchRec's quantised inference modules, with int8 tables, under our dense model.

TorchRec has no way from raw columns to ids, so it is given those ready, as `KeyedJaggedTensor`s on
the host. It has no side that is looked up once either.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.serving.cases import Case
from trainer.data.batch import Batch
from trainer.ops import fbgemm  # noqa: F401  (it must be imported before TorchRec)

# isort: split
from torchrec import (
    DataType,
    EmbeddingBagConfig,
    EmbeddingConfig,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)
from torchrec.quant import EmbeddingBagCollection
from torchrec.quant.embedding_modules import EmbeddingCollection

BITS = 8
SCALE_BYTES = 4  # of each row: its scale and its offset in fp16


class PeerRequest(NamedTuple):
    """A request as TorchRec takes it."""

    dense: Tensor
    bags: KeyedJaggedTensor
    sequences: KeyedJaggedTensor | None


class QuantisedPeer:
    """A case's tables at their full size. `dense` takes a flat batch, and returns the logits."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self._case = case
        self._device = device
        features = case.config.features
        self._pooled = [name for name, x in features.items() if not x.is_sequence]
        self._sequences = {name: x.max_length for name, x in features.items() if x.is_sequence}
        self._bags = self._collection(self._pooled, pools=True)
        self._rows = (
            self._collection(list(self._sequences), pools=False) if self._sequences else None
        )
        self.requests = list(map(self._request, case.batches))

    @torch.no_grad()
    def __call__(self, dense: Callable[..., Tensor], request: PeerRequest) -> Tensor:
        """Return the scores [candidates] on the host."""
        pooled = self._bags(request.bags.to(self._device, non_blocking=True))
        in_order = pooled.keys() == self._pooled
        values = pooled.values() if in_order else KeyedTensor.regroup([pooled], [self._pooled])[0]
        padded = []
        lengths = []
        if self._rows and request.sequences:
            found = self._rows(request.sequences.to(self._device, non_blocking=True))
            for name, length in self._sequences.items():
                jagged = found[name].values(), [found[name].offsets()], [length]
                padded.append(torch.ops.fbgemm.jagged_to_padded_dense(*jagged))
                lengths.append(found[name].lengths().long())
        logits = dense(request.dense.to(self._device, non_blocking=True), values, *padded, *lengths)
        return logits[:, 0].cpu().double().sigmoid()

    def _collection(self, names: Sequence[str], pools: bool) -> Any:
        """A table of TorchRec's pools in one way, so each feature gets a table of its own."""
        configs = []
        weights = {}
        for name in names:
            feature = self._case.config.features[name]
            table = self._case.config.tables[feature.table]
            shape = table.rows, table.dim, name, DataType.INT8, [name]
            pooling = PoolingType.MEAN if feature.pooling == "mean" else PoolingType.SUM
            configs.append(
                EmbeddingBagConfig(*shape, pooling=pooling) if pools else EmbeddingConfig(*shape)
            )
            weights[name] = self._quantised(feature.table)
        options = {"table_name_to_quantized_weights": weights, "cache_features_order": True}
        if pools:
            return EmbeddingBagCollection(configs, False, self._device, **options)
        return EmbeddingCollection(configs, self._device, **options)

    def _quantised(self, name: str) -> tuple[Tensor, Tensor]:
        """Return a table as TorchRec's `quantize_state_dict` would. Unread rows stay empty."""
        table = self._case.config.tables[name]
        assert table.rows
        rows = self._case.read_rows(name)
        quantise = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf
        whole = torch.empty(
            table.rows, table.dim + SCALE_BYTES, dtype=torch.uint8, device=self._device
        )
        whole[rows.to(self._device)] = quantise(self._case.values(name, rows), BITS).to(
            self._device
        )
        return whole[:, :-SCALE_BYTES], whole[:, -SCALE_BYTES:]

    def _request(self, batch: Batch) -> PeerRequest:
        order = list(self._case.config.features)

        def held(tensor: Tensor) -> Tensor:
            return tensor.pin_memory() if self._device.type == "cuda" else tensor

        def keyed(names: list[str]) -> KeyedJaggedTensor:
            bags = [batch.bags(order.index(name)) for name in names]
            lengths, ids = (
                held(torch.cat(list(map(torch.tensor, x)))) for x in zip(*bags, strict=True)
            )
            counts = [len(ids) for _, ids in bags]
            return KeyedJaggedTensor(names, ids, lengths=lengths, length_per_key=counts)

        sequences = keyed(list(self._sequences)) if self._sequences else None
        return PeerRequest(held(batch.dense), keyed(self._pooled), sequences)
