"""The driver: the story of a run. It needs no GPU, and no step waits for it."""

import shutil

from actors.group import Workers, start_workers
from actors.pauses import pauses, total_steps
from actors.reporter import Reporter
from actors.run_folder import RunFolder, with_absolute_paths
from actors.terminal import Terminal, figure
from actors.tracking import track
from trainer.checkpoint.commit import save_checkpoint
from trainer.config import Config
from trainer.data.dataset import assemble, find_files, unseekable
from trainer.data.encoder import Encoder
from trainer.data.generate import best_auc, generate
from trainer.data.order import Order
from trainer.data.splits import Splits
from trainer.embeddings.planner import make_plan


def train(config: Config) -> None:
    config = with_absolute_paths(config)
    folder, terminal, encoder = RunFolder(config), Terminal(), Encoder.of(config)
    terminal.say(f"Run folder: {folder.path}")

    data = config.data
    if data.generate:
        folder.create()
        data = generate(data, config.run.seed, folder.generated)
    files = find_files(data, encoder)
    folder.create()

    with start_workers(config.cluster) as workers:
        config = config.model_copy(update={"cluster": workers.config})
        folder.write_config(config)
        workers.check_shared(folder.config)
        terminal.converting(len(waiting := unseekable(files)))
        converted = workers.convert(waiting, encoder, folder.cache)
        splits = Splits.measure(config, assemble(files, converted))

        plan = make_plan(config, workers.describe(folder.storage), splits.bag_lengths)
        folder.write_plan(plan)
        terminal.plan(plan, config.train.compile)

        workers.build(config, plan, splits)
        _fit(config, workers, splits, folder, terminal)

    if config.data.generate and data.test:
        best = figure(best_auc(data.test[0], data.label))
        terminal.say(f"The best possible test AUC, that of the planted signal itself, is {best}.")
    shutil.rmtree(folder.own_cache, ignore_errors=True)


def _fit(
    config: Config, workers: Workers, splits: Splits, folder: RunFolder, terminal: Terminal
) -> None:
    epoch_steps = Order.for_training(config, splits.datasets["train"].rows).batches
    with track(config, terminal) as log:
        reporter = Reporter(folder, terminal, log, epoch_steps)
        with terminal.progress(total_steps(config, epoch_steps)):
            for step, save, validate in pauses(config, epoch_steps):
                for report in workers.train(until=step):
                    reporter.training(report)
                if save:
                    save_checkpoint(
                        folder.checkpoints,
                        config,
                        splits.scaling,
                        step,
                        reporter.samples,
                        workers.save,
                    )
                if validate:
                    reporter.evaluation("valid", workers.evaluate("valid"))
        if "test" in splits.datasets:
            reporter.evaluation("test", workers.evaluate("test"))
        reporter.finish()
