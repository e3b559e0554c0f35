"""One worker's share of a run. All workers call the same methods in the same order."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import cache
from pathlib import Path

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
from trainer.pipeline.executor import Executor
from trainer.pipeline.lanes import Lane, make_lane
from trainer.pipeline.schedules import SYNC, Schedule, schedule_for
from trainer.pipeline.stages import EVALUATION, RESULTS, TRAINING, stage_functions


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
        self.tables = ShardedEmbeddings(config, plan, peers)
        self.dense = Dense(config, peers)
        settle(peers.device)
        # All schedules share one lane of each name, and with it the memory that it has cached.
        self._lanes = cache(lambda name: make_lane(name, peers.device))
        self._schedule = schedule_for(config.train)

        reader = self._reader("train", Order.for_training(config, splits.datasets["train"].rows))
        batches = itertools.cycle(reader.epoch(0)) if config.data.in_memory else reader.batches()
        self._warm_up = self._executor(SYNC, batches, training=True)
        self._training = self._executor(self._schedule, batches, training=True)

    def train(self, until: int) -> Iterator[Report]:
        """Train up to a global step, reporting on the way and at the end, and drain."""
        meter = Meter(TRAINING_SCORES, self._peers.device)
        reports: deque[Future[Report]] = deque()
        warm = min(max(self._config.train.semi_sync.warmup_steps, self.step), until)
        runs = self._warm_up.run(warm - self.step), self._training.run(until - warm)
        for batch, logits in itertools.chain(*runs):
            self.step += 1
            meter.add(self.step, batch, logits)
            if self.step % self._config.train.log_every_steps == 0 or self.step == until:
                reports.append(meter.report(self.step))
            while reports and (reports[0].done() or self.step == until):
                yield reports.popleft().result()

    def evaluate(self, split: str) -> Report:
        """Score this worker's share of a split. Nothing about the training changes."""
        rows = self._splits.datasets[split].rows
        order = Order.for_evaluation(self._config, rows, self._peers.size)
        batches = self._reader(split, order).epoch(0)
        meter = Meter(EVALUATION_SCORES, self._peers.device)
        with torch.no_grad():
            for result in self._executor(self._schedule, batches, training=False).run(
                order.batches
            ):
                meter.add(self.step, *result)
        return meter.report(self.step).result()

    def save(self, folder: Path) -> list[Chunk]:
        """Write this worker's part of a checkpoint. The first worker writes what all hold."""
        if self._peers.rank == 0:
            write_dense(folder, self.dense)
        chunks = write_shards(folder, self.tables, self._plan, self._peers.rank)
        settle(self._peers.device)
        return chunks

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
        return Executor(schedule, stages, RESULTS, functions, self._lanes)
