"""The `shardline` command and its subcommands. Some are in `prepare`, `scoring` and `serving`.

Each command imports what it needs only once its arguments are checked: torch and Ray take seconds,
which neither `--help` nor a mistake in the config should wait for.
"""

import os
import sys
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from launch import scoring, serving
from launch.config.loader import load_config
from launch.flags import (
    Columns,
    ConfigName,
    Decimal,
    Encoding,
    Format,
    Json,
    Overrides,
    Overwrite,
    Quoting,
    SkipBadRows,
    read_options,
)
from launch.prepare.cli import prepare
from trainer.core.environment import ARROW, unless_set
from trainer.core.errors import RunError, UserError
from trainer.io.outage import warning_of_outages

MAX_DESCRIBED_WORKERS = 4096
# What the install for serving leaves out.
TRAINING_PACKAGES = ("ray", "torchrec", "fbgemm_gpu", "wandb", "deltalake", "aiohttp")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def shardline() -> None:
    """Train recommendation models whose embedding tables outgrow a GPU."""


@app.command()
def init(
    data: Annotated[list[str], Argument(help="Files, globs or URIs, or a folder of splits.")],
    label: Annotated[
        list[str], Option(help="The column of labels, or NAME=SQL.", metavar="COLUMN")
    ],
    output: Annotated[
        str | None,
        Option(help="The YAML file. Default: ratings.yaml for ratings.csv.", metavar="CONFIG"),
    ] = None,
    format: Format = None,
    encoding: Encoding = None,
    columns: Columns = None,
    quoting: Quoting = None,
    decimal: Decimal = None,
    skip_bad_rows: SkipBadRows = False,
    overwrite: Overwrite = False,
) -> None:
    """Sample some data, and write a config that trains on it."""
    reading = read_options(locals())
    from launch.init.writer import config_name, starter_config
    from trainer.io.paths import absolute
    from trainer.outputs.atomic import new_file

    output = config_name(data) if output is None else output
    with new_file(absolute(output), overwrite, inputs=data) as partial:
        text, notes = starter_config(data, label, reading)
        partial.write_text(text, "utf-8")
        load_config(str(partial))  # a config that does not load is never put in place
    print(*notes, f"Wrote {output}. Check it, and then run: shardline train {output}", sep="\n")


app.command()(prepare)


def _cluster_option(text: str, least: float) -> Any:
    """Make one of the options with which `plan` is told of a cluster that is not at hand."""
    return Option(help=text, min=least, max=1e9, rich_help_panel="A cluster that is only described")


@app.command()
def plan(
    config: ConfigName,
    overrides: Overrides = None,
    as_json: Json = False,
    nodes: Annotated[int | None, _cluster_option("Default: 1.", 1)] = None,
    gpus: Annotated[int | None, _cluster_option("In each node. Default: 8.", 1)] = None,
    gpu_gb: Annotated[
        float | None, _cluster_option("Of each GPU. Default: an H100's 85.", 0.1)
    ] = None,
    ram_gb: Annotated[float | None, _cluster_option("Of each node. Default: 2000.", 0.1)] = None,
    disk_gb: Annotated[
        float | None, _cluster_option("Free on each node. Default: 30000.", 0.1)
    ] = None,
) -> None:
    """Print where each table would go, and what each worker would need, without training."""
    checked = load_config(config, overrides or [])
    is_described = any((nodes, gpus, gpu_gb, ram_gb, disk_gb))
    nodes = nodes or 1
    gpus = gpus or 8
    if nodes * gpus > MAX_DESCRIBED_WORKERS:
        raise UserError(f"--nodes times --gpus may be at most {MAX_DESCRIBED_WORKERS:,}.")
    from actors.train import planning

    described = planning.Described(
        nodes=nodes,
        gpus=gpus,
        gpu_gb=gpu_gb or 85,
        ram_gb=ram_gb or 2000,
        disk_gb=disk_gb or 30_000,
    )
    planning.plan(checked, described if is_described else None, as_json)


@app.command()
def train(config: ConfigName, overrides: Overrides = None) -> None:
    """Train a model, on this machine or on the Ray cluster that runs the command."""
    checked = load_config(config, overrides or [])
    from actors.train import driver

    driver.train(checked)


@app.command()
def submit(
    config: ConfigName,
    address: Annotated[str, Option(help="Ray's dashboard, as http://HEAD:8265.", metavar="URL")],
    overrides: Overrides = None,
    include: Annotated[
        list[str] | None, Option(help="Another file or folder for your model.", metavar="PATH")
    ] = None,
    credentials: Annotated[
        bool, Option(help="Pass on your keys for W&B and S3. Ray keeps them with the job.")
    ] = False,
) -> None:
    """Train as a job on a Ray cluster, follow its log, and exit with its code."""
    checked = load_config(config, overrides or [])
    from launch.submit.submit import submit

    sys.exit(submit(checked, address, include or [], credentials))


@app.command()
def report(
    runs: Annotated[list[str], Argument(help="The folders of one or more runs.", metavar="RUN...")],
    output: Annotated[
        str | None,
        Option(help="Default: report.html in a lone run's folder, or else here.", metavar="FILE"),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw a run as one HTML page and say what bounds it, or compare several."""
    from launch.report import command

    command.report(runs, output, overwrite)


@app.command()
def doctor(
    address: Annotated[str | None, Option(help="A Ray head to try.", metavar="HOST:PORT")] = None,
    workers: Annotated[
        int, Option(help="Several also check and time their exchanges.", min=1, metavar="N")
    ] = 1,
    folder: Annotated[
        str | None, Option("--dir", help="Where runs will go: a path or a URI.", metavar="FOLDER")
    ] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"], Option(help="Of the workers.")] = "auto",
    gpus_per_worker: Annotated[
        float, Option(help="A fraction lets workers share a GPU.", min=0.01, max=1)
    ] = 1,
) -> None:
    """Check this machine and a cluster's workers, and name the remedy for each fault."""
    from launch.doctor.checks import Trial, doctor

    trial = Trial(address, workers, device, gpus_per_worker, folder)
    sys.exit(0 if doctor(trial) else 1)


app.command()(scoring.evaluate)
app.command()(scoring.predict)
app.command()(scoring.recommend)
app.command()(scoring.export)
app.command()(serving.serve)


def main() -> None:
    """Run the command. A `UserError` exits with 2 and a `RunError` with 1, with no traceback."""
    os.environ.update(unless_set(ARROW))
    try:
        with warning_of_outages(lambda text: print(f"Warning: {text}", file=sys.stderr)):
            app(prog_name="shardline")
    except (UserError, RunError) as error:
        print(f"Error: {error}", *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except ModuleNotFoundError as error:
        if error.name not in TRAINING_PACKAGES:
            raise
        print(
            f"Error: This command needs {error.name}, which is not installed. With only "
            "requirements-serve.txt, `shardline serve` works. For the other commands, run: "
            "pip install --requirement requirements.txt",
            file=sys.stderr,
        )
        sys.exit(2)
