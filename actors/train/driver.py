"""The driver: the story of a run. It needs no GPU, and no step waits for it."""

from actors.cluster import connection, placement
from actors.cluster.signals import Signals
from actors.tracking.reporter import Reporter
from actors.tracking.run_folder import RunFolder, with_absolute_paths
from actors.tracking.terminal import Terminal
from actors.train.datasets import Datasets
from actors.train.job import Run
from actors.train.resume import ResumePolicy
from trainer.config import Config
from trainer.core.errors import RunError
from trainer.io.outage import trust_address
from trainer.models.trial import check_own_model


def train(config: Config) -> None:
    connection.check_working_directory()
    if connection.in_job():  # it may have been started again by the very outage that it now meets
        trust_address()
    config = with_absolute_paths(config)
    terminal = Terminal()
    signals = Signals()
    folder = RunFolder(config, terminal.warn)
    terminal.say(f"Run folder: {folder.root}")
    datasets = Datasets(config, folder, terminal)
    config = datasets.config
    check_own_model(config.model_spec)

    with folder.locked():
        resume = ResumePolicy(config, folder, terminal)
        datasets.prepare(resume.start())
        if step := resume.finished_at(datasets.fingerprints()):
            terminal.finished(step)
            return
        folder.remove_damaged_cache()
        with datasets.taking_checksums():
            with (
                connection.connect(config.cluster) as embedded,
                signals.handled(),
                Reporter(folder, terminal) as reporter,
            ):
                resolved = placement.resolve_on_cluster(config.cluster, terminal.warn)
                config = config.model_copy(update={"cluster": resolved})
                run = Run(config, folder, datasets, resume, reporter, terminal, signals)
                try:
                    run.until_finished(embedded)
                except RunError as error:
                    raise RunError(f"{error}{resume.way_back()}") from None
            datasets.finish(resume.catalog)
