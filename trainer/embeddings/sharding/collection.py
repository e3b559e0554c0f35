"""One worker's view of all embedding tables: the counterpart of TorchRec's sharded collections.

It makes the shardings that a plan calls for, and runs each stage of a step on them all. The
pipeline calls the methods in this order:

    forward    route, input_dist, lookup, output_dist, merge
    backward   gradient_dist, sort, update_shards, update_replicas

TorchRec's sharded modules are not used. They exchange once for each sharding type and wait for the
GPU, divide the wrong tables when row-wise means mix with other types, cannot cut a table with fewer
rows than workers, and leave replicas out of the fused optimizer.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.keyed.admission import Admission
from trainer.embeddings.keyed.hash_ranges import with_hash_ranges
from trainer.embeddings.plan import Plan, Shard
from trainer.embeddings.sharding.assemble import Merge
from trainer.embeddings.sharding.layout import Layout
from trainer.embeddings.sharding.pooled import PooledSharding
from trainer.embeddings.sharding.replicated import ReplicatedSharding
from trainer.embeddings.sharding.sharding import Embeddings, LocalIds, Sharding
from trainer.embeddings.sharding.unpooled import UnpooledSharding
from trainer.embeddings.storage.caches import Caches
from trainer.embeddings.tables.backend import LookupContext
from trainer.ops.jagged import NO_ID, Bags, SparseFeatures, joined, offsets_of
from trainer.ops.sequences import SequenceIds
from trainer.runtime.comm import Communicator

# What passes between stages. Each list has an item for each sharding, whose type only that knows.
Routes = list[Any]
AllIndices = list[Any]
# These have a list for each sharding, which as a rule has an item for each of its groups.
AllBags = list[list[Bags]]
Contexts = list[list[LookupContext]]
GroupTensors = list[list[Tensor]]


class Routed(NamedTuple):
    """What `route` works out from a local batch."""

    routes: Routes
    needs: Tensor  # [all shardings' targets]: the ids for each
    divisor: Tensor | None  # of mean pooling
    sequence_ids: list[SequenceIds]


class LookedUp(NamedTuple):
    """The embeddings of the pooled and replicated shardings, those of the others, and all contexts.

    The model may read `sums` in place. `rows` stay apart, so that they are freed after the merge.
    """

    sums: GroupTensors
    rows: GroupTensors
    contexts: Contexts


class ShardedEmbeddings:
    """Builds and initialises this worker's part of a plan. `Sharding` documents the stages.

    Their `sizes` are on the host, and at least every worker's `Routed.needs`.

    Attributes:
        groups: Every group of shards here, each with its backend.
        stores: The row stores that a checkpoint restores into, but for those of keyed tables.
        saved_stores: Those that this worker saves. Only rank 0 saves the replicas.
        admission: The extra stages of keyed tables, and their stores.
        caches: The extra stages of host and disk tables.
    """

    def __init__(self, spec: EmbeddingSpec, plan: Plan, comm: Communicator, depth: int) -> None:
        """`depth` is the number of batches whose rows a cache must hold at once."""
        plan = with_hash_ranges(plan)
        layout = Layout(spec, plan)
        self._shardings: list[Sharding[Any, Any]] = []
        self._model_parallel: list[int] = []  # these two index the shardings
        self._replicated: list[int] = []
        if any(layout.pooled):
            self._add(PooledSharding(spec, plan, layout, comm, depth), self._model_parallel)
        for lookups in layout.replicas(comm.rank):
            self._add(ReplicatedSharding(spec, lookups, comm), self._replicated)
        self._first_unpooled = len(self._shardings)
        for stack in layout.stacks:
            self._add(UnpooledSharding(spec, layout, stack, comm, depth), self._model_parallel)
        bounds = accumulate((sharding.targets for sharding in self._shardings), initial=0)
        self._targets = [slice(*pair) for pair in pairwise(bounds)]

        with_sums = [sharding for sharding in self._shardings if sharding.blocks]
        self._merge = Merge(
            spec,
            [sharding.blocks for sharding in with_sums],
            [sharding.gradient_dtype for sharding in with_sums],
            spec.local_rows(comm.size),
            comm.device,
        )
        self._sequences = [n for n, f in enumerate(spec.features.values()) if f.is_sequence]
        self._features = len(spec.features)
        names = list(spec.features)
        self._times = {names.index(x): n for n, x in enumerate(spec.timed, self._features)}
        self.caches = Caches([sharding.groups for sharding in self._shardings])
        shards = [group for n in self._model_parallel for group in self._shardings[n].groups]
        replicas = [group for n in self._replicated for group in self._shardings[n].groups]
        self.groups = [*shards, *replicas]
        self.admission = Admission(spec, plan, shards, comm)
        saved = shards if comm.rank else self.groups
        self.stores = [group.store for group in self.groups if not group.keyed_shards]
        self.saved_stores = [group.store for group in saved if not group.keyed_shards]
        # Only now, or small tables would be allocated in the memory that this frees, and pin it.
        for group in self.groups:
            group.initialize()

    def tensors(self) -> Iterator[tuple[Shard, dict[str, Tensor]]]:
        """Yield each resident shard or replica, with views of its weights and optimizer state."""
        for group in self.groups:
            if group.resident:
                yield from group.resident.tensors.items()

    def route(self, features: SparseFeatures, capacities: Tensor) -> Routed:
        """No feature has more ids than its `capacities` [features], which are on the host.

        The model's features are followed by the sequences' times, and by any that it ignores.
        """
        given = LocalIds(features, capacities.numpy())
        local = given.first(self._features)
        routed = [sharding.route(local) for sharding in self._shardings]
        return Routed(
            routes=[route for route, _ in routed],
            needs=joined([needs for _, needs in routed]),
            divisor=self._merge.means.divisor(local.features.lengths),
            sequence_ids=[self._sequence_ids(given, n) for n in self._sequences],
        )

    def input_dist(
        self, routes: Routes, sizes: Tensor, training: bool
    ) -> tuple[AllBags, AllIndices]:
        """In training, also mark the shards' rows for the next checkpoint."""
        sent = [x.input_dist(routes[n], own) for n, x, own in self._with_sizes(sizes)]
        bags = [of_groups for of_groups, _ in sent]
        if training:
            for n in self._model_parallel:
                for group, its_bags in zip(self._shardings[n].groups, bags[n], strict=True):
                    group.mark_dirty(its_bags)
        return bags, [indices for _, indices in sent]

    def lookup(self, bags: AllBags, indices: AllIndices) -> LookedUp:
        found = [x.lookup(bags[n], indices[n]) for n, x in enumerate(self._shardings)]
        embeddings = [of_groups for of_groups, _ in found]
        return LookedUp(
            sums=embeddings[: self._first_unpooled],
            rows=embeddings[self._first_unpooled :],
            contexts=[contexts for _, contexts in found],
        )

    def output_dist(
        self, sums: GroupTensors, rows: GroupTensors, sizes: Tensor
    ) -> tuple[GroupTensors, GroupTensors]:
        """Return what this worker has received of each."""
        embeddings = sums + rows
        received = [x.output_dist(embeddings[n], own) for n, x, own in self._with_sizes(sizes)]
        return received[: self._first_unpooled], received[self._first_unpooled :]

    def merge(
        self, sums: GroupTensors, rows: GroupTensors, indices: AllIndices, divisor: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the pooled features [batch, width], and each sequence [tokens, dim]."""
        received = sums + rows
        flat_sums = []
        column_blocks: dict[int, list[Tensor]] = {feature: [] for feature in self._sequences}
        for n, sharding in enumerate(self._shardings):
            embeddings = sharding.assemble(received[n], indices[n])
            if embeddings.sums is not None:
                flat_sums.append(embeddings.sums)
            for lookup, block in zip(sharding.sequences, embeddings.sequences, strict=True):
                column_blocks[lookup.feature].append(block)
        sequences = [joined(blocks, dim=1) for blocks in column_blocks.values()]
        return self._merge.forward(flat_sums, divisor), sequences

    def gradient_dist(
        self,
        gradient: Tensor,
        sequence_gradients: list[Tensor],
        indices: AllIndices,
        sizes: Tensor,
        divisor: Tensor | None,
    ) -> GroupTensors:
        """Given the gradients of `merge`'s results, return those of what `lookup` found."""
        flat_sums = iter(self._merge.backward(gradient, divisor))
        of_feature = dict(zip(self._sequences, sequence_gradients, strict=True))
        of_groups = []
        for n, sharding, own_sizes in self._with_sizes(sizes):
            sequences = [
                of_feature[feature].narrow(1, shard.columns.start, len(shard.columns))
                for feature, shard in sharding.sequences
            ]
            own = Embeddings(next(flat_sums) if sharding.blocks else None, sequences)
            of_groups.append(sharding.gradient_dist(own, indices[n], own_sizes))
        return of_groups

    def sort(self, contexts: Contexts) -> Contexts:
        return [sharding.sort(contexts[n]) for n, sharding in enumerate(self._shardings)]

    def update_shards(self, contexts: Contexts, gradients: GroupTensors) -> None:
        for n in self._model_parallel:
            self._shardings[n].update(contexts[n], gradients[n])

    def update_replicas(self, contexts: Contexts, gradients: GroupTensors) -> None:
        for n in self._replicated:
            self._shardings[n].update(contexts[n], gradients[n])

    def _sequence_ids(self, local: LocalIds, feature: int) -> SequenceIds:
        times = local.of(self._times[feature], 0) if feature in self._times else None
        offsets = offsets_of(local.features.lengths[feature])
        return SequenceIds(offsets, local.of(feature, NO_ID), times)

    def _add(self, sharding: Sharding[Any, Any], kind: list[int]) -> None:
        kind.append(len(self._shardings))
        self._shardings.append(sharding)

    def _with_sizes(self, sizes: Tensor) -> Iterator[tuple[int, Sharding[Any, Any], Tensor]]:
        """Yield each sharding, after its index and before its part of the sizes."""
        for n, sharding in enumerate(self._shardings):
            yield n, sharding, sizes[self._targets[n]]
