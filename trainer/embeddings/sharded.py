"""All of a run's tables, as one worker takes part in them. Each method is a stage of a step."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from trainer.config import Config
from trainer.data.reader import local_batch_size
from trainer.embeddings.exchange import Exchange, Router
from trainer.embeddings.holder import Holder
from trainer.embeddings.initial import initial_rows, row_blocks
from trainer.embeddings.kernel import Bags
from trainer.embeddings.layout import Layout
from trainer.embeddings.merge import Merge, dtype_of_sums
from trainer.embeddings.plan import Plan, Shard
from trainer.embeddings.replicas import Replicas
from trainer.embeddings.shards import Shards
from trainer.embeddings.tiers.holders import holder_of
from trainer.peers import Peers


class ShardedEmbeddings:
    def __init__(self, config: Config, plan: Plan, peers: Peers, hold: int) -> None:
        """A cache must hold the rows of `hold` batches at a time."""
        batch = local_batch_size(config.train.batch_size, peers.size)
        optimizer, device = config.optimizer.sparse, peers.device
        layout = Layout(config, plan, peers.rank)
        self._router = Router(config, plan, layout, device)
        self._exchange = Exchange(layout, peers, batch)
        self._merge = Merge(config, layout, batch, device)
        dtype = dtype_of_sums(config, plan, device)
        self._shards = Shards(config, layout, peers.size * batch, hold, device, dtype)
        self.caches = self._shards.caches
        self._replicas = [
            Replicas(list(lookups), optimizer, peers)
            for _, lookups in groupby(layout.replicated, lambda x: len(x.shard.columns))
        ]
        replicated = [replicas.resident for replicas in self._replicas]
        self._resident = [*self._shards.resident, *replicated]
        own: list[Holder] = [*self._shards.resident, *map(holder_of, self.caches)]
        self.holders: list[Holder] = [*own, *replicated]
        self.to_save = own if peers.rank else self.holders  # the first worker saves what all hold
        for shard, tensors in self.tensors():
            scale = config.tables[shard.table].init_scale
            for block in row_blocks(len(shard.rows), len(shard.columns), device):
                rows = shard.rows[block]
                numbers = torch.arange(rows.start, rows.stop, device=device)
                tensors["weights"][block] = initial_rows(
                    config.run.seed, shard.table, scale, numbers, shard.columns
                )

    def tensors(self) -> Iterator[tuple[Shard, dict[str, Tensor]]]:
        """Yield each shard or replica that is whole on the device, with views of its tensors."""
        for resident in self._resident:
            yield from resident.tensors.items()

    def set_updates(self, count: int) -> None:
        for kernel in (*self._shards.kernels, *(replicas.kernel for replicas in self._replicas)):
            kernel.set_updates(count)

    def route(
        self, lengths: Tensor, ids: Tensor, counts: Tensor
    ) -> tuple[Tensor, Tensor, list[Bags], Tensor | None]:
        replica_bags = [replicas.bags(lengths, ids, counts) for replicas in self._replicas]
        return *self._router.route(lengths, ids, counts), replica_bags, self._merge.divisor(lengths)

    def exchange_lengths(self, outgoing_lengths: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        return self._exchange.lengths(outgoing_lengths, counts)

    def exchange_ids(
        self, outgoing_ids: Tensor, lengths: Tensor, sizes: Tensor, training: bool
    ) -> list[Bags]:
        bags = self._shards.bags(*self._exchange.ids(outgoing_ids, lengths, sizes))
        if training:
            self._shards.stamp(bags)
        return bags

    def look_up(
        self, bags: list[Bags], replica_bags: list[Bags]
    ) -> tuple[Tensor, Sequence[Tensor], list[Tensor], list[Tensor]]:
        """Return the shards' sums and tapes, and then the replicas'."""
        pairs = zip(self._replicas, replica_bags, strict=True)
        found = [replicas.look_up(part) for replicas, part in pairs]
        return *self._shards.look_up(bags), [x for x, _ in found], [tape for _, tape in found]

    def exchange_embeddings(self, pooled: Tensor) -> Tensor:
        return self._exchange.embeddings(pooled)

    def merge(
        self, received: Tensor, replica_pooled: list[Tensor], divisor: Tensor | None
    ) -> Tensor:
        return self._merge.merge(received, replica_pooled, divisor)

    def exchange_gradients(
        self, gradient: Tensor, divisor: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        outgoing, replica_gradient = self._merge.split(gradient, divisor)
        return self._exchange.gradients(outgoing), replica_gradient

    def update_shards(self, tapes: Sequence[Tensor], gradient: Tensor) -> None:
        self._shards.update(tapes, gradient)

    def update_replicas(self, bags: list[Bags], tapes: list[Tensor], gradient: Tensor) -> None:
        start = 0
        for replicas, part, tape in zip(self._replicas, bags, tapes, strict=True):
            replicas.update(part, tape, gradient[:, start : start + tape.shape[1]])
            start += tape.shape[1]
