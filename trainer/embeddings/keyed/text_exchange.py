"""`TextExchange`: takes the texts of newly admitted ids to their shards.

Only the worker whose sample has an id knows its text, and only a save needs it. So each worker
collects them on other threads, and all deliver theirs now and then.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from trainer.embeddings.keyed.hash_ranges import by_shard, hashes_of
from trainer.embeddings.keyed.key_exchange import KeyExchange
from trainer.embeddings.keyed.texts import as_arrays, from_arrays
from trainer.embeddings.plan import Shard
from trainer.runtime.comm import Communicator
from trainer.runtime.memory_stats import synchronize

THREADS = 4
BATCHES_BEHIND = 8  # that they may be

# Given the indices of some of a batch's ids, returns their texts.
FindTexts = Callable[[np.ndarray], pa.LargeStringArray]


class _Found(NamedTuple):
    """Some ids with texts. All but the last field are [ids]."""

    features: np.ndarray
    keys: np.ndarray
    lengths: np.ndarray
    data: np.ndarray


_NOTHING = _Found(*(np.zeros(0, dtype) for dtype in (np.int64, np.int64, np.int32, np.uint8)))


class TextExchange:
    """One worker's texts that their shards do not have yet."""

    def __init__(self, keys: KeyExchange, comm: Communicator) -> None:
        self._keys = keys
        self._comm = comm
        self._threads = ThreadPoolExecutor(THREADS, "texts")
        self._found: list[Future[_Found]] = []
        # The batches that the threads may be reading. Were a thread to free a batch's pinned
        # memory, it could spoil a graph that is being captured.
        self._in_use = deque[FindTexts](maxlen=BATCHES_BEHIND + 1)

    def collect(
        self, ids: np.ndarray, counts: np.ndarray, is_new: np.ndarray, find: FindTexts
    ) -> None:
        """Keep the texts of a batch's new `ids`. `counts` has each feature's number of ids."""
        indices = np.flatnonzero(is_new.view(bool))
        if len(self._found) >= BATCHES_BEHIND:
            self._found[-BATCHES_BEHIND].result()

        def found() -> _Found:
            features = counts.cumsum().searchsorted(indices, "right")
            return _Found(features, ids[indices], *as_arrays(find(indices)))

        if len(indices):
            self._in_use.append(find)
            self._found.append(self._threads.submit(found))

    def deliver(self) -> Iterator[tuple[Shard, np.ndarray, pa.LargeStringArray]]:
        """Yield each shard here that has new texts, their keys, and them. All workers call this.

        The device is idle meanwhile.
        """
        comm = self._comm
        if comm.size == 1 and not self._found:
            return
        parts = [_NOTHING, *(future.result() for future in self._found)]
        self._found = []
        features, keys, lengths, data = map(np.concatenate, zip(*parts, strict=True))
        synchronize(comm.device)
        its_features, its_keys = (torch.from_numpy(x).to(comm.device) for x in (features, keys))
        shards = self._keys.shards_of(its_features, hashes_of(its_keys)).cpu().numpy()
        texts = from_arrays(lengths, data)
        if comm.size > 1:
            shards, keys, texts = self._traded(shards, keys, texts)
        for number, chosen in by_shard(shards):
            yield self._keys.shards[number], keys[chosen], texts.take(chosen)

    def _traded(
        self, shards: np.ndarray, keys: np.ndarray, texts: pa.LargeStringArray
    ) -> tuple[np.ndarray, np.ndarray, pa.LargeStringArray]:
        comm = self._comm
        order = shards.argsort(kind="stable")
        workers = np.array([shard.worker for shard in self._keys.shards])[shards[order]]
        lengths, data = as_arrays(texts.take(order))
        heads = np.stack([shards[order], keys[order], lengths], axis=1)
        shards, keys, its_lengths = comm.trade(heads, np.bincount(workers, None, comm.size)).T
        data = comm.trade(data, np.bincount(workers, lengths, comm.size).astype(np.int64))
        return shards, keys, from_arrays(its_lengths, data)
