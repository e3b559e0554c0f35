"""A checkpoint, spread over some devices, RAM and disk, and the pipeline that scores with it."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Self

import torch
from torch import Tensor

from trainer.checkpoint.reader import CheckpointReader
from trainer.core import stalls
from trainer.core.errors import UserError
from trainer.data.batch import Batch
from trainer.inference import stages
from trainer.inference.dense import DenseModel
from trainer.inference.embeddings.all_to_one import AllToOne
from trainer.inference.embeddings.copies import connect
from trainer.inference.embeddings.keys import KeyLookup
from trainer.inference.embeddings.source import EmbeddingSource
from trainer.inference.memory_model import batch_size, devices_here, dtype_of, place_here
from trainer.inference.options import Options
from trainer.models.build import shapes_of
from trainer.models.towers import Tower
from trainer.pipeline.executor import Executor
from trainer.pipeline.lanes import InlineLane, Lane, make_lane
from trainer.pipeline.schedule import LaneSpec
from trainer.planner.inference import Placement
from trainer.runtime.gpus import missing_build_tool
from trainer.runtime.memory_stats import node_ram, synchronize_and_release

CPU = torch.device("cpu")


class Scorer:
    """A loaded model that turns batches into logits. `feed` makes the batches from users' data."""

    def __init__(
        self,
        saved: CheckpointReader,
        options: Options,
        devices: Sequence[torch.device],
        placement: Placement,
        make_lane: Callable[[LaneSpec, torch.device], Lane] = make_lane,
    ) -> None:
        """Load the tables to where `placement` says, and the dense model to the first device."""
        self.saved = saved
        self.placement = placement
        self.device = devices[0]
        self.batch_size = batch_size(saved, options)
        dtype = dtype_of(saved, options, self.device)
        self.dense = DenseModel(saved, self.device, dtype)
        self._sequences = [n for n, f in enumerate(saved.config.features.values()) if f.is_sequence]
        features = saved.config.features
        timed = enumerate(saved.config.input_schema.timed, len(features))
        self._times = {n: features[name].max_length or 0 for n, name in timed}

        named_devices = {f"device{n}": device for n, device in enumerate(devices)}
        held = dict(zip(named_devices, placement.devices, strict=True))
        held |= {"host": placement.host, "disk": placement.disk}
        folders = {"disk": options.storage_dir or tempfile.gettempdir()}
        self._sources = {
            name: EmbeddingSource(
                saved, shards, named_devices.get(name, CPU), dtype, folders.get(name)
            )
            for name, shards in held.items()
            if shards
        }
        stores = [store for source in self._sources.values() for store in source.stores]
        self.keys = KeyLookup(saved.config, saved.restore(stores))
        self.trained_rows = cache(saved.trained_rows)  # read only if slices ask for them
        slices = [source.slices for source in self._sources.values()]
        self._merge = AllToOne(shapes_of(saved.config.model_spec), slices, self.device, dtype)

        if options.compile and self.device.type != "cpu":
            with torch.cuda.device(self.device):
                self.dense.capture(self.batch_size)
        for device in reversed(devices):
            connect(device, self.device)
            synchronize_and_release(device)
        self._lanes: dict[LaneSpec, Lane] = {}
        self._make_lane = lambda spec: make_lane(spec, devices[spec.device])
        self._process = os.getpid()

    @classmethod
    def here(cls, saved: CheckpointReader, options: Options, neighbours: int = 1) -> Self:
        """Load onto this machine, whose RAM is shared by `neighbours` scorers in all."""
        devices = devices_here(options)
        missing = missing_build_tool() if devices[0] != CPU else None  # Triton needs them
        if missing:
            raise UserError(f"{missing} Or choose the device cpu.")
        placement = place_here(saved, options, devices, node_ram() // neighbours)
        return cls(saved, options, devices, placement)

    def logits(
        self, batches: Iterable[Batch], tower: Tower | None = None
    ) -> Iterator[tuple[Batch, Tensor]]:
        """Yield each batch with its logits, [batch, labels] and on the host, in order.

        With a retrieval model's `tower`, they are its vectors [batch, width]. A keyed table's ids
        must have gone through `keys`.
        """
        if self._process != os.getpid():  # a fork has none of the lanes' threads
            self._lanes = {}
            self._process = os.getpid()
        upcoming = iter(batches)
        waiting = deque[Batch]()

        def has_another() -> bool:
            stalls.next_batch()
            batch = next(upcoming, None)
            if batch is not None:
                waiting.append(batch)
            return batch is not None

        names = list(self._sources)
        context = stages.ScoringContext(
            waiting,
            self._sources,
            self._merge,
            self.dense,
            self._sequences,
            self._times,
            self.device,
            tower,
        )
        executor = Executor(
            stages.schedule(names), stages.stages(names), stages.RESULTS, context, self._lane
        )
        results = executor.stream(has_another)
        try:
            # `yield from` would free the buffers as soon as the caller stops.
            for batch, logits in results:  # noqa: UP028
                yield batch, logits
        except BaseException:
            self._abandon()
            raise

    def _lane(self, spec: LaneSpec) -> Lane:
        if spec not in self._lanes:
            self._lanes[spec] = self._make_lane(spec)
        return self._lanes[spec]

    def _abandon(self) -> None:
        """Wait for the work in flight, before its memory is freed, and drop the lanes.

        A lane that has failed would fail all later work too, so the next call makes new ones.
        """
        while self._lanes:
            with suppress(Exception):
                InlineLane().wait(self._lanes.popitem()[1].mark())
