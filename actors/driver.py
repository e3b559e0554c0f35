"""The driver: the story of a run. It needs no GPU, and no step waits for it."""

from contextlib import suppress

from actors import cluster, placement
from actors.group import Workers, start_workers
from actors.inputs import Inputs
from actors.origin import Origin
from actors.pauses import Pauses
from actors.reporter import Reporter
from actors.run_folder import RunFolder, with_absolute_paths
from actors.saver import Saver
from actors.signals import Signals
from actors.terminal import Terminal
from trainer.checkpoint.manifest import Damaged
from trainer.checkpoint.saves import Saves
from trainer.config import Config
from trainer.embeddings.planner import make_plan
from trainer.errors import Lost, RunError, UserError


def train(config: Config) -> None:
    config = with_absolute_paths(config)
    folder, terminal, signals = RunFolder(config), Terminal(), Signals()
    terminal.say(f"Run folder: {folder.root}")
    inputs = Inputs(config, folder, terminal)

    with folder.locked():
        origin = Origin(config, folder, terminal)
        inputs.generate(origin.start())
        if step := origin.finished_at(inputs.fingerprints):
            terminal.finished(step)
            return
        with (
            cluster.connect(config.cluster) as embedded,
            signals.handled(),
            Reporter(folder, terminal) as reporter,
        ):
            resolved = placement.resolve(config.cluster, cluster.gpus())
            config = config.model_copy(update={"cluster": resolved})
            run = _Run(config, folder, inputs, origin, reporter, terminal, signals)
            try:
                run.until_finished(embedded)
            except RunError as error:
                raise RunError(f"{error}{origin.way_back()}") from None
        inputs.finish()


class _Run:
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

    def until_finished(self, embedded: cluster.Embedded | None) -> None:
        """Any error but a lost worker or a damaged checkpoint would only come again."""
        restarts, limit = 0, self._config.cluster.max_restarts
        while True:
            try:
                with start_workers(self._config.cluster, embedded, restarts > 0) as workers:
                    return self._attempt(workers)
            except Damaged as damaged:
                self._origin.discard(damaged)
            except Lost as lost:
                if self._signals.received:
                    self._terminal.warn(f"{lost} Nothing more can be saved.")
                    self._signals.exit_if_received()
                if (restarts := restarts + 1) > limit:
                    raise RunError(f"{lost}\ncluster.max_restarts allows only {limit}.") from None
                self._reporter.restart(lost, restarts, limit)

    def _attempt(self, workers: Workers) -> None:
        config, origin, reporter = self._config, self._origin, self._reporter
        start = origin.start(self._inputs.fingerprints)
        with self._folder.probe() as token:
            workers.check_shared(self._folder.root, token)
        splits = self._inputs.splits(workers, start)
        plan = make_plan(config, workers.describe(config), splits.bag_lengths)
        self._terminal.plan(plan, config.train.compile)
        workers.build(config, plan, splits, start)

        origin.announce(start)
        reporter.begin(config, plan, splits.epoch_steps(config), start)
        origin.catalog.prune(config.checkpoint)  # a save that was cut short may fill the disk
        saves = Saves(origin.catalog, config, splits, self._inputs.fingerprints, start)
        saver = Saver(config.checkpoint, saves, workers, reporter, self._folder)
        with self._signals.deferred():
            try:
                self._fit(workers, saver, Pauses(config, splits.epoch_steps(config)))
            except (UserError, RunError) as error:
                if not isinstance(error, Lost):  # a snapshot from before it is still good
                    with suppress(RunError):
                        workers.finish_writing()
                raise
        if self._signals.received:
            self._terminal.say(f"Stopped at step {reporter.progress.step}.{origin.way_back()}")
            self._signals.exit_if_received()
        saves.finish(reporter.progress)
        reporter.finish()

    def _fit(self, workers: Workers, saver: Saver, pauses: Pauses) -> None:
        reporter, progress = self._reporter, self._reporter.progress

        def interrupted() -> bool:
            return bool(self._signals.received)

        def wants_save() -> bool:
            return interrupted() or saver.is_overdue()

        with self._terminal.progress(progress.step, pauses.last):
            while True:
                if pauses.saves(progress.step) or wants_save():
                    saver.save()
                due = pauses.validates(progress.step) and not (progress.valid or interrupted())
                if due and (scored := workers.evaluate("valid", interrupted)):
                    saver.validated(reporter.evaluation("valid", scored))
                if progress.step >= pauses.last or interrupted():
                    break
                for report in workers.train(pauses.after(progress.step), wants_save):
                    reporter.training(report)
        saver.finish()
        due = "test" in self._inputs.fingerprints and not interrupted()
        if due and (scored := workers.evaluate("test", interrupted)):
            reporter.evaluation("test", scored)
