"""`KeyExchange`: takes a batch's keys to their shards, and brings the shards' answers back.

Shards are numbered worker by worker. A shard gets its keys in the order of the workers, and each
worker's in the order of its batch. The host waits for every exchange.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.keyed.hash_ranges import hashes_of
from trainer.embeddings.keyed.texts import as_arrays, from_arrays
from trainer.embeddings.plan import Plan, Shard
from trainer.runtime.comm import Communicator

# Given the indices of some of a batch's ids, returns their texts.
FindTexts = Callable[[np.ndarray], pa.LargeStringArray]


class KeyRoute(NamedTuple):
    """How one batch's keys have travelled."""

    indices: np.ndarray  # [keys]: where each key that was sent is among the batch's ids
    sent: np.ndarray  # [all shards]: how many went to each
    received: np.ndarray  # [workers, own shards]: how many came


class KeyExchange:
    """The exchanges of all keyed tables, which share each collective."""

    def __init__(self, spec: EmbeddingSpec, plan: Plan, comm: Communicator) -> None:
        self._comm = comm
        shards = (shard for name in spec.keyed for shard in plan.tables[name].shards)
        in_order = sorted(shards, key=lambda shard: shard.worker)
        self._own = [shard for shard in in_order if shard.worker == comm.rank]
        self._workers = np.array([shard.worker for shard in in_order])
        numbers = {shard: n for n, shard in enumerate(in_order)}
        # For each keyed table: its features, its shards' numbers, and the hashes of one shard.
        self._tables = [
            (
                [n for n, feature in enumerate(spec.features.values()) if feature.table == name],
                [numbers[shard] for shard in plan.tables[name].shards],
                len(plan.tables[name].shards[0].rows),
            )
            for name in spec.keyed
        ]

    def send_keys(
        self, ids: np.ndarray, counts: np.ndarray
    ) -> tuple[KeyRoute, dict[Shard, np.ndarray]]:
        """Return the route, and the global batch's keys for each shard here."""
        ends = counts.cumsum()
        by_shard = {}
        for features, shards, hashes in self._tables:
            own = np.concatenate([np.arange(ends[n] - counts[n], ends[n]) for n in features])
            if len(shards) == 1:
                by_shard[shards[0]] = own
                continue
            blocks = (hashes_of(ids[own]) // hashes).astype(np.int16)  # which sort fastest
            bounds = np.bincount(blocks, minlength=len(shards)).cumsum()
            parts = np.split(own[blocks.argsort(kind="stable")], bounds[:-1])
            by_shard.update(zip(shards, parts, strict=True))
        parts = [by_shard[n] for n in range(len(self._workers))]
        indices = np.concatenate(parts)
        sent = np.array(list(map(len, parts)))
        received = self._tell(sent)
        route = KeyRoute(indices, sent, received)
        return route, self._to_shards(ids[indices], sent, received)

    def send_answers(self, route: KeyRoute, answers: dict[Shard, np.ndarray]) -> np.ndarray:
        """Given a number for each key that came, return those [keys] for `route.indices`."""
        bounds = route.received.cumsum(axis=0)[:-1]
        pieces = [np.split(answers[shard], bounds[:, n]) for n, shard in enumerate(self._own)]
        by_worker = [piece for of_worker in zip(*pieces, strict=True) for piece in of_worker]
        flat = np.concatenate(by_worker or [np.zeros(0, np.int64)])
        sizes = route.received.sum(axis=1), self._by_worker(route.sent)
        return self._comm.all_to_all_on_host(flat, *sizes)

    def send_texts(
        self, route: KeyRoute, is_wanted: np.ndarray, find: FindTexts | None
    ) -> dict[Shard, pa.LargeStringArray]:
        """Send the texts of the keys in a mask [keys]. Return those of each shard here with any.

        Without `find`, all of this worker's ids are integers.
        """
        if self._comm.size == 1 and not find:
            return {}
        wanted = np.flatnonzero(is_wanted)
        lengths = np.zeros(len(wanted), np.int32)
        data = np.zeros(0, np.uint8)
        if find:
            lengths, data = as_arrays(find(route.indices[wanted]))
        shards = route.sent.cumsum().searchsorted(wanted, "right")
        sent = [np.bincount(shards, x, len(route.sent)).astype(np.int64) for x in (None, lengths)]
        received = self._tell(np.stack(sent, axis=1))
        all_lengths = self._to_shards(lengths, sent[0], received[..., 0])
        all_data = self._to_shards(data, sent[1], received[..., 1])
        return {x: from_arrays(all_lengths[x], all_data[x]) for x in self._own if len(all_data[x])}

    def _tell(self, sizes: np.ndarray) -> np.ndarray:
        """Send each shard its row of `sizes` [all shards, ...]. Return those [workers, ...]."""
        width = sizes[0].size
        send = self._by_worker(np.full(len(sizes), width))
        receive = np.full(self._comm.size, width * len(self._own))
        told = self._comm.all_to_all_on_host(sizes.ravel(), send, receive)
        return told.reshape(self._comm.size, len(self._own), *sizes.shape[1:])

    def _to_shards(
        self, values: np.ndarray, sent: np.ndarray, received: np.ndarray
    ) -> dict[Shard, np.ndarray]:
        """Send each shard its piece of `values`, and return the joined pieces of those here."""
        flat = self._comm.all_to_all_on_host(values, self._by_worker(sent), received.sum(axis=1))
        pieces = np.split(flat, received.cumsum())[:-1]
        return {x: np.concatenate(pieces[n :: len(self._own)]) for n, x in enumerate(self._own)}

    def _by_worker(self, sizes: np.ndarray) -> np.ndarray:
        return np.bincount(self._workers, sizes, self._comm.size).astype(np.int64)
