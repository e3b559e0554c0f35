"""The shards that this worker alone holds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.config import Config
from trainer.embeddings.holder import Resident
from trainer.embeddings.jagged import offsets_of
from trainer.embeddings.kernel import Bags, Kernel, detach_tape
from trainer.embeddings.layout import Layout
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
        self.kernels: list[Kernel] = []
        self.resident: list[Resident] = []  # of each kernel that is not a cache's
        self._starts: list[Tensor] = []  # of its lookups, among its stamps
        self._lookups = [len(used) for _, used in layout.kernels]
        self._nothing = torch.empty(samples, 0, device=device, dtype=dtype)
        for cache, used in layout.kernels:
            if cache:
                self.caches.append(Cache(config, cache, used, hold, device, dtype))
                self.kernels.append(self.caches[-1].kernel)
                continue
            shards = list(dict.fromkeys(used))
            shapes = [(len(shard.rows), len(shard.columns)) for shard in shards]
            features = list(map(shards.index, used))
            self.kernels.append(Kernel(shapes, features, config.optimizer.sparse, device, dtype))
            tensors = {shard: self.kernels[-1].tensors(n) for n, shard in enumerate(shards)}
            self.resident.append(resident := Resident(tensors, device))
            self._starts.append(torch.tensor([resident.starts[s] for s in used], device=device))

    def bags(self, lengths: Tensor, ids: Tensor, counts: Tensor) -> list[Bags]:
        """Cut the ids of all lookups into each kernel's input."""
        if len(self.kernels) <= 1:
            return [Bags(ids, offsets_of(lengths)) for _ in self.kernels]
        sizes = [int(part.sum()) for part in counts.split(self._lookups)]
        parts = zip(ids.split(sizes), lengths.split(self._lookups), strict=True)
        return [Bags(ids, offsets_of(lengths)) for ids, lengths in parts]

    def stamp(self, bags: list[Bags]) -> None:
        """Caches stamp their own rows."""
        for resident, starts, part in zip(self.resident, self._starts, bags, strict=False):
            resident.stamps.touch(part, starts)

    def look_up(self, bags: list[Bags]) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the kernels' sums side by side, and each one's tape."""
        if not self.kernels:
            return self._nothing, []
        pairs = zip(self.kernels, bags, strict=True)
        sums, tapes = zip(*[detach_tape(k.look_up(part)) for k, part in pairs], strict=True)
        return sums[0] if len(sums) == 1 else torch.cat(sums, dim=1), tapes

    def update(self, tapes: Sequence[Tensor], gradient: Tensor) -> None:
        start = 0
        for kernel, tape in zip(self.kernels, tapes, strict=True):
            kernel.update(tape, gradient[:, start : start + kernel.width])
            start += kernel.width
