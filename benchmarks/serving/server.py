"""`shardline serve` at a fixed arrival rate over loopback, with and without updates.

A request is one user and 200 candidates, for the MovieTweetings recipe's DCN-v2. A real run trains
it on random rows, and its deltas and full exports are recorded. One server follows them as they are
played back, and another has the first export. Beside them is `Export.predict` in this process.
"""

import json
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from math import ceil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.harness import cli, command
from benchmarks.harness.report import Row, print_figures, print_table, progress
from benchmarks.serving.cases import GENRES, Request, movies
from benchmarks.serving.load import Outcome, call_at_rate, post_at_rate
from benchmarks.serving.process import Server, serving, wait_for
from benchmarks.serving.recording import Recording
from trainer.io.folder import Folder
from trainer.publishing.index import Index, folder_name
from trainer.serving.export import Export

RECIPE = "movietweetings"
TRAINING_ROWS = 100_000
DELTAS_BETWEEN_FULLS = 4
ROUNDS = 2  # the sides take turns, so that a drift in the machine's speed reaches all
OVERLOAD_RATE = 2000
OVERLOAD_SECONDS = 1.5
TOLERANCE = 1e-6

IN_PROCESS = "`Export.predict`, in process"
STEADY = "Server"
UPDATING = "Server, during updates"


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--rate", type=float, default=150, help="requests a second")
    parser.add_argument("--seconds", type=float, default=16, help="of load on each server")
    parser.add_argument("--every", type=float, default=1, help="seconds between two versions")
    options = parser.parse_args()
    torch.set_num_threads(1)
    requests = movies("DCN-v2", RECIPE).requests
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        published = Path(scratch, "published")
        fixed = Path(scratch, "fixed")
        live = Path(scratch, "live")
        recording = Recording(Path(scratch, "archive"), published)
        run = _start_run(Path(scratch), live, options.every, options.overrides)
        try:
            recording.record(run, live, ceil(options.seconds / options.every) + ROUNDS)
        finally:
            command.kill(run)
        recording.play_next()
        shutil.copytree(published / folder_name("full", _newest_full(published)), fixed)
        steady = stack.enter_context(serving(fixed))
        updating = stack.enter_context(serving(published))
        export = Export.open(fixed)
        export.warm_up()
        for server in (steady, updating):
            wait_for("a server", server.process, server.step)
        _check_scores(steady, export, requests)
        updates = partial(recording.playing, options.every)
        ports = steady.port, updating.port
        _compare(export, requests, *ports, updates, published, options.rate, options.seconds)


def _compare(
    export: Export,
    requests: list[Request],
    steady: int,
    updating: int,
    updates: Callable[[], AbstractContextManager[None]],
    published: Path,
    rate: float,
    seconds: float,
) -> None:
    """Time the sides, and print the results. `steady` and `updating` are the servers' ports."""
    bodies = [json.dumps(request).encode() for request in requests]
    calls = [partial(export.predict, request) for request in requests]
    for port in (steady, updating):
        post_at_rate(port, bodies, rate, 0.3)
    sides: dict[str, list[Outcome]] = defaultdict(list)
    turn = seconds / ROUNDS
    swaps = 0
    turns_with_full = 0
    for n in range(ROUNDS):
        progress(f"Round {n + 1} of {ROUNDS}")
        sides[IN_PROCESS] += call_at_rate(calls, rate, turn / 3)
        sides[STEADY] += post_at_rate(steady, bodies, rate, turn)
        before = _newest_full(published)
        with updates():
            outcomes = post_at_rate(updating, bodies, rate, turn)
        turns_with_full += _newest_full(published) > before
        swaps += len({json.loads(x.body)["version"] for x in outcomes if x.status == 200}) - 1
        sides[UPDATING] += outcomes
    rows = [_row(name, rate, outcomes) for name, outcomes in sides.items()]
    flood = post_at_rate(steady, bodies, OVERLOAD_RATE, OVERLOAD_SECONDS)
    flood_seconds = max(x.planned + x.seconds for x in flood) - min(x.planned for x in flood)
    print_table([*rows, _row("Server, overloaded", OVERLOAD_RATE, flood)])
    added = _ms(sides[STEADY], 50) - _ms(sides[IN_PROCESS], 50)
    ratio = _ms(sides[UPDATING], 99) / _ms(sides[STEADY], 99)
    figures = {
        "added by the server at the median (target: 1 ms)": f"{added:.2f} ms",
        "p99 during updates, over that without (target: 2)": f"{ratio:.2f}",
        "versions swapped in under load": str(swaps),
        "turns in which a new full export came": f"{turns_with_full} of {ROUNDS}",
        "requests answered a second when overloaded": f"{_count(flood, 200) / flood_seconds:,.0f}",
    }
    if _count(flood, 503):
        figures["a refusal's p99"] = f"{_ms(flood, 99, status=503):.2f} ms"
    print_figures(figures)
    if not swaps or not turns_with_full:
        raise SystemExit("Too few versions came for the figures on updates. Raise --seconds.")


def _row(name: str, rate: float, outcomes: list[Outcome]) -> Row:
    answered = _count(outcomes, 200)
    if answered + _count(outcomes, 503) < len(outcomes):
        raise SystemExit(f"{name}: a request got a status other than 200 or 503.")
    return {
        "Side": name,
        "Requests a second": f"{rate:,.0f}",
        "Answered": f"{answered:,} of {len(outcomes):,}",
        "p50, ms": f"{_ms(outcomes, 50):.2f}",
        "p99, ms": f"{_ms(outcomes, 99):.2f}",
        "Longest, ms": f"{_ms(outcomes, 100):.1f}",
    }


def _count(outcomes: list[Outcome], status: int) -> int:
    return sum(outcome.status == status for outcome in outcomes)


def _ms(outcomes: list[Outcome], percentile: float, status: int = 200) -> float:
    seconds = [outcome.seconds for outcome in outcomes if outcome.status == status]
    return 1000 * float(np.percentile(seconds, percentile))


def _start_run(
    scratch: Path, published: Path, every: float, overrides: list[str]
) -> subprocess.Popen[bytes]:
    rng = np.random.default_rng(0)
    rows = TRAINING_ROWS
    movie_ids = rng.integers(10**7, size=40_000)
    table = {
        "label": rng.integers(2, size=rows),
        "user_id": rng.integers(70_000, size=rows),
        "history": list(rng.choice(movie_ids, (rows, 20))),
        "n_prior": rng.integers(100, size=rows),
        "prior_mean_rating": rng.uniform(5, 9, rows),
        "movie_id": rng.choice(movie_ids, rows),
        "year": rng.integers(1950, 2020, size=rows),
        "genres": list(map("|".join, rng.choice(GENRES, (rows, 2)).tolist())),
    }
    pq.write_table(pa.table(table), scratch / "train.parquet")
    settings = [
        f"data.train={scratch / 'train.parquet'}",
        "data.valid=null",
        "data.test=null",
        "wandb.mode=disabled",
        "cluster.device=cpu",
        "cluster.workers=1",
        "train.epochs=1_000_000",
        "train.log_every_steps=10",  # the run looks at the clock for a version as it logs
        # Rows change at any rate. At the recipe's, the random labels would be learnt by heart.
        "optimizer.sparse.lr=0.00001",
        "optimizer.dense.lr=0.00001",
        f"publish.dir={published}",
        f"publish.every_seconds={every}",
        f"publish.max_deltas={DELTAS_BETWEEN_FULLS}",
    ]
    return command.start(RECIPE, scratch / "run", [*settings, *overrides])


def _newest_full(published: Path) -> int:
    return max((entry.number for entry in Index.read(Folder(str(published))).fulls), default=0)


def _check_scores(server: Server, export: Export, requests: list[Request]) -> None:
    for request in requests:
        served = server.scores(request)
        expected = export.predict(request)["score"].to_numpy()
        if not np.allclose(served, expected, rtol=0, atol=TOLERANCE):
            raise SystemExit("The server's scores are not those of `Export.predict`.")


if __name__ == "__main__":
    main()
