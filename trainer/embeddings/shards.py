"""The shards that this worker alone holds."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from trainer.embeddings.config import SparseOptimizerConfig
from trainer.embeddings.jagged import offsets_of
from trainer.embeddings.kernel import Bags, Kernel, detach_tape, family
from trainer.embeddings.layout import Lookup
from trainer.embeddings.plan import Shard


class Shards:
    """One kernel serves them all, unless their widths call for several. There may be none."""

    def __init__(
        self,
        lookups: list[Lookup],
        optimizer: SparseOptimizerConfig,
        samples: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._kernels: list[Kernel] = []
        self._shards: list[list[Shard]] = []
        self._lookups: list[int] = []
        self._nothing = torch.empty(samples, 0, device=device, dtype=dtype)
        for _, group in groupby(lookups, lambda x: family(optimizer, x.shard)):
            used = [lookup.shard for lookup in group]
            shards = list(dict.fromkeys(used))
            shapes = [(len(shard.rows), len(shard.columns)) for shard in shards]
            features = list(map(shards.index, used))
            self._kernels.append(Kernel(shapes, features, optimizer, device, dtype))
            self._shards.append(shards)
            self._lookups.append(len(used))

    def bags(self, lengths: Tensor, ids: Tensor, counts: Tensor) -> list[Bags]:
        """Cut the ids of all lookups into each kernel's input."""
        if len(self._kernels) <= 1:
            return [Bags(ids, offsets_of(lengths)) for _ in self._kernels]
        sizes = [int(part.sum()) for part in counts.split(self._lookups)]
        parts = zip(ids.split(sizes), lengths.split(self._lookups), strict=True)
        return [Bags(ids, offsets_of(lengths)) for ids, lengths in parts]

    def look_up(self, bags: list[Bags]) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the kernels' sums side by side, and each one's tape."""
        if not self._kernels:
            return self._nothing, []
        pairs = zip(self._kernels, bags, strict=True)
        sums, tapes = zip(*[detach_tape(k.look_up(part)) for k, part in pairs], strict=True)
        return sums[0] if len(sums) == 1 else torch.cat(sums, dim=1), tapes

    def update(self, tapes: Sequence[Tensor], gradient: Tensor) -> None:
        start = 0
        for kernel, tape in zip(self._kernels, tapes, strict=True):
            kernel.update(tape, gradient[:, start : start + kernel.width])
            start += kernel.width

    def tensors(self) -> Iterator[tuple[Shard, dict[str, Tensor]]]:
        for kernel, shards in zip(self._kernels, self._shards, strict=True):
            for index, shard in enumerate(shards):
                yield shard, kernel.tensors(index)
