"""The `plan` command: prints a config's sharding plan and its predicted step, without training.

It plans for this machine, for a running Ray cluster, or for a cluster that flags describe.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from actors.cluster import connection, placement
from actors.tracking.run_folder import with_absolute_paths
from actors.tracking.terminal import Terminal
from actors.train.following import other_files
from actors.train.worker_group import start_workers
from trainer.checkpoint.pretrained.loading import first_rows_held
from trainer.config import Config
from trainer.core.errors import NoDataError, UserError
from trainer.data.discovery.finding import find_data
from trainer.data.following.first_files import from_first_files
from trainer.data.id_statistics import IdStatistics
from trainer.data.preparation.prepare import HEAD_ROWS, first_rows
from trainer.data.sources.file_slice import FileSlice
from trainer.data.synthetic import drawn_groups
from trainer.data.transforms.encoder import Encoder
from trainer.embeddings.plan import Machine
from trainer.models.trial import check_own_model, check_own_objective
from trainer.planner.costs.step_time import CostModel
from trainer.planner.planner import make_plan
from trainer.planner.summary import step_rows, table_rows, traffic_rows, worker_rows
from trainer.planner.topology import this_machine
from trainer.runtime import gpus
from trainer.tasks.build import build_task
from trainer.training.schedules import pipeline_depth


@dataclass(frozen=True)
class Described:
    """A cluster that the user has only described, to plan for before they have it."""

    nodes: int
    gpus: int  # of each node, as are the RAM and the disk
    gpu_gb: float
    ram_gb: float
    disk_gb: float

    def machines(self) -> list[Machine]:
        """Return a `Machine` for each GPU, as each gets a worker."""
        gpu = int(1e9 * self.gpu_gb)
        ram = int(1e9 * self.ram_gb)
        disk = int(1e9 * self.disk_gb)
        return [
            Machine(f"node{node}", "cuda", gpu, ram, disk, "unknown")
            for node in range(self.nodes)
            for _ in range(self.gpus)
        ]


def plan(config: Config, described: Described | None, as_json: bool) -> None:
    """Print the plan as tables or as JSON. Notes and warnings go to standard error."""
    config = with_absolute_paths(config)
    notes = Terminal(stderr=True)
    config, statistics, rows = _survey_data(config, notes)
    statistics = replace(statistics, held=first_rows_held(config, None))
    check_own_model(config.model_spec)
    check_own_objective(config.model_spec, build_task(config), config.checkpoint.best)
    machines = described.machines() if described else _machines(config, notes.warn)
    result = make_plan(config, machines, statistics, pipeline_depth(config.train), rows)
    for warning in result.warnings:
        notes.warn(warning)
    costs = CostModel.of(config, machines, statistics)
    # The cost model's rates are a GPU's, and say nothing of a CPU's step.
    step = costs.predict(result) if machines[0].device == "cuda" else None
    as_dict = result.to_dict()
    if as_json:
        prediction = {
            "step_ms": step and 1000 * step.seconds,
            "samples_per_second": step and config.train.batch_size / step.seconds,
            "bound_by": step and step.bound_by,
        }
        print(json.dumps(as_dict | prediction, indent=2))
        return
    terminal = Terminal()
    terminal.table(table_rows(as_dict))
    terminal.table(worker_rows(as_dict))
    terminal.say(
        "Bytes include optimizer state, and count every row as touched. A worker's RAM and disk "
        "stand beside its whole node's. Its libraries take about 1 GB more."
    )
    if len(machines) > 1:
        terminal.table(traffic_rows(costs.traffic(result)))
    if step:
        terminal.table(step_rows(step, config.train.batch_size))
        terminal.say(
            "The prediction is for an H100 to each worker, with data that is always ready. It was "
            "fitted to runs on one GPU, and has not been compared with several."
        )


def _machines(config: Config, warn: Callable[[str], None]) -> list[Machine]:
    """Describe the workers that a run would get. On a cluster, this starts them briefly."""
    if connection.address(config.cluster):
        with connection.connect(config.cluster) as embedded:
            resolved = placement.resolve_on_cluster(config.cluster, warn)
            with start_workers(resolved, embedded, recovering=False) as workers:
                return workers.describe(str(config.storage_dir))
    usable = placement.usable_gpus_here(config.cluster, "cluster.device", warn)
    resolved = placement.resolve(config.cluster, usable)
    assert resolved.workers
    if resolved.device == "cuda" and resolved.workers > usable * int(1 / resolved.gpus_per_worker):
        raise UserError(
            f"cluster.workers: this machine's {usable} GPUs do not hold {resolved.workers}. "
            "To plan for other machines, describe them with --nodes and --gpus."
        )
    first = gpus.survey().usable[0].index if resolved.device == "cuda" else 0
    machine = this_machine(resolved, "local", resolved.workers, str(config.storage_dir), first)
    return [machine] * resolved.workers


def _survey_data(config: Config, notes: Terminal) -> tuple[Config, IdStatistics, int | None]:
    """Return the config as the data completes it, the statistics of its ids, and the rows.

    Those are None unless the files say how many they have.
    """
    if config.data.generate:
        return config, generated_statistics(config), config.data.generate.train_rows
    only_train = config.data.model_copy(update={"valid": [], "test": []})
    spec = config.model_copy(update={"data": only_train}).data_spec
    find = partial(find_data, spec, notes.say)
    try:
        if config.data.follow:  # as the run does, which passes over bad and unfinished files
            ignored = other_files(config)
            found = from_first_files(spec, ignored, lambda x: find(train=x), notes.say, waits=False)
        else:
            found = find()
    except NoDataError as error:
        notes.warn(f"{error} Each bag is taken to hold its max_length of ids, or else one.")
        lengths = {name: float(x.max_length or 1) for name, x in config.features.items()}
        # The plan hardly depends on these.
        assumed = {"center": 1.0, "scale": 1.0, "classes": ["0", "1"]}
        tasks = {
            label: task.model_copy(update={key: assumed[key] for key in task.unfitted})
            for label, task in config.tasks.items()
        }
        return config.model_copy(update={"tasks": tasks}), IdStatistics(lengths), None
    encoder = Encoder.of(found.spec)
    samples = (rows for file in found.files["train"] for rows in file.read(encoder))
    data = config.data.model_copy(update={"vectors": found.spec.data.vectors})
    statistics = IdStatistics.measure(encoder, first_rows(samples))
    counts = [file.rows for file in found.files["train"] if isinstance(file, FileSlice)]
    rows = sum(counts) if len(counts) == len(found.files["train"]) and not data.where else None
    rows = None if data.follow else rows
    return config.model_copy(update={"data": data, "tasks": found.spec.tasks}), statistics, rows


def generated_statistics(config: Config) -> IdStatistics:
    """Measure some rows of `data.generate`, without writing them. The bags' lengths are known."""
    generate = config.data.generate
    assert generate
    (drawn,) = drawn_groups(config.data, min(generate.train_rows, HEAD_ROWS), [config.run.seed])
    encoder = Encoder.of(find_data(config.data_spec, lambda _: None).spec)
    names = encoder.locate(drawn.schema.names, "data.generate")
    measured = IdStatistics.measure(encoder, encoder.encode(drawn, names, "data.generate", 0))
    lengths = dict(measured.bag_lengths)
    for name, feature in config.features.items():
        if column := generate.columns.get(names.get(feature.column_or(name), "")):
            mean = column.length / (1 + column.ragged)
            lengths[name] = min(mean, feature.max_length or mean)
    return replace(measured, bag_lengths=lengths)
