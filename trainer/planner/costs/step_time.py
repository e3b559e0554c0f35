"""Predicts the time of a step on H100s, one for each worker, and says what bounds it.

docs/benchmarks.md says which measurements the rates here, and the passes in `work` and `dense`,
were fitted to. Congestion and the data loader are left out.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from trainer.config import Config
from trainer.data.id_statistics import IdStatistics
from trainer.embeddings.plan import Machine, Plan, node_size
from trainer.embeddings.sharding.assemble import allows_bf16_sums
from trainer.planner.costs.dense import DenseWork
from trainer.planner.costs.traffic import Flow, Links, Traffic
from trainer.planner.costs.work import StepWork, WorkCounter
from trainer.planner.memory_model import (
    FLOAT_BYTES,
    ID_BYTES,
    LENGTH_BYTES,
    ROW_ID_BYTES,
    Footprint,
)

# Each a second. These are measured on one H100:
BF16_FLOPS = 780e12
MEMORY_BYTES = 3e12
SWAPPED_BYTES = 18e9  # each way, between a cache and host memory
DISK_READS = 400e3  # of one node
# These are rated:
FP32_FLOPS = 67e12
LINK_BYTES = np.array([450e9, 50e9])  # each way: NVLink, and a card of 400 Gb/s for each GPU

# What a step's many small kernels take, however little work they have:
DENSE_SECONDS = 0.2e-3
LOOKUP_SECONDS = 0.1e-3  # of a lookup, with its sort and update; also of a cache
# Assumed, for one collective with nothing to carry: inside a node, and between nodes.
LATENCY_SECONDS = 10e-6, 30e-6

# What the host takes to replay a step's graph.
LONE_HOST_SECONDS = 0.25e-3
HOST_SECONDS = 0.8e-3  # with collectives

COPY_PASSES = 2  # a collective reads and writes device memory once for each byte that it delivers
SIZE_COLLECTIVES = 2  # in which the workers agree on their buffers' and messages' capacities
BF16_BYTES = 2


class StepTime(NamedTuple):
    """The parts of a step, in seconds. All but the host's follow one another."""

    dense: float  # the forward and backward passes, and the optimizer
    tables: float  # lookups, updates and copies, on the worker that has the most
    exchanges: float  # the collectives, less what other work hides
    cache_misses: float  # likewise
    host: float

    @property
    def gpu(self) -> float:
        """The busiest worker's own step, if its exchanges took no longer than a local copy."""
        return self.dense + self.tables + self.cache_misses

    @property
    def device(self) -> float:
        """The step that an ideal host would give."""
        return self.gpu + self.exchanges

    @property
    def seconds(self) -> float:
        return max(self.device, self.host)

    @property
    def bound_by(self) -> str:
        """The host if the devices wait for it, and else the name of the largest part."""
        if self.host > self.device:
            return "host"
        return max(self._fields[:-1], key=self._asdict().__getitem__)


class CostModel:
    """Prices plans for one config and cluster. `work` is [workers, fields], from the `counter`."""

    def __init__(self, footprint: Footprint, machines: Sequence[Machine]) -> None:
        self.counter = WorkCounter(footprint, node_size(machines))
        self._footprint = footprint
        self._config = footprint.config
        self._workers = len(machines)
        self._links = Links(machines)
        self._allows_bf16_sums = allows_bf16_sums(self._config.embedding_spec, machines[0].device)
        self._dense = DenseWork.of(footprint)
        flops = BF16_FLOPS if self._config.train.uses_bf16(footprint.on_gpu) else FP32_FLOPS
        self._dense_passes = (
            DENSE_SECONDS + self._dense.flops / flops + self._dense.activation_bytes / MEMORY_BYTES
        )
        self._latency = LATENCY_SECONDS[self._links.spans_nodes] * (self._workers > 1)
        self._dense_all_reduce = self._latency + _seconds(
            self._links.all_reduce(self._dense.all_reduced)
        )

    @classmethod
    def of(cls, config: Config, machines: Sequence[Machine], statistics: IdStatistics) -> Self:
        """Return the model for plans that are made already, as are their caches."""
        on_gpu = machines[0].device == "cuda"
        return cls(Footprint(config, len(machines), on_gpu, statistics, pipeline_depth=1), machines)

    def predict(self, plan: Plan) -> StepTime:
        return self.step_time(self.counter.of_plan(plan))

    def traffic(self, plan: Plan) -> Traffic:
        return self._traffic(self.counter.of_plan(plan))

    def busiest_worker(self, plan: Plan) -> int:
        """Return the rank whose tables take the longest."""
        work = self.counter.of_plan(plan)
        return int(self._table_seconds(StepWork(*work.T), self._traffic(work)).argmax())

    def step_time(self, work: np.ndarray, overlaps: bool = True) -> StepTime:
        """Without `overlaps`, nothing is hidden, whatever the config's pipeline."""
        train = self._config.train
        each = StepWork(*work.T)
        traffic = self._traffic(work)
        tables = self._table_seconds(each, traffic)
        busiest = StepWork(*work[tables.argmax()])

        # Collectives never overlap each other, so their times add up.
        stacks = _row_stacks(busiest)
        is_pooled = busiest.pooled_tables > 0
        hops = is_pooled + stacks + 2 * bool(np.any(each.node_values))
        ids = _seconds(traffic.ids) + self._latency * (SIZE_COLLECTIVES + 2 * is_pooled + stacks)
        embeddings = 2 * (sum(map(_seconds, traffic.gradients)) + self._latency * hops)
        all_reduce = _seconds(traffic.all_reduce) + self._latency * (1 + (busiest.replicas > 0))

        # What the schedule runs beside the dense passes, which hide it for as long as they last.
        beside = ids
        beside += embeddings * (train.pipeline == "semi_sync")
        beside += self._dense_all_reduce * train.semi_sync.delay_dense
        cover = self._dense_passes if overlaps and train.pipeline != "serial" else 0
        hidden = min(beside, cover)
        if overlaps and train.pipeline == "sync":
            hidden += min(self._dense_all_reduce, busiest.update_bytes / MEMORY_BYTES)

        dense = self._dense_passes + self._dense.optimizer_bytes / MEMORY_BYTES
        swaps = np.max(each.swapped_bytes) / SWAPPED_BYTES
        reads = np.max(self._links.node_totals(np.asarray(each.disk_reads))) / DISK_READS
        return StepTime(
            dense=dense,
            tables=float(tables.max()),
            exchanges=float(ids + embeddings + all_reduce - hidden),
            cache_misses=max(float(swaps + reads) - dense * bool(cover), 0),
            host=HOST_SECONDS if self._workers > 1 else LONE_HOST_SECONDS,
        )

    @cached_property
    def prices(self) -> np.ndarray:
        """The seconds [fields] that each unit of `StepWork` adds, if every worker does it."""
        amount = 1e9  # enough not to be lost in the rounding of the dense model's time
        usual = StepWork(pooled_row_tables=1, row_ids=amount)  # sums in fp32, and long messages

        def seconds(work: np.ndarray) -> float:
            everywhere = np.tile(work + usual, (self._workers, 1))
            return self.step_time(everywhere, overlaps=False).device

        units = amount * np.eye(len(StepWork._fields))
        return (np.array([seconds(unit) for unit in units]) - seconds(0 * units[0])) / amount

    def _sum_bytes(self, each: StepWork) -> int:
        """Return the mean size of a pooled sum and its gradient, as `PooledSharding` has them."""
        gradient = BF16_BYTES if self._allows_bf16_sums else FLOAT_BYTES
        return (gradient + (FLOAT_BYTES if np.any(each.pooled_row_tables) else gradient)) // 2

    def _table_seconds(self, each: StepWork, traffic: Traffic) -> np.ndarray:
        """Return what each worker's tables take [workers], with the collectives' own copies."""
        delivered = (traffic.ids.received + traffic.embeddings_and_gradients.received).sum(axis=0)
        delivered += (self._dense.all_reduced + each.all_reduced) * (self._workers > 1)
        memory_bytes = each.memory_bytes + self._sum_bytes(each) * each.memory_values
        # Rows are looked up twice: by their owner, and by the worker that asked for them.
        lookups = 2 * _row_stacks(each) + (each.lengths > 0) + (each.replicas > 0) + each.caches
        return np.asarray(
            (memory_bytes + COPY_PASSES * delivered) / MEMORY_BYTES + LOOKUP_SECONDS * lookups
        )

    def _traffic(self, work: np.ndarray) -> Traffic:
        each = StepWork(*work.T)
        is_narrowed = self._config.train.exchange == "bf16"
        sum_bytes = BF16_BYTES if is_narrowed else self._sum_bytes(each)
        row_padding = self._footprint.padding(each.row_ids)
        row_bytes = row_padding * (BF16_BYTES if is_narrowed else FLOAT_BYTES)
        ids = ID_BYTES * each.ids * self._footprint.padding(each.ids)
        ids += ROW_ID_BYTES * each.row_ids * row_padding
        links = self._links
        return Traffic(
            ids=links.all_to_all(LENGTH_BYTES * each.lengths + ids),
            gradients=[
                links.all_to_all(np.multiply(sum_bytes, each.values)),
                links.all_to_all(row_bytes * each.row_values),
                *links.hierarchical(np.multiply(sum_bytes, each.node_values)),
            ],
            all_reduce=links.all_reduce(self._dense.all_reduced + np.max(each.all_reduced)),
        )


def _row_stacks(work: StepWork) -> float:
    """Return how many stacks exchange rows. By-rows tables are taken to be of one width."""
    return (work.by_rows_tables > 0) + work.unpooled_tables


def _seconds(flow: Flow) -> float:
    """A collective takes as long as its busiest link. The two kinds work at the same time."""
    return float(np.max(flow.busiest / LINK_BYTES))
