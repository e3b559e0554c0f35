"""Damaged checkpoints through each way in: scoring, export, a resume and a warm start."""

import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

import shardline
from actors.tracking.run_folder import RunFolder, with_absolute_paths
from actors.tracking.terminal import Terminal
from actors.train.resume import ResumePolicy
from benchmarks.fuzz.cases import Case
from benchmarks.fuzz.files import damage, read_files, write_files
from benchmarks.fuzz.models import RUNS, StoredModel, judge, results
from launch.config.loader import load_config
from trainer.checkpoint.manifest import MANIFEST, CorruptCheckpointError
from trainer.checkpoint.reader import CheckpointReader
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.discovery.finding import find_data
from trainer.data.loader.loaders import Loaders
from trainer.data.preparation.prepare import prepare
from trainer.data.splits import Splits
from trainer.embeddings.plan import Machine, Plan
from trainer.export.export import write_export
from trainer.export.model import DenseProgram
from trainer.planner.planner import make_plan
from trainer.runtime.comm import Communicator
from trainer.serving.export import Export
from trainer.serving.tables import CPU
from trainer.training.schedules import pipeline_depth
from trainer.training.trainer import Trainer

WAYS = ("predict", "export", "resume", "warm start")
STEPS = 3  # that are trained after a restore; the later ones show the optimizer's state


class Target:
    """The checkpoints of some stored `runs`, read in some of the `WAYS`."""

    def __init__(
        self, scratch: Path, runs: Sequence[StoredModel] = RUNS, ways: Sequence[str] = WAYS
    ) -> None:
        self._ways = ways
        self._runs = [_Run(model, scratch) for model in runs]
        self._expected: dict[tuple[_Run, str], Any] = {}
        for run in self._runs:
            write_files(run.files, run.checkpoints)
            self._expected |= {(run, way): run.reader(way)() for way in ways}

    def case(self, random: Random) -> Case:
        run = random.choice(self._runs)
        way = random.choice(self._ways)
        damaged = damage(random, run.files, MANIFEST)

        def read() -> str:
            write_files(damaged.files, run.checkpoints)
            return judge(damaged, run.reader(way), self._expected[run, way], has_checksums=True)

        return Case(f"{way} from {run.model.name}, {damaged.description}", read)


@contextmanager
def _little_ram() -> Iterator[None]:
    """A keyed table sets aside addresses for all of the RAM, which the cap would count as used."""
    tables = [x for name, x in sys.modules.items() if name.startswith("trainer.embeddings.")]
    with ExitStack() as patches:
        for module in (x for x in tables if hasattr(x, "node_ram")):
            patches.enter_context(patch.object(module, "node_ram", lambda: 2**26))
        yield


class _Remarks(Terminal):
    """Prints nothing. A checkpoint that is passed over with a warning counts as refused."""

    def say(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        raise UserError(text)


class _Run:
    """One stored run, whose `checkpoints` each case writes anew."""

    def __init__(self, model: StoredModel, scratch: Path) -> None:
        self.model = model
        self.files = read_files(model.folder / "checkpoints")
        self._scratch = scratch / model.folder.name
        self._folder = self._scratch / "run"
        self.checkpoints = self._folder / "checkpoints"
        self._saved = CheckpointReader.open(str(model.folder)).config
        self._program = cache(partial(DenseProgram, self._saved))

    def reader(self, way: str) -> Callable[[], str]:
        """Return a function that reads the checkpoints, and returns what they come to."""
        readers: dict[str, Callable[[], str]] = {
            "predict": self._predict,
            "export": self._export,
            "resume": partial(self._train, resumes=True),
            "warm start": partial(self._train, resumes=False),
        }
        return readers[way]

    def _predict(self) -> str:
        model = shardline.load(self._folder, device="cpu")
        return results(model, self.model.rows, bool(self._saved.retrieval))

    def _export(self) -> str:
        output = self._scratch / "export"
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        saved = CheckpointReader.open(str(self._folder))
        is_same = saved.config.model_spec == self._saved.model_spec  # tracing takes seconds
        vectors = dict.fromkeys(saved.config.input_schema.keyed)  # which reads the ids' texts
        program = self._program() if is_same else None
        write_export(saved, output, None, vectors, 2**30, program=program)
        return results(Export.open(output), self.model.rows, bool(self._saved.retrieval))

    def _train(self, resumes: bool) -> str:
        """Start as the driver and a lone worker do, and return the losses of the next steps."""
        config, splits, plan = self._setting
        if not resumes:
            places = {"dir": str(self._scratch / "new"), "init_from": str(self._folder)}
            config = config.model_copy(update={"run": config.run.model_copy(update=places)})
        terminal = _Remarks()
        policy = ResumePolicy(config, RunFolder(config, terminal.warn), terminal)
        policy.finished_at({})
        start = policy.start()
        assert start
        policy.announce(start, splits.order)
        try:
            with _little_ram():
                trainer = Trainer(config, plan, Loaders(splits), Communicator(CPU), start=start)
        except CorruptCheckpointError as corrupt:
            policy.discard(corrupt)
            raise  # it should have warned
        return str([report.totals.loss for report in trainer.train(start.step + STEPS)])

    @cached_property
    def _setting(self) -> tuple[Config, Splits, Plan]:
        """The run's config as its data completes it, that data, and the plan for one CPU."""
        settings = [f"run.dir={self._folder}", "train.max_steps=1000", "train.epochs=100"]
        settings += ["train.log_every_steps=1", f"storage.dir={self._scratch}"]
        if self._saved.data.valid == self._saved.data.train:  # as only earlier releases allowed
            settings.append("data.valid=null")
        with chdir(self.model.folder):
            config = with_absolute_paths(load_config("config.yaml", settings))
        quiet = _Remarks().say
        found = find_data(config.data_spec, quiet)
        config = config.with_data_spec(found.spec)
        splits = prepare(found, str(self._scratch / "cache"), quiet)
        machine = Machine("node", "cpu", 2**32, 2**32, 2**40, "ext4")
        plan = make_plan(config, [machine], splits.id_statistics, pipeline_depth(config.train))
        return config, splits, plan
