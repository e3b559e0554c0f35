"""How soon a new file shows in served scores, and the AUC that daily updates gain.

A live run trains on MovieTweetings' older ratings, and then gets its last days one by one. Each day
is scored over HTTP before its file is delivered. The frozen model is the one before the first day.
"""

import subprocess
import tempfile
import time
from dataclasses import dataclass
from itertools import accumulate
from math import ceil
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.harness import command
from benchmarks.harness.report import median_and_range, print_figures, progress
from benchmarks.quality import runs
from benchmarks.serving.days import cut_by_day, deliver
from benchmarks.serving.process import Server, serving, wait_for
from launch.config.loader import load_config
from trainer.tasks.metrics import EVALUATION_SCORES, AucState

RECIPE = "movietweetings"
REQUEST_ROWS = 200


@dataclass(frozen=True)
class Outcome:
    """One run's AUCs over all days together, and each day's seconds from its file to its scores."""

    frozen_auc: float | None
    daily_auc: float | None
    seconds: list[float]


def main() -> None:
    parser = runs.new_parser(__doc__, seeds=3)
    parser.add_argument("--days", type=int, default=30)
    options = parser.parse_args()
    files = cut_by_day(options.data / RECIPE, options.days)
    outcomes = []
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            outcomes.append(_stream(files, Path(folder), [*options.overrides, f"run.seed={seed}"]))
        progress(outcomes[-1])
    frozen = [x.frozen_auc or 0 for x in outcomes]
    daily = [x.daily_auc or 0 for x in outcomes]
    seconds = [each for x in outcomes for each in x.seconds]
    print_figures(
        {
            "ratings before, and in the days": f"{len(files[0]):,}, {sum(map(len, files[1:])):,}",
            "seconds from a file to its scores": median_and_range(seconds, ".2f"),
            "AUC, frozen": runs.range_cell(frozen),
            "AUC, updated daily": runs.range_cell(daily),
            "gain": runs.range_cell(runs.changes_by_seed(daily, frozen)),
        }
    )


def _stream(files: list[pa.Table], folder: Path, overrides: list[str]) -> Outcome:
    settings = [
        f"data.train={folder}/days",
        "data.valid=null",
        "data.test=null",
        "data.follow=true",
        f"publish.dir={folder}/model",
        "publish.every_seconds=2",
        "wandb.mode=disabled",
        *overrides,
    ]
    config = load_config(RECIPE, settings)
    inputs = [*config.data.dense, *config.features]
    last_steps = accumulate(ceil(len(rows) / config.train.batch_size) for rows in files)
    older, *days = files
    deliver(older, folder / "days", 0)
    run = command.start(RECIPE, folder / "run", settings)
    try:
        with serving(folder / "model") as server:
            _wait_for(next(last_steps), server, run)
            frozen = [_scores(server, day.select(inputs)) for day in days]
            daily = []
            seconds = []
            for number, (day, step) in enumerate(zip(days, last_steps, strict=True), 1):
                daily.append(_scores(server, day.select(inputs)))
                deliver(day, folder / "days", number)
                began = time.perf_counter()
                _wait_for(step, server, run)
                after = _scores(server, day.select(inputs).slice(0, REQUEST_ROWS))
                seconds.append(time.perf_counter() - began)
                if np.array_equal(after, daily[-1][:REQUEST_ROWS]):
                    raise SystemExit(f"Day {number} has not changed the served scores.")
    finally:
        command.kill(run)
    labels = np.concatenate([day["label"].to_numpy() for day in days])
    return Outcome(_auc(frozen, labels), _auc(daily, labels), seconds)


def _wait_for(step: int, server: Server, run: subprocess.Popen[bytes]) -> None:
    wait_for(f"step {step} to be served", run, lambda: server.step() == step)


def _scores(server: Server, rows: pa.Table) -> np.ndarray:
    requests = (rows.slice(n, REQUEST_ROWS) for n in range(0, len(rows), REQUEST_ROWS))
    return np.concatenate([server.scores(x.to_pydict()) for x in requests])


def _auc(scores: list[np.ndarray], labels: np.ndarray) -> float | None:
    probabilities = np.concatenate(scores)
    logits = np.log(probabilities / (1 - probabilities)).astype(np.float32)
    return AucState.of(logits, labels, EVALUATION_SCORES).metrics()["auc"]


if __name__ == "__main__":
    main()
