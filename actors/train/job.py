"""The driver's main loop: it plans, trains, evaluates and saves.

A run may go through several groups of workers. When a worker is lost, a checkpoint turns out to be
corrupt, more workers become available, or keyed tables outgrow the plan, a new group starts from
the newest checkpoint.
"""

import importlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from actors.cluster import connection
from actors.cluster.signals import Signals
from actors.tracking.reporter import Reporter
from actors.tracking.run_folder import RunFolder
from actors.tracking.terminal import Terminal
from actors.train.checkpointer import Checkpointer
from actors.train.datasets import Datasets
from actors.train.publisher import Publisher
from actors.train.recovery import MissingWorkers, Restarts, request_missing_workers
from actors.train.resume import ResumePolicy
from actors.train.triggers import Triggers
from actors.train.worker_group import Workers, start_workers
from trainer.checkpoint.coordinator import SaveCoordinator
from trainer.checkpoint.keyed import saved_counts
from trainer.checkpoint.manifest import CorruptCheckpointError
from trainer.checkpoint.pretrained.loading import first_rows_held
from trainer.checkpoint.pruner import Pruner
from trainer.checkpoint.restore_point import RestorePoint
from trainer.config import Config
from trainer.core.errors import RunError, UserError, WorkerLostError
from trainer.data.splits import Splits
from trainer.embeddings.plan import Plan
from trainer.monitoring.divergence import DivergenceWatch
from trainer.planner.growth import GrowthWatch
from trainer.planner.planner import make_plan
from trainer.training.schedules import pipeline_depth


class _GrowthRequested(Exception):
    """Raised once the run has saved its step, to restart it with this many workers."""

    def __init__(self, workers: int) -> None:
        self.workers = workers


class _PlanOutgrown(Exception):
    """Raised once the run has saved its step, to restart it under a new plan."""


class Run:
    """One `train` command, from when the cluster is there until the summary is written."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        datasets: Datasets,
        resume: ResumePolicy,
        reporter: Reporter,
        publisher: Publisher,
        terminal: Terminal,
        signals: Signals,
    ) -> None:
        self._config = config
        self._folder = folder
        self._datasets = datasets
        self._resume = resume
        self._reporter = reporter
        self._publisher = publisher
        self._terminal = terminal
        self._signals = signals
        self._restarts = Restarts(config.cluster.max_restarts)

    def execute(self, embedded: connection.Embedded | None) -> None:
        """Train to the end, test the chosen model, and write the summary."""
        catalog = self._resume.catalog
        config = self._config.checkpoint
        with Pruner(catalog, config, self._folder.confirm_lock, self._terminal.warn) as pruner:
            self._run_with_restarts(partial(self._train, pruner), embedded, recovering=False)
            if self._has_test() and self._best_is_earlier():
                # This needs new workers: restoring would not reset rows that only later steps
                # touched, as the checkpoint does not contain them.
                self._run_with_restarts(self._test_best, embedded, recovering=True)
            if self._best_is_earlier():
                self._publisher.publish_result()
            pruner.prune(is_saving=False)
            pruner.finish()
        self._reporter.finish(self._resume.best(self._datasets.fingerprints()))

    def _run_with_restarts(
        self,
        attempt: Callable[[Workers], None],
        embedded: connection.Embedded | None,
        recovering: bool,
    ) -> None:
        """Run `attempt` on a group of workers, and on a new group each time it can be retried.

        Errors other than a lost worker or a corrupt checkpoint would only recur, and are raised.
        """
        wanted = self._config.cluster
        while True:
            try:
                with start_workers(wanted, embedded, recovering) as workers:
                    return self._run_attempt(attempt, workers)
            except CorruptCheckpointError as corrupt:
                self._resume.discard(corrupt)
            except _GrowthRequested as grown:
                self._terminal.say(f"Growing to {grown.workers} workers.")
                wanted = wanted.model_copy(update={"workers": grown.workers})
                recovering = True
            except _PlanOutgrown as change:
                self._terminal.say(f"{change} Planning again.")
                recovering = True
            except WorkerLostError as lost:
                self._folder.background.finish()  # a commit may be under way
                if self._signals.received:
                    self._terminal.warn(f"{lost} Nothing more can be saved.")
                    self._signals.exit_if_received()
                self._restarts.count(lost, self._resume.saved_step)
                self._reporter.restart(lost, self._restarts.in_a_row, self._restarts.limit)
                wanted = self._config.cluster
                recovering = True

    def _run_attempt(self, attempt: Callable[[Workers], None], workers: Workers) -> None:
        """Run `attempt` and wait for its background writes. Keep the logs of workers that fail."""
        workers.on_every_poll(self._folder.background.poll)
        try:
            attempt(workers)
            workers.wait_until(lambda: self._folder.background.is_idle)
        except RunError:
            # A node's own logs may vanish with it, as when KubeRay deletes a pod.
            for rank, text in workers.failure_logs().items():
                path = self._folder.write_worker_log(self._reporter.progress.step, rank, text)
                self._terminal.say(f"Worker {rank}'s log: {path}")
            raise

    def _build(
        self, workers: Workers, start: RestorePoint | None
    ) -> tuple[Plan, Splits, GrowthWatch]:
        """Prepare the data, make the plan, and have the workers build and restore the model."""
        importlib.import_module("torch._dynamo")  # for planning, while the workers still start
        with self._folder.probe() as token:
            workers.check_shared(self._folder.root, token)
        splits = self._datasets.splits(workers, start)
        self._folder.record_cache_checksums()
        machines = workers.describe(str(self._config.storage_dir))
        depth = pipeline_depth(self._config.train)
        rows = splits.train_rows
        held = first_rows_held(self._config, start)
        counted = saved_counts(start.manifest) if start else {}
        statistics = replace(splits.id_statistics, held=held, counted=counted)
        plan = make_plan(self._config, machines, statistics, depth, rows)
        self._terminal.plan(plan, self._config.train.compile)
        workers.open_data(splits, self._terminal.warn)
        if warning := workers.build(self._config, plan, start):
            self._terminal.warn_once("model", warning)
        return plan, splits, GrowthWatch(self._config, plan, statistics, depth, rows)

    def _train(self, pruner: Pruner, workers: Workers) -> None:
        """Train on one group of workers, from the newest checkpoint, and then run the test."""
        start = self._resume.start(self._datasets.fingerprints())
        with self._datasets.feeding(workers, start, self._resume.catalog):
            self._train_from(start, pruner, workers)

    def _train_from(self, start: RestorePoint | None, pruner: Pruner, workers: Workers) -> None:
        config = self._config
        resume = self._resume
        reporter = self._reporter
        plan, splits, tables = self._build(workers, start)

        resume.announce(start, splits.order)
        reporter.begin(config, plan, splits, start)
        pruner.prune(is_saving=False)  # a save that was cut short may fill the disk
        saves = SaveCoordinator(
            resume.catalog, pruner, config, splits, self._datasets.fingerprints, start
        )
        watch = DivergenceWatch(start.gains(config) if start else [])
        checkpointer = Checkpointer(
            config.checkpoint, saves, workers, reporter, self._folder, watch, self._terminal
        )
        self._publisher.attach(workers, saves, splits, watch, reporter, start, self._interrupted)
        triggers = Triggers(config, splits.epoch_steps)
        with (
            self._signals.deferred(),
            request_missing_workers(config.cluster, len(plan.machines)) as missing,
        ):
            try:
                extra = self._train_loop(workers, checkpointer, watch, triggers, missing, tables)
                if extra:
                    raise _GrowthRequested(len(plan.machines) + extra)
                if self._has_test() and not (self._interrupted() or self._best_is_earlier()):
                    self._test(workers)
            except (UserError, RunError) as error:
                # A snapshot from before the error is still good.
                if not isinstance(error, WorkerLostError):
                    with suppress(RunError):
                        checkpointer.commit_pending()
                raise
        if self._signals.received:
            self._folder.finish_writing()
            self._terminal.say(f"Stopped at step {reporter.progress.step}.{resume.resume_hint()}")
            self._signals.exit_if_received()
        checkpointer.amend()

    def _train_loop(
        self,
        workers: Workers,
        checkpointer: Checkpointer,
        watch: DivergenceWatch,
        triggers: Triggers,
        missing: MissingWorkers,
        tables: GrowthWatch,
    ) -> int:
        """Train until the end, a signal, or until the run needs other workers or another plan.

        Return how many workers to add, or 0. Each turn of the loop is a pause, with any save and
        validation that is due, and then training up to the next pause. A followed run also pauses
        where a group of files ends, and idles there until it has the next.
        """
        reporter = self._reporter
        progress = self._reporter.progress
        publisher = self._publisher
        following = self._datasets.following
        interrupted = self._interrupted

        def wants_save(is_training: bool = False) -> bool:
            return interrupted() or checkpointer.is_overdue(is_training)

        def growth() -> int:
            return missing.available() if checkpointer.may_save() else 0

        def is_outgrown() -> bool:
            return bool(tables.change) and checkpointer.may_save()

        def wants_pause(is_training: bool = False) -> bool:
            if wants_save(is_training) or is_outgrown() or publisher.is_due(is_training):
                return True
            if publisher.lost_folder:
                return True
            # An extra pause just to grow would change what a semi-synchronous run learns.
            return self._config.train.pipeline != "semi_sync" and growth() > 0

        def wakes_from_idling() -> bool:
            reporter.idling(self._freshness)
            return wants_pause() or growth() > 0

        def save_if_due() -> None:
            if triggers.saves(progress.step) or wants_save():
                checkpointer.save()

        with self._terminal.progress(progress.step, triggers.last_step):
            while True:
                # After a loss spike, validation helps to decide whether the model may be saved.
                if not watch.awaits_validation:
                    save_if_due()
                due = triggers.validates(progress.step) and not (progress.valid or interrupted())
                if due and (report := workers.evaluate("valid", interrupted)):
                    reporter.evaluation("valid", report)
                    watch.validated(report.watched_loss)
                    checkpointer.validated()
                save_if_due()
                # Early stopping waits for a validation outside a spike, which may yet pass.
                best = checkpointer.best() if progress.valid and not watch.is_spiking else None
                if interrupted() or publisher.lost_folder or triggers.ends(progress, best):
                    break
                if publisher.is_due() or publisher.is_planned():
                    publisher.publish()
                if (extra := growth()) or is_outgrown():
                    checkpointer.save()
                    if checkpointer.may_save() and checkpointer.finish(interrupted=False):
                        if not (extra or interrupted()):
                            raise _PlanOutgrown(tables.change)
                        return 0 if interrupted() else extra
                pause = publisher.next_pause(triggers.next_pause(progress.step))
                if following:
                    last = following.last_step(
                        progress.step, publisher.publish_if_ready, wakes_from_idling
                    )
                    if last is None:
                        continue
                    pause = min(pause, last)
                for report in workers.train(pause, partial(wants_pause, is_training=True)):
                    assert report.step_losses
                    watch.observe(report.step, report.step_losses, report.diverged_at)
                    progress.gains = watch.gains
                    tables.observe(report.ids.rows, report.ids.counted)
                    reporter.training(report, workers.decoding_cores, self._freshness)
        ended_early = progress.step < triggers.last_step and not interrupted()
        if ended_early and not publisher.lost_folder and (best := checkpointer.best()):
            self._terminal.say(f"Stopping early: no better validation since step {best.step}.")
        if not (checkpointer.finish(interrupted()) or interrupted()):
            raise watch.error(progress.step)
        if not interrupted() and (publisher.lost_folder or not self._best_is_earlier()):
            publisher.finish()
        return 0

    def _freshness(self) -> dict[str, float]:
        """Return the metrics of how far a followed run, and its published model, are behind."""
        following = self._datasets.following
        figures = following.figures(self._reporter.progress.step) if following else {}
        line = {f"follow/{key}": value for key, value in figures.items()}
        age = self._publisher.age_seconds
        return line if age is None else line | {"publish/age_seconds": age}

    def _test(self, workers: Workers) -> None:
        if report := workers.evaluate("test", self._interrupted):
            self._reporter.evaluation("test", report)

    def _test_best(self, workers: Workers) -> None:
        catalog = self._resume.catalog
        best = self._resume.best(self._datasets.fingerprints()) or catalog.intact[-1]
        self._terminal.say(f"Restoring step {best.step}, the best on validation.")
        self._build(workers, RestorePoint(catalog.folder, best))
        self._test(workers)

    def _best_is_earlier(self) -> bool:
        """Return whether early stopping has chosen a step before the current one."""
        best = self._resume.best(self._datasets.fingerprints())
        return bool(best and best.step < self._reporter.progress.step)

    def _has_test(self) -> bool:
        return "test" in self._datasets.fingerprints()

    def _interrupted(self) -> bool:
        return bool(self._signals.received)
