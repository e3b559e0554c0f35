"""One worker's share of a run: it builds the tables, the dense model and their pipelines.

It knows nothing of Ray. A worker actor calls it, and all workers call the same methods in the same
order, since most of them issue collectives.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from trainer.checkpoint.contents import read_dense_file, read_generators
from trainer.checkpoint.coordinator import SaveOrder
from trainer.checkpoint.keyed import keyed_bytes, restore_admission, save_keyed
from trainer.checkpoint.pretrained.loading import load_pretrained
from trainer.checkpoint.restore import restore_rows
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.rng import random_state, seed_generators, set_random_state
from trainer.checkpoint.spare_memory import SpareMemory
from trainer.checkpoint.staging import StagingBuffer
from trainer.checkpoint.warm_start.changes import ConfigChanges
from trainer.checkpoint.warm_start.weights import WeightMatch
from trainer.checkpoint.writer import Snapshot
from trainer.config import Config
from trainer.core.sections.optimizer import ScheduleConfig
from trainer.data.batch import Batch
from trainer.data.loader.groups import GroupLoader
from trainer.data.loader.loader import DataLoader, LoaderFactory
from trainer.embeddings.keyed.stats import IdTally, KeyCounts
from trainer.embeddings.plan import Plan
from trainer.embeddings.sharding.collection import ShardedEmbeddings
from trainer.embeddings.tables.dirty import DirtyLevel, ToPublish
from trainer.models.towers import Tower
from trainer.monitoring.divergence import StepLosses, batches_to_rescore
from trainer.monitoring.meter import Meter, Report
from trainer.monitoring.report_tree import ReportTree
from trainer.pipeline.capacities import Capacities
from trainer.pipeline.clock import Moment, seconds_between
from trainer.pipeline.executor import Executor
from trainer.pipeline.lanes import Lane, make_lane
from trainer.pipeline.replay import CYCLE
from trainer.pipeline.schedule import LaneSpec, Schedule
from trainer.pipeline.stage import Stage
from trainer.pipeline.timer import Stopwatch
from trainer.runtime.comm import Communicator
from trainer.runtime.memory_stats import synchronize_and_release
from trainer.tasks.build import build_task
from trainer.training.dense import Dense
from trainer.training.keyed_stages import keyed_results, with_keyed_stages
from trainer.training.retrieval_evaluation import Forwarded, evaluate_retrieval
from trainer.training.schedules import (
    SYNC,
    batches_held,
    rows_for,
    schedule_for,
    with_keyed_tables,
    with_peers,
    with_tiers,
)
from trainer.training.stages import (
    EVALUATION,
    RESULTS,
    TRAINING,
    StepContext,
    made_eager,
    with_peer_stages,
    with_shared_negatives,
)
from trainer.training.stop_barrier import StopBarrier
from trainer.training.tier_stages import tier_results, with_tier_stages

TEXT_STEPS = 128  # between deliveries of new ids' texts, for which the device must be idle


class Trainer:
    """Trains, evaluates and takes snapshots of one worker's shards and its dense model."""

    def __init__(
        self,
        config: Config,
        plan: Plan,
        loaders: LoaderFactory,
        comm: Communicator,
        make_lane: Callable[[LaneSpec, torch.device], Lane] = make_lane,
        start: RestorePoint | None = None,
    ) -> None:
        """`start` is a checkpoint to resume or to warm-start from. Tests replace `make_lane`."""
        self._config = config
        self._plan = plan
        self._loaders = loaders
        self._comm = comm
        self._task = build_task(config)
        self._is_keyed = bool(config.input_schema.keyed)
        self._is_graphed = config.train.is_graphed(comm.device.type != "cpu")
        self.step = start.step if start else 0  # how many steps are done
        self._spare = SpareMemory(plan.spare[comm.rank], comm.device)
        self._staging = StagingBuffer(plan.buffers[comm.rank], comm.device, self._spare)
        self._schedule = schedule_for(config.train)
        self._depth = batches_held(self._schedule)
        seeded = start.seeded(config) if start else config
        self.tables = ShardedEmbeddings(seeded.embedding_spec, plan, comm, self._depth)
        # Free what initialising the rows took, or the dense weights would pin those blocks.
        synchronize_and_release(comm.device)
        training_loader = partial(loaders.loader, "train", comm)
        self._loader = GroupLoader(training_loader) if config.data.follow else training_loader()
        epoch_steps = self._loader.epoch_steps
        last_step = config.train.epochs * epoch_steps
        dense_rates = config.optimizer.dense.rates(self.step, last_step)
        self.dense = Dense(config, self._task, comm, dense_rates)
        if config.optimizer.sparse.schedule != ScheduleConfig():
            for group in self.tables.groups:
                group.backend.follow(group.optimizer.rates(self.step, last_step))
        # A user's model may hold infinities by design, as an attention mask does.
        self._unbounded = {n for n, t in self.dense.tensors().items() if not t.isfinite().all()}
        rescored = batches_to_rescore(config.train.batch_size)
        self._latest_batches: deque[Batch] = deque(maxlen=rescored)
        seed_generators(config.run.seed, self.step, comm.rank)
        self._staging.wait_until_made()
        if start:
            self._restore(start)
        load_pretrained(config, start, self.tables.stores, self.tables.admission)
        synchronize_and_release(comm.device)
        # All schedules share one lane of each name, and with it the memory that it has cached.
        self._lanes = cache(lambda spec: make_lane(spec, comm.device))

        batches = self._loader.batches()
        # On a GPU, timing takes two events for each stage, which the host has to pay for.
        # Each report gets a timed step, and those of graphs keep their place in the cycle.
        intervals = (n for n in range(1, config.train.log_every_steps + 1)[:CYCLE] if not CYCLE % n)
        every = 1 if comm.device.type == "cpu" else max(intervals)
        profiled = config.train.profiled(self.step, epoch_steps)
        self._stopwatch = Stopwatch(comm.device, every, profiled)
        warm_up = SYNC if config.train.semi_sync.warmup_steps else self._schedule
        context = self._context(batches, training=True)
        self._warm_up = self._executor(warm_up, context)
        self._training = self._executor(self._schedule, context, is_lasting=True)

    def train(
        self, until: int, barrier: StopBarrier | None = None, tree: ReportTree | None = None
    ) -> Iterator[Report]:
        """Train up to the global step `until`, or until the barrier stops the run.

        Yield a report every `train.log_every_steps`, and one for any steps left at the end. By
        then the pipeline has drained, so that an evaluation or a snapshot may follow. In a `tree`,
        only a root yields reports, which are the sums of its branch.
        """
        meter = self._meter(training=True)
        tally = self._tally()
        reported = self.step
        reports: deque[Future[Report] | Future[Report | None]] = deque()

        def start_report() -> None:
            meter.ids = tally.take()
            own = self._report(meter)
            reports.append(tree.add(own) if tree else own)

        for batch, logits, *statistics in self._steps(until, barrier or StopBarrier()):
            self.step += 1
            meter.add(self.step, batch, logits)
            if self._is_keyed:
                *statistics, key_counts, evicted = statistics
                tally.add(batch.counts, key_counts, evicted)
                self._keep_texts(batch, key_counts)
                self._spare.leave_room_to_grow(self.tables.admission.growth_bytes)
            self._latest_batches.append(batch)
            if statistics:
                meter.tiers.update(self._traffic(*statistics))
            if self.step % self._config.train.log_every_steps == 0:
                start_report()
                reported = self.step
            while reports and reports[0].done():
                if report := reports.popleft().result():
                    yield report
        if self._is_keyed:
            self.tables.admission.deliver_texts()
        if reported < self.step:
            start_report()
        yield from (total for pending in reports if (total := pending.result()))

    def evaluate(self, split: str, barrier: StopBarrier | None = None) -> Report:
        """Score this worker's share of a split. Nothing about the training changes."""
        loader = self._loaders.loader(split, self._comm)
        if self._config.retrieval:
            return self._rank_items(loader, barrier or StopBarrier())
        is_held_out = split == "valid" and bool(self._config.data.valid_share)
        meter = self._meter(training=False, is_held_out=is_held_out)
        report = self._score(loader.epoch(0), loader.epoch_steps, meter, barrier or StopBarrier())
        states = [state.settled(self._comm) for state in report.metric_states]
        return replace(report, metric_states=states)

    def rescore(self, barrier: StopBarrier | None = None) -> StepLosses:
        """Score the latest training batches again. Nothing about the training changes.

        A step's loss is that of the weights before its update, so no loss has yet shown whether
        the present weights are fit to be saved.
        """
        device = self._comm.device
        meter = self._meter(training=True)
        generators = random_state(device)  # a user's model may draw from them as it scores
        batches = self._latest_batches
        report = self._score(iter(batches), len(batches), meter, barrier or StopBarrier())
        set_random_state(generators, device)
        assert report.step_losses
        return report.step_losses

    def save_sizes(self) -> dict[DirtyLevel, int]:
        """Return the bytes of this worker's rows in a checkpoint, for each `SaveOrder.since`."""
        sizes = [store.dirty_bytes() for store in self.tables.saved_stores]
        sizes.append(keyed_bytes(self.tables.admission))
        return {since: sum(size[since] for size in sizes) for since in DirtyLevel}

    def snapshot(self, save: SaveOrder) -> Snapshot:
        """Copy out this worker's part of a checkpoint, or of a version to publish.

        Training may go on while it is written.
        """
        self._spare.measure(self.tables.admission.growth_bytes())
        is_published = isinstance(save.since, ToPublish)
        prefix = f"{save.prefix}-{self._comm.rank}"
        snapshot = Snapshot(self._staging, save.folder, prefix, is_published)
        dense = self.dense.tensors()
        if is_published:
            dense = {name: x for name, x in dense.items() if name.startswith("model/")}
        else:
            snapshot.add_tensors("random", random_state(self._comm.device))
        if self._comm.rank == 0:
            snapshot.add_tensors("dense", dense, self._unbounded)
        for store in self.tables.saved_stores:
            snapshot.add_store(store, save.since)
        save_keyed(snapshot, self.tables.admission, save.since)
        synchronize_and_release(self._comm.device)
        return snapshot

    def _score(
        self, batches: Iterator[Batch], count: int, meter: Meter, barrier: StopBarrier
    ) -> Report:
        tally = self._tally()
        for batch, logits in self._forward(batches, count, barrier.allows, tally):
            meter.add(self.step, batch, logits)
        meter.ids = tally.take()
        return meter.report(self.step).result()

    def _rank_items(self, loader: DataLoader, barrier: StopBarrier) -> Report:
        began = time.perf_counter()
        tallies = {"item": self._tally(), "query": self._tally()}
        begun = 0  # the barrier counts the batches of all passes

        def encode(tower: Tower, batches: Iterator[Batch], count: int) -> Iterator[Forwarded]:
            nonlocal begun
            first = begun
            begun += count
            return self._forward(
                batches, count, lambda n: barrier.allows(first + n), tallies[tower], tower
            )

        # A cache's budget is for the ids of one training batch.
        merges = not self._plan.caches
        state = evaluate_retrieval(self._config, loader, self._comm, encode, merges)
        state = state.settled(self._comm)
        seconds = time.perf_counter() - began
        return Report.of_retrieval(self.step, seconds, state, tallies["query"].take())

    @torch.no_grad()
    def _forward(
        self,
        batches: Iterator[Batch],
        count: int,
        allows: Callable[[int], bool],
        tally: IdTally,
        tower: Tower | None = None,
    ) -> Iterator[Forwarded]:
        """Run batches in eval mode, and add their ids to the `tally`."""
        self.dense.share_statistics()
        context = replace(self._context(batches, training=False), tower=tower)
        for batch, logits, *statistics in self._executor(self._schedule, context).run(
            count, allows
        ):
            if self._is_keyed:
                tally.add(batch.counts, statistics[-1])
            yield batch, logits

    def _tally(self) -> IdTally:
        return IdTally(self._config.input_schema, self.tables.admission.rows())

    def _keep_texts(self, batch: Batch, counts: KeyCounts) -> None:
        admission = self.tables.admission
        if batch.id_texts:
            arrays = batch.array("ids"), batch.counts.numpy(), counts.is_new.numpy()
            admission.texts.collect(*arrays, batch.texts_of)
        if self.step % TEXT_STEPS == 0:
            admission.deliver_texts()

    def _restore(self, start: RestorePoint) -> None:
        folder = start.folder
        manifest = start.manifest
        comm = self._comm
        # A snapshot is taken with no batch in flight, so its step is the loader's whole state.
        self._loader.load_state_dict({"step": start.step})
        dense = read_dense_file(folder, manifest.dense)
        copies = None
        if not start.resumes:
            changes = ConfigChanges(start.config, self._config)
            match = WeightMatch(changes, dense, self.dense.tensors())
            dense = match.tensors(with_state=start.keeps_state(self._config, "dense"))
            copies = changes.copies
        self.dense.load(dense)
        with_state = start.tables_with_state(self._config)
        restore_rows(folder, manifest, self.tables.stores, with_state, self._staging.size, copies)
        kept = manifest.tables if copies is None else copies
        restore_admission(start, self.tables.admission, kept, with_state, self._staging.size)
        for group in self.tables.groups:
            group.backend.set_updates(start.updates(self._config))
        if start.resumes and len(manifest.random) == comm.size:
            set_random_state(read_generators(folder, manifest.random[comm.rank]), comm.device)

    def _steps(self, until: int, barrier: StopBarrier) -> Iterator[list[Any]]:
        """Yield each step's results. The warm-up of `semi_sync` is a pipeline run of its own."""
        warm_up_end = min(self._config.train.semi_sync.warmup_steps, until)
        if self.step < warm_up_end:
            yield from self._run(self._warm_up, self.step, warm_up_end, barrier)
        if self.step >= warm_up_end:
            yield from self._run(self._training, self.step, until, barrier)

    def _run(
        self, executor: Executor, first: int, end: int, barrier: StopBarrier
    ) -> Iterator[list[Any]]:
        self._stopwatch.first_step = first + 1
        return executor.run(end - first, lambda batches: barrier.allows(first + batches))

    def _meter(self, *, training: bool, is_held_out: bool = False) -> Meter:
        return Meter(
            self._task.as_sampled() if training or is_held_out else self._task,
            self._comm.device,
            training=training,
            weighted=bool(self._config.data.sample_weight),
            own_columns=self.dense.own_columns,
        )

    def _report(self, meter: Meter) -> Future[Report]:
        if self._plan.caches:
            meter.tiers.update(self.tables.caches.gauges())
        return meter.report(self.step, [self._stopwatch.take()])

    def _traffic(self, idle_at: Moment, ready_at: Moment, *counts: Any) -> Counter[str]:
        """Name one batch's statistics of the tiers, which come in the order of `tier_results`."""
        traffic = self.tables.caches.traffic(*counts)
        traffic["stall_microseconds"] = round(1e6 * max(seconds_between(idle_at, ready_at), 0))
        return traffic

    def _context(self, batches: Iterator[Batch], training: bool) -> StepContext:
        features = self._config.features.values()
        retrieval = self._config.retrieval
        return StepContext(
            batches,
            self.tables,
            self.dense,
            self._comm,
            training,
            weighted=[n for n, feature in enumerate(features) if feature.is_weighted],
            copied=len(features) + len(self._config.input_schema.timed),
            target=list(self._config.features).index(retrieval.target) if retrieval else None,
            feature_capacities=Capacities(self._comm.device, lasting=self._is_graphed),
            message_capacities=Capacities(self._comm.device, lasting=self._is_graphed),
            key_capacities=Capacities(self._comm.device, lasting=self._is_graphed),
        )

    def _executor(
        self, schedule: Schedule, context: StepContext, is_lasting: bool = False
    ) -> Executor:
        """One that `is_lasting` runs again after each pause."""
        stages: tuple[Stage, ...] = TRAINING if context.training else EVALUATION
        results: tuple[str, ...] = RESULTS
        if not self.dense.can_be_captured(context.training):
            stages = made_eager(stages, "dense")
        if self._comm.size > 1:
            schedule = with_peers(schedule)
            stages = with_peer_stages(stages)
            if self._config.retrieval and not context.tower:
                stages = with_shared_negatives(stages)
        if self._is_keyed:
            stages = with_keyed_stages(stages, context.training, self._comm.size > 1)
        if self._plan.caches:
            schedule = with_tiers(schedule, self._plan.lookahead)
            stages = with_tier_stages(stages, self._depth, self._plan.uses_disk)
            results = tier_results(self._plan.uses_disk)
        if self._is_keyed:
            schedule = with_keyed_tables(schedule)
            results += keyed_results(context.training)
        stopwatch = self._stopwatch if context.training else None
        shapes = context.shapes if self._is_graphed else None
        # An evaluation may make a cache grow, and so move it.
        keeps = is_lasting and self._comm.size == 1 and not self._plan.caches
        rows = rows_for(schedule, stages)
        return Executor(rows, stages, results, context, self._lanes, stopwatch, shapes, keeps)
