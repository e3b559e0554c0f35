"""One worker's share of a run. All workers call the same methods in the same order."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.manifest import Chunk
from trainer.checkpoint.write import write_dense, write_shards
from trainer.config import Config
from trainer.data.encoder import Encoder
from trainer.data.order import Order
from trainer.data.reader import Batch, Reader
from trainer.data.splits import Splits
from trainer.dense import Dense
from trainer.embeddings.plan import Plan
from trainer.embeddings.sharded import ShardedEmbeddings
from trainer.memory import settle
from trainer.meter import Meter, Report
from trainer.metrics import EVALUATION_SCORES, TRAINING_SCORES
from trainer.peers import Peers
from trainer.pipeline.clock import Moment, seconds_between
from trainer.pipeline.executor import Executor
from trainer.pipeline.lanes import Lane, make_lane
from trainer.pipeline.schedules import SYNC, Schedule, batches_held, schedule_for, with_tiers
from trainer.pipeline.stages import (
    EVALUATION,
    RESULTS,
    TRAINING,
    stage_functions,
    tier_results,
    with_tier_stages,
)


class Trainer:
    def __init__(
        self,
        config: Config,
        plan: Plan,
        splits: Splits,
        peers: Peers,
        make_lane: Callable[[str, torch.device], Lane] = make_lane,
    ) -> None:
        self._config, self._plan, self._splits, self._peers = config, plan, splits, peers
        self.step = 0
        self._schedule = schedule_for(config.train)
        self._hold = batches_held(self._schedule)
        self.tables = ShardedEmbeddings(config, plan, peers, self._hold)
        settle(peers.device)  # or the dense weights would pin the blocks that made the rows
        self.dense = Dense(config, peers)
        settle(peers.device)
        # All schedules share one lane of each name, and with it the memory that it has cached.
        self._lanes = cache(lambda name: make_lane(name, peers.device))

        reader = self._reader("train", Order.for_training(config, splits.datasets["train"].rows))
        batches = itertools.cycle(reader.epoch(0)) if config.data.in_memory else reader.batches()
        warm_up = SYNC if config.train.semi_sync.warmup_steps else self._schedule
        self._warm_up = self._executor(warm_up, batches, training=True)
        self._training = self._executor(self._schedule, batches, training=True)

    def train(self, until: int) -> Iterator[Report]:
        """Train up to a global step, reporting on the way and at the end, and drain."""
        meter = Meter(TRAINING_SCORES, self._peers.device)
        reports: deque[Future[Report]] = deque()
        warm = min(max(self._config.train.semi_sync.warmup_steps, self.step), until)
        runs = self._warm_up.run(warm - self.step), self._training.run(until - warm)
        for batch, logits, *of_tiers in itertools.chain(*runs):
            self.step += 1
            meter.add(self.step, batch, logits)
            if of_tiers:
                meter.tiers.update(self._traffic(*of_tiers))
            if self.step % self._config.train.log_every_steps == 0 or self.step == until:
                if of_tiers:
                    meter.tiers.update(self.tables.caches.levels())
                reports.append(meter.report(self.step))
            while reports and (reports[0].done() or self.step == until):
                yield reports.popleft().result()

    def evaluate(self, split: str) -> Report:
        """Score this worker's share of a split. Nothing about the training changes."""
        rows = self._splits.datasets[split].rows
        order = Order.for_evaluation(self._config, rows, self._peers.size)
        batches = self._reader(split, order).epoch(0)
        meter = Meter(EVALUATION_SCORES, self._peers.device)
        executor = self._executor(self._schedule, batches, training=False)
        with torch.no_grad():
            for batch, logits, *_ in executor.run(order.batches):
                meter.add(self.step, batch, logits)
        return meter.report(self.step).result()

    def save(self, folder: Path) -> list[Chunk]:
        """Write this worker's part of a checkpoint. The first worker writes what all hold."""
        if self._peers.rank == 0:
            write_dense(folder, self.dense)
        chunks = write_shards(folder, self.tables, self._plan, self._peers.rank)
        settle(self._peers.device)
        return chunks

    def _traffic(self, idle_at: Moment, ready_at: Moment, *counts: Any) -> Counter[str]:
        traffic = self.tables.caches.traffic(*counts)
        traffic["stall_microseconds"] = round(1e6 * max(seconds_between(idle_at, ready_at), 0))
        return traffic

    def _reader(self, split: str, order: Order) -> Reader:
        return Reader(
            self._splits.datasets[split],
            order,
            Encoder.of(self._config),
            self._splits.scaling,
            rank=self._peers.rank,
            workers=self._peers.size,
            pinned=self._peers.device.type != "cpu",
        )

    def _executor(self, schedule: Schedule, batches: Iterator[Batch], training: bool) -> Executor:
        device, stages = self._peers.device, TRAINING if training else EVALUATION
        functions = stage_functions(batches, self.tables, self.dense, device, training=training)
        if not self._plan.caches:
            return Executor(schedule, stages, RESULTS, functions, self._lanes)
        disk = self._plan.uses_disk
        stages = with_tier_stages(stages, self._hold, disk)
        return Executor(with_tiers(schedule), stages, tier_results(disk), functions, self._lanes)
