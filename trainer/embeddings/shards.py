"""The shards that this worker alone holds."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trainer.config import Config
from trainer.embeddings.jagged import offsets_of
from trainer.embeddings.kernel import Bags, Kernel, detach_tape
from trainer.embeddings.layout import Layout
from trainer.embeddings.plan import Shard
from trainer.embeddings.tiers.cache import Cache
from trainer.embeddings.tiers.caches import Caches


class Shards:
    """One kernel serves them all, unless widths or caches call for more. There may be none."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        samples: int,
        hold: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.caches = Caches()
        self._kernels: list[Kernel] = []
        self._resident: list[list[Shard]] = []  # of each kernel that is not a cache's
        self._lookups = [len(used) for _, used in layout.kernels]
        self._nothing = torch.empty(samples, 0, device=device, dtype=dtype)
        for cache, used in layout.kernels:
            if cache:
                self.caches.append(Cache(config, cache, used, hold, device, dtype))
                self._kernels.append(self.caches[-1].kernel)
                continue
            shards = list(dict.fromkeys(used))
            shapes = [(len(shard.rows), len(shard.columns)) for shard in shards]
            features = list(map(shards.index, used))
            self._kernels.append(Kernel(shapes, features, config.optimizer.sparse, device, dtype))
            self._resident.append(shards)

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
        for kernel, shards in zip(self._kernels, self._resident, strict=False):
            for index, shard in enumerate(shards):
                yield shard, kernel.tensors(index)
