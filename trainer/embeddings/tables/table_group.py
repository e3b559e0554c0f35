"""One worker's model-parallel shards: the local lookup and update between the all-to-alls.

Replicas of data-parallel tables are in `sharding/replicated.py`.
"""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.sharding.layout import Layout, Served
from trainer.embeddings.storage.cache import Cache
from trainer.embeddings.storage.caches import Caches
from trainer.embeddings.storage.store import Resident
from trainer.embeddings.tables.backend import backend_for
from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend, LookupContext
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.embeddings.tables.stack import stacked
from trainer.ops.jagged import Bags, joined, offsets_of, one_bag_per_id
from trainer.ops.permute import copied


class TableGroup:
    """A backend in `kernels` for each item of `layout.kernels`. A worker may have none.

    Those of pooled tables come first. One serves them all, unless row layouts or caches call for
    more. Those of unpooled tables follow, and look up single rows in fp32.

    `samples` is the global batch size, and `hold` the number of batches that a cache must hold at
    once. `dtype` is that of the pooled sums.
    """

    def __init__(
        self,
        spec: EmbeddingSpec,
        layout: Layout,
        samples: int,
        hold: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.caches = Caches()
        self.kernels: list[FbgemmBackend] = []
        self.resident: list[Resident] = []  # for each backend that has no cache
        # For each of those: its index in `kernels`, and where each lookup's rows start in it.
        self._stamped: list[tuple[int, Tensor]] = []
        self._lookups = [len(served.shards) for served in layout.kernels if not served.unpooled]
        self._shifts: list[list[int]] = []  # added to an unpooled shard's ids to index its backend
        self._nothing = torch.empty(samples, 0, device=device, dtype=dtype)
        for place, served in enumerate(layout.kernels):
            output = torch.float32 if served.unpooled else dtype
            used = served.shards
            if served.cache:
                self.caches.add(
                    place, cache := Cache(spec, served.cache, used, hold, device, output)
                )
                kernel = cache.kernel
                starts = [0]
            else:
                kernel, resident = _resident(spec, served, device, output)
                starts = [resident.starts[shard] for shard in used]
                self.resident.append(resident)
                self._stamped.append(
                    (place, torch.tensor([0] if served.unpooled else starts, device=device))
                )
            self.kernels.append(kernel)
            if served.unpooled:
                self._shifts.append([at - s.rows.start for at, s in zip(starts, used, strict=True)])

    def bags(self, lengths: Tensor, ids: Tensor, counts: Tensor) -> list[Bags]:
        """Split the ids of all pooled lookups into each pooled backend's input.

        `lengths` is [lookups, samples], and `counts` [lookups] has its sums, on the host.
        """
        if len(self._lookups) <= 1:
            return [Bags(ids, offsets_of(lengths)) for _ in self._lookups]
        sizes = [int(part.sum()) for part in counts.split(self._lookups)]
        parts = zip(ids.split(sizes), lengths.split(self._lookups), strict=True)
        return [Bags(ids, offsets_of(lengths)) for ids, lengths in parts]

    def single_bags(self, wanted: Sequence[Tensor]) -> list[Bags]:
        """Return each unpooled backend's input, given the rows wanted of each unpooled shard."""
        bags = []
        parts = iter(wanted)
        for shifts in self._shifts:
            pairs = zip(islice(parts, len(shifts)), shifts, strict=True)
            bags.append(
                one_bag_per_id(
                    torch.cat([rows + shift if shift else rows for rows, shift in pairs])
                )
            )
        return bags

    def stamp(self, bags: list[Bags]) -> None:
        """Mark the batch's resident rows as unsaved. Caches mark their own."""
        for resident, (place, starts) in zip(self.resident, self._stamped, strict=True):
            resident.stamps.touch(bags[place], starts)

    def look_up(self, bags: list[Bags]) -> tuple[Tensor, list[Tensor], list[LookupContext]]:
        """Return the pooled sums, each unpooled backend's rows, and every backend's context.

        The sums are [samples, all lookups' padded widths], and the rows [ids, padded width].
        """
        found = [kernel.look_up(part) for kernel, part in zip(self.kernels, bags, strict=True)]
        values = [values for values, _ in found]
        count = len(self._lookups)
        pooled = joined(values[:count] or [self._nothing], dim=1)
        return pooled, values[count:], [tape for _, tape in found]

    def sort(self, tapes: list[LookupContext]) -> list[LookupContext]:
        return [kernel.sort(tape) for kernel, tape in zip(self.kernels, tapes, strict=True)]

    def update(self, tapes: list[LookupContext], of_sums: Tensor, of_rows: list[Tensor]) -> None:
        """Apply the optimizer, given the gradients of the sums and rows that `look_up` returned."""
        widths = [kernel.width for kernel in self.kernels[: len(self._lookups)]]
        parts = map(copied, of_sums.split(widths, dim=1)) if widths[1:] else [of_sums] * len(widths)
        gradients = [*parts, *of_rows]
        for kernel, tape, gradient in zip(self.kernels, tapes, gradients, strict=True):
            kernel.update(tape, gradient)


def _resident(
    spec: EmbeddingSpec, served: Served, device: torch.device, dtype: torch.dtype
) -> tuple[FbgemmBackend, Resident]:
    if served.unpooled:
        return stacked(spec, served.shards, device)
    shards = list(dict.fromkeys(served.shards))
    shapes = [(len(shard.rows), RowLayout.of(spec, shard)) for shard in shards]
    features = list(map(shards.index, served.shards))
    kind = backend_for([record for _, record in shapes], device)
    kernel = kind(shapes, features, spec.optimizer, device, dtype)
    return kernel, Resident({shard: kernel.tensors(n) for n, shard in enumerate(shards)}, device)
