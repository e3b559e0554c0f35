"""The `train` command, from a checked config to a finished run.

This process is the driver. It needs no GPU, and no training step waits for it. It prepares the
folder, the data and the cluster, and hands over to `Run` in `job.py`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from actors.cluster import connection, placement
from actors.cluster.signals import Signals
from actors.tracking.reporter import Reporter
from actors.tracking.run_folder import OnMetrics, RunFolder, with_absolute_paths
from actors.tracking.terminal import Terminal
from actors.train.datasets import Datasets
from actors.train.job import Run
from actors.train.publisher import Publisher
from actors.train.resume import ResumePolicy
from trainer.checkpoint.pretrained.loading import check_pretrained
from trainer.config import Config
from trainer.core.errors import RunError
from trainer.core.sections.cluster import ClusterConfig
from trainer.io.outage import trust_address
from trainer.models.trial import check_own_model, check_own_objective
from trainer.tasks.build import build_task

Connect = Callable[[ClusterConfig], AbstractContextManager[connection.Embedded | None]]


def train(
    config: Config,
    terminal: Terminal | None = None,
    connect: Connect | None = None,
    on_metrics: OnMetrics | None = None,
) -> None:
    """Train the config's model in `run.dir`, resuming if that folder has a checkpoint.

    The other arguments are for `service.py`, which reports to a caller and keeps its cluster.
    """
    connection.check_working_directory()
    if connection.in_job():
        # An outage may be why the job was restarted, so a silent store is not taken for a typo.
        trust_address()
    config = with_absolute_paths(config)
    terminal = terminal or Terminal()
    connect = connect or connection.connect
    signals = Signals()
    folder = RunFolder(config, terminal.warn, on_metrics)
    terminal.say(f"Run folder: {folder.root}")
    datasets = Datasets(config, folder, terminal)
    config = datasets.config
    check_own_model(config.model_spec)
    check_own_objective(config.model_spec, build_task(config), config.checkpoint.best)

    with folder.locked(), Publisher(config, terminal) as publisher:
        resume = ResumePolicy(config, folder, terminal)
        start = resume.start()
        check_pretrained(config, start, terminal.say)
        datasets.prepare(start)
        if start and (step := resume.finished_at(datasets.fingerprints())):
            datasets.check_finished(start)
            publisher.publish_result()
            terminal.finished(step)
            return
        folder.remove_damaged_cache()
        with datasets.taking_checksums():
            with (
                connect(config.cluster) as embedded,
                signals.handled(),
                Reporter(folder, terminal) as reporter,
            ):
                resolved = placement.resolve_on_cluster(config.cluster, terminal.warn)
                config = config.model_copy(update={"cluster": resolved})
                run = Run(config, folder, datasets, resume, reporter, publisher, terminal, signals)
                try:
                    run.execute(embedded)
                except RunError as error:
                    if hint := resume.resume_hint():
                        error.add_note(hint.strip())
                    raise
            datasets.finish(resume.catalog)
