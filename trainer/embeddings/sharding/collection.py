"""One worker's view of all embedding tables: the counterpart of TorchRec's sharded collections.

The pipeline calls the methods as separate stages, in this order:

    input_dist   route, exchange_lengths, exchange_ids
    lookup       look_up
    output_dist  exchange_embeddings, merge
    backward     exchange_gradients, update_shards (after sort_ids), update_replicas

Each serves three kinds of table. Pooled tables send bags to their shards and get sums back
(`pooled.py`). Unpooled tables, which serve sequences or weighted bags, fetch distinct rows
(`unpooled_tables.py`). Data-parallel tables are looked up locally (`replicated.py`).

TorchRec's sharded modules are not used. They exchange once for each sharding type and wait for the
GPU, divide the wrong tables when row-wise means mix with other types, cannot cut a table with fewer
rows than workers, and leave replicas out of the fused optimizer.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from trainer.core.ranges import local_batch_size
from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Plan, Shard
from trainer.embeddings.sharding.assemble import Merge, dtype_of_sums
from trainer.embeddings.sharding.layout import Layout
from trainer.embeddings.sharding.pooled import Exchange, Router
from trainer.embeddings.sharding.replicated import Replicas
from trainer.embeddings.sharding.unpooled_table import InverseIndices, UniqueIds
from trainer.embeddings.sharding.unpooled_tables import UnpooledTables
from trainer.embeddings.storage.cached_store import row_store_of
from trainer.embeddings.storage.store import RowStore
from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend, LookupContext
from trainer.embeddings.tables.table_group import TableGroup
from trainer.ops.initializer import fill_initial
from trainer.ops.jagged import Bags
from trainer.runtime.comm import Communicator


class ShardedEmbeddings:
    """Builds and initialises this worker's part of a plan, and runs each stage on it.

    `holders` are the row stores that a checkpoint restores into, and `to_save` those that this
    worker saves. `caches` has the extra stages of host and disk tables.
    """

    def __init__(self, spec: EmbeddingSpec, plan: Plan, peers: Communicator, hold: int) -> None:
        """`hold` is the number of batches whose rows a cache must hold at once."""
        batch = local_batch_size(spec.batch_size, peers.size)
        layout = Layout(spec, plan, peers.rank)
        device = peers.device
        self._router = Router(spec, plan, layout, device)
        self._exchange = Exchange(layout, peers, batch, spec.exchanges_bf16)
        self._unpooled = UnpooledTables(spec, plan, layout, peers)
        self._merge = Merge(spec, layout, self._unpooled.pooled, batch, device)
        dtype = dtype_of_sums(spec, plan, device)
        self._shards = TableGroup(spec, layout, peers.size * batch, hold, device, dtype)
        self.caches = self._shards.caches
        self._stacks = len(layout.replica_stacks)  # the replicas that sum bags, which come first
        self._replicas = [
            Replicas(spec, lookups, peers)
            for lookups in (*layout.replica_stacks, *layout.unpooled_replicas.values())
        ]
        replicated = [replicas.resident for replicas in self._replicas]
        self._resident = [*self._shards.resident, *replicated]
        own: list[RowStore] = [*self._shards.resident, *map(row_store_of, self.caches)]
        self.holders: list[RowStore] = [*own, *replicated]
        self.to_save = own if peers.rank else self.holders  # only rank 0 saves the replicas
        for shard, tensors in self.tensors():
            origin = spec.seed, shard.table, spec.tables[shard.table].init_scale
            fill_initial(tensors["weights"], *origin, shard.rows, shard.columns)

    def tensors(self) -> Iterator[tuple[Shard, dict[str, Tensor]]]:
        """Yield each resident shard or replica, with views of its weights and optimizer state."""
        for resident in self._resident:
            yield from resident.tensors.items()

    @property
    def kernels(self) -> list[FbgemmBackend]:
        return [*self._shards.kernels, *(replicas.kernel for replicas in self._replicas)]

    def route(
        self, lengths: Tensor, ids: Tensor, id_weights: Tensor | None, counts: Tensor
    ) -> tuple[Any, ...]:
        """Arrange a local batch's ids by destination, without any communication.

        `lengths` is [features, batch], and `counts` [features] has its sums, on the host. Return
        the outgoing lengths and ids, the replicas' bags, mean pooling's divisor, and then the three
        results of `UnpooledTables.route`.
        """
        return (
            *self._router.route(lengths, ids, counts),
            [replicas.bags(lengths, ids, counts) for replicas in self._replicas],
            self._merge.divisor(lengths),
            *self._unpooled.route(lengths, ids, id_weights, counts),
        )

    def exchange_lengths(
        self, outgoing_lengths: Tensor, distinct: list[UniqueIds], counts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the incoming lengths, and the split sizes of the pooled and unpooled exchanges.

        The sizes are copied to the host asynchronously, so wait for this stage before reading them.
        """
        lengths, sizes = self._exchange.lengths(outgoing_lengths, counts)
        return lengths, sizes, self._unpooled.exchange_counts(distinct)

    def exchange_ids(
        self,
        outgoing_ids: Tensor,
        lengths: Tensor,
        sizes: Tensor,
        distinct: list[UniqueIds],
        row_counts: Tensor | None,
        training: bool,
    ) -> list[Bags]:
        """Return each local backend's bags for the global batch. In training, stamp their rows."""
        bags = self._shards.bags(*self._exchange.ids(outgoing_ids, lengths, sizes))
        bags += self._shards.single_bags(self._unpooled.exchange_ids(distinct, row_counts))
        if training:
            self._shards.stamp(bags)
        return bags

    def look_up(self, bags: list[Bags], replica_bags: list[Bags]) -> tuple[Any, ...]:
        """Return the shards' sums, rows and contexts, then the replicas' values and contexts."""
        pairs = zip(self._replicas, replica_bags, strict=True)
        found = [replicas.look_up(part) for replicas, part in pairs]
        return *self._shards.look_up(bags), [x for x, _ in found], [tape for _, tape in found]

    def exchange_embeddings(
        self, pooled: Tensor, rows: list[Tensor], row_counts: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Send the sums and rows to the workers that asked. Return those received, both flat."""
        return self._exchange.embeddings(pooled), self._unpooled.exchange_rows(rows, row_counts)

    def merge(
        self,
        received: Tensor,
        received_rows: Tensor | None,
        replicated: list[Tensor],
        divisor: Tensor | None,
        places: list[list[InverseIndices]],
        row_counts: Tensor | None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the pooled features [batch, width], and each sequence [batch, max_length, dim]."""
        replica_sums = replicated[: self._stacks]
        replica_rows = replicated[self._stacks :]
        sums, sequences = self._unpooled.merge(received_rows, replica_rows, places, row_counts)
        return self._merge.merge(received, replica_sums + sums, divisor), sequences

    def exchange_gradients(
        self,
        gradient: Tensor,
        of_sequences: list[Tensor],
        divisor: Tensor | None,
        places: list[list[InverseIndices]],
        replica_bags: list[Bags],
        row_counts: Tensor | None,
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The backward pass of `merge` and `exchange_embeddings`.

        Given the gradients of the pooled features and of the sequences, return those of the shards'
        sums, the shards' rows and the replicas' values, as `look_up` gave them.
        """
        outgoing, local = self._merge.split(gradient, divisor)
        of_sums = self._exchange.gradients(outgoing)
        replica_rows = [len(bags.offsets) - 1 for bags in replica_bags[self._stacks :]]
        of_rows, of_replica_rows = self._unpooled.exchange_gradients(
            local[self._stacks :], of_sequences, places, replica_rows, row_counts
        )
        return of_sums, of_rows, [*local[: self._stacks], *of_replica_rows]

    def sort_ids(self, tapes: list[LookupContext]) -> list[LookupContext]:
        """Do the part of `update_shards` that needs no gradient, so that it can run earlier."""
        return self._shards.sort(tapes)

    def update_shards(
        self, tapes: list[LookupContext], of_sums: Tensor, of_rows: list[Tensor]
    ) -> None:
        self._shards.update(tapes, of_sums, of_rows)

    def update_replicas(
        self, bags: list[Bags], tapes: list[Tensor], gradients: list[Tensor]
    ) -> None:
        for n, replicas in enumerate(self._replicas):
            replicas.update(bags[n], tapes[n], gradients[n])
