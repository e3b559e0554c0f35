"""Plans, trains, evaluates and saves, through as many groups of workers as that takes."""

from collections.abc import Callable
from contextlib import suppress

from actors import cluster
from actors.group import Workers, start_workers
from actors.inputs import Inputs
from actors.origin import Origin
from actors.pauses import Pauses
from actors.reporter import Reporter
from actors.run_folder import RunFolder
from actors.saver import Saver
from actors.signals import Signals
from actors.terminal import Terminal
from trainer.checkpoint.manifest import Damaged
from trainer.checkpoint.saves import Saves
from trainer.checkpoint.start import Start
from trainer.config import Config
from trainer.data.splits import Splits
from trainer.divergence import DivergenceWatch
from trainer.embeddings.plan import Plan
from trainer.embeddings.planner import make_plan
from trainer.errors import Lost, RunError, UserError


class Run:
    """One `train` command, from when the cluster is there until the summary is written."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        inputs: Inputs,
        origin: Origin,
        reporter: Reporter,
        terminal: Terminal,
        signals: Signals,
    ) -> None:
        self._config, self._folder, self._inputs, self._origin = config, folder, inputs, origin
        self._reporter, self._terminal, self._signals = reporter, terminal, signals
        self._restarts = 0

    def until_finished(self, embedded: cluster.Embedded | None) -> None:
        self._recovering(self._train, embedded, again=False)
        if self._has_test() and self._earlier_best():
            # New workers, as a checkpoint leaves out the rows that only later steps have touched.
            self._recovering(self._test_best, embedded, again=True)
        self._reporter.finish(self._origin.best(self._inputs.fingerprints()))

    def _recovering(
        self, attempt: Callable[[Workers], None], embedded: cluster.Embedded | None, again: bool
    ) -> None:
        """Any error but a lost worker or a damaged checkpoint would only come again."""
        config = self._config.cluster
        while True:
            try:
                with start_workers(config, embedded, again or self._restarts > 0) as workers:
                    return attempt(workers)
            except Damaged as damaged:
                self._origin.discard(damaged)
            except Lost as lost:
                if self._signals.received:
                    self._terminal.warn(f"{lost} Nothing more can be saved.")
                    self._signals.exit_if_received()
                self._restarts += 1
                if self._restarts > (limit := config.max_restarts):
                    raise RunError(f"{lost}\ncluster.max_restarts allows only {limit}.") from None
                self._reporter.restart(lost, self._restarts, limit)

    def _build(self, workers: Workers, start: Start | None) -> tuple[Plan, Splits]:
        with self._folder.probe() as token:
            workers.check_shared(self._folder.root, token)
        splits = self._inputs.splits(workers, start)
        self._folder.record_cache_checksums()
        machines = workers.describe(str(self._config.storage_dir))
        plan = make_plan(self._config, machines, splits.bag_lengths)
        self._terminal.plan(plan, self._config.train.compile)
        if warning := workers.build(self._config, plan, splits, start):
            self._terminal.warn_once("model", warning)
        return plan, splits

    def _train(self, workers: Workers) -> None:
        config, origin, reporter = self._config, self._origin, self._reporter
        start = origin.start(self._inputs.fingerprints())
        plan, splits = self._build(workers, start)

        origin.announce(start)
        reporter.begin(config, plan, splits, start)
        origin.catalog.prune(config.checkpoint)  # a save that was cut short may fill the disk
        saves = Saves(origin.catalog, config, splits, self._inputs.fingerprints, start)
        watch = DivergenceWatch(start.gains(config) if start else [])
        saver = Saver(
            config.checkpoint, saves, workers, reporter, self._folder, watch, self._terminal
        )
        with self._signals.deferred():
            try:
                self._fit(workers, saver, watch, Pauses(config, splits.epoch_steps(config)))
                if self._has_test() and not (self._interrupted() or self._earlier_best()):
                    self._test(workers)
            except (UserError, RunError) as error:
                if not isinstance(error, Lost):  # a snapshot from before it is still good
                    with suppress(RunError):
                        workers.finish_writing()
                raise
        if self._signals.received:
            self._terminal.say(f"Stopped at step {reporter.progress.step}.{origin.way_back()}")
            self._signals.exit_if_received()
        saves.finish(reporter.progress)

    def _fit(self, workers: Workers, saver: Saver, watch: DivergenceWatch, pauses: Pauses) -> None:
        reporter, progress, interrupted = self._reporter, self._reporter.progress, self._interrupted

        def wants_save() -> bool:
            return interrupted() or saver.is_overdue()

        def save_if_due() -> None:
            if pauses.saves(progress.step) or wants_save():
                saver.save()

        with self._terminal.progress(progress.step, pauses.last):
            while True:
                # After a spike, the validation has a say in whether the model is fit to be saved.
                if not watch.awaits_validation:
                    save_if_due()
                due = pauses.validates(progress.step) and not (progress.valid or interrupted())
                if due and (scored := workers.evaluate("valid", interrupted)):
                    metrics = reporter.evaluation("valid", scored)
                    watch.validated(metrics["logloss"])
                    saver.validated(metrics)
                save_if_due()
                # Early stopping waits for a validation outside a spike, which may yet pass.
                best = saver.best() if progress.valid and not watch.is_spiking else None
                if interrupted() or pauses.ends(progress, best):
                    break
                for report in workers.train(pauses.after(progress.step), wants_save):
                    assert report.step_losses
                    watch.observe(report.step, report.step_losses, report.diverged_at)
                    progress.gains = watch.gains
                    reporter.training(report)
        if progress.step < pauses.last and not interrupted() and (best := saver.best()):
            self._terminal.say(f"Stopping early: no better validation since step {best.step}.")
        if not (saver.finish(interrupted()) or interrupted()):
            raise watch.error(progress.step)

    def _test(self, workers: Workers) -> None:
        if scored := workers.evaluate("test", self._interrupted):
            self._reporter.evaluation("test", scored)

    def _test_best(self, workers: Workers) -> None:
        catalog = self._origin.catalog
        best = self._origin.best(self._inputs.fingerprints()) or catalog.whole[-1]
        self._terminal.say(f"Restoring step {best.step}, the best on validation.")
        self._build(workers, Start(catalog.folder, best))
        self._test(workers)

    def _earlier_best(self) -> bool:
        best = self._origin.best(self._inputs.fingerprints())
        return bool(best and best.step < self._reporter.progress.step)

    def _has_test(self) -> bool:
        return "test" in self._inputs.fingerprints()

    def _interrupted(self) -> bool:
        return bool(self._signals.received)
