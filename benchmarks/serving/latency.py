"""One request's time from raw columns to scores, for a user and 200 candidates, on one thread.

Beside it are the dense model alone and TorchRec's quantised inference modules. It also times a new
process's first answer from an export of 100 GB.
"""

import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import cli
from benchmarks.harness.report import Row, median_and_range, print_table, progress
from benchmarks.serving.cases import Case, dcn, movies
from benchmarks.serving.quantised import QuantisedPeer
from trainer.data.batch import Batch
from trainer.inference.inputs.frames import Frame
from trainer.inference.inputs.reading import for_prediction
from trainer.models.build import blank_batch, forward, shapes_of
from trainer.runtime.cuda_graph import Graph
from trainer.serving.export import Export, TableUpdate

CPU = torch.device("cpu")
GPU = torch.device("cuda:0")
SECONDS = 1.5  # for which a case's sides are timed, in turns
UPDATES = 300
UPDATED_ROWS = 2000  # of each table, in each update
STARTS = 3
LARGEST_ROWS = 40_000_000  # of five of dcn's tables, as in MLPerf: 104 GB in all
# How far a score may be from the plain model's: in fp32, and otherwise as a share of their spread.
EXACT = 1e-5
ROUNDED = 0.25

FIRST_ANSWER = """
import pickle, sys, shardline
request = pickle.load(sys.stdin.buffer)
print(len(shardline.load(sys.argv[1], device="cpu").predict(request)), flush=True)
"""


class Side(NamedTuple):
    """One way to score: a function, and its argument for each request."""

    score: Callable[[Any], Any]
    requests: Sequence[Any]
    is_exact: bool = True


def main() -> None:
    parser = cli.new_parser(__doc__, takes_overrides=False)
    cli.add_small(parser)
    options = parser.parse_args()
    seconds = SECONDS / 10 if options.small else SECONDS
    on_gpu = torch.cuda.is_available() and not options.small
    large = dcn(options.small)
    cases = [
        movies("DCN-v2", "movietweetings"),
        movies("DCN-v2, genres as text", "movietweetings", joined=True),
        movies("DIN", "movietweetings_din"),
        movies("DIN, history of 5", "movietweetings_din", history=5),
        large,
    ]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for n, case in enumerate(cases):
            folder = case.export(Path(scratch, str(n)))
            rows += _compared(case, "CPU", _sides(case, folder, CPU, 0 if n else UPDATES), seconds)
            if on_gpu and case is large:
                name = torch.cuda.get_device_name()
                rows += _compared(case, name, _sides(case, folder, GPU), seconds)
        print_table(rows)
        hollow = dcn(options.small, None if options.small else LARGEST_ROWS)
        _time_start(hollow, hollow.export(Path(scratch, "hollow"), hollow=True))


def _sides(case: Case, folder: Path, device: torch.device, updates: int = 0) -> dict[str, Side]:
    """The first is the dense model alone, as `predict` runs it for a checkpoint."""
    spec = case.config.model_spec
    shapes = shapes_of(spec)
    model = case.saved.model().to(device)

    def dense_in(dtype: torch.dtype) -> Callable[..., Tensor]:
        eager = torch.no_grad()(partial(forward, model, spec, shapes, dtype))
        if device == CPU:
            return eager
        with device:
            blank = blank_batch(shapes, case.batches[0].real)
        graph = Graph(lambda *batch: [eager(*batch)], blank)
        return lambda *batch: graph(*batch)[0]

    def ours(export: Export, requests: Sequence[Any], is_exact: bool = True) -> Side:
        export.warm_up()
        return Side(lambda x: export.predict(x)["score"], requests, is_exact)

    dense = dense_in(torch.float32)
    inputs = [[x.to(device) for x in _plain_inputs(case, batch)] for batch in case.batches]
    export = Export.open(folder, str(device), precision="fp32")
    peer = QuantisedPeer(case, device)
    sides = {
        "The dense model alone": Side(lambda x: dense(*x)[:, 0].cpu().double().sigmoid(), inputs),
        "Shardline": ours(export, case.requests),
        "TorchRec int8, from ready ids": Side(partial(peer, dense), peer.requests, False),
    }
    if updates:
        later = _updated(case, export, updates)
        sides[f"Shardline, after {updates} updates"] = ours(later, case.requests)
    if device != CPU:
        tables = [Frame.of(x, for_prediction(case.saved), ()).table for x in case.requests]
        in_bf16 = Export.open(folder, str(device), precision="bf16")
        sides["Shardline, from an Arrow table"] = ours(export, tables)
        sides["Shardline, bf16"] = ours(in_bf16, case.requests, False)
        sides["Shardline, from an Arrow table, bf16"] = ours(in_bf16, tables, False)
        narrow = partial(peer, dense_in(torch.bfloat16))
        sides["TorchRec int8, from ready ids, bf16"] = Side(narrow, peer.requests, False)
    return sides


def _plain_inputs(case: Case, batch: Batch) -> list[Tensor]:
    """Return the dense model's inputs, which plain PyTorch looks up."""
    pooled = []
    sequences = []
    all_lengths = []
    for n, feature in enumerate(case.config.features.values()):
        lengths, ids = (torch.tensor(x).long() for x in batch.bags(n))
        values = case.values(feature.table, ids)
        if feature.is_sequence:
            padded = torch.zeros(len(lengths), feature.max_length or 0, values.shape[1])
            padded[torch.arange(padded.shape[1]) < lengths[:, None]] = values
            sequences.append(padded)
            all_lengths.append(lengths)
        else:
            pooled.append(torch.segment_reduce(values, feature.pooling, lengths=lengths))
    return [batch.dense, torch.cat(pooled, dim=1), *sequences, *all_lengths]


def _updated(case: Case, export: Export, updates: int) -> Export:
    """Apply updates of random rows, among which are those that are read. No value changes."""
    rng = np.random.default_rng(0)
    state = case.saved.model().state_dict()
    pools = {}
    for name, table in case.config.tables.items():
        assert table.rows
        read = case.read_rows(name).numpy()
        ids = np.union1d(read, rng.integers(table.rows, size=len(read) + 10 * UPDATED_ROWS))
        pools[name] = ids, case.values(name, torch.from_numpy(ids)).numpy()
    spent = []
    for step in range(updates):
        tables = {}
        for name, (ids, values) in pools.items():
            chosen = np.unique(rng.integers(len(ids), size=UPDATED_ROWS))
            tables[name] = TableUpdate(ids[chosen], values[chosen])
        began = time.perf_counter()
        export = export.updated(step, state, tables)
        spent.append(1000 * (time.perf_counter() - began))
    progress(f"{case.name}: an update takes {median_and_range(spent, '.1f')} ms")
    return export


def _compared(case: Case, device: str, sides: Mapping[str, Side], seconds: float) -> list[Row]:
    """Time the sides in turns, and exit if one's scores are not those of the first."""
    scores = {
        name: np.concatenate([np.asarray(side.score(x)) for x in side.requests])
        for name, side in sides.items()
    }
    times: dict[str, list[float]] = {name: [] for name in sides}
    end = time.perf_counter() + seconds
    with _one_thread():
        while time.perf_counter() < end:
            for name, side in sides.items():
                for request in side.requests:
                    began = time.perf_counter()
                    side.score(request)
                    times[name].append(1000 * (time.perf_counter() - began))
    first = next(iter(sides))
    rows = []
    for name, side in sides.items():
        gap = np.abs(scores[name] - scores[first]).max()
        if not gap <= (EXACT if side.is_exact else ROUNDED * scores[first].std()):
            sys.exit(f"{case.name} on {device}: the scores of {name} differ by up to {gap:.1e}.")
        rows.append(
            {
                "Model": case.name,
                "Device": device,
                "Side": name,
                "p50, ms": f"{np.median(times[name]):.2f}",
                "p99, ms": f"{np.quantile(times[name], 0.99):.2f}",
                "Times the dense model": f"{np.median(times[name]) / np.median(times[first]):.2f}",
                "Largest change of a score": f"{gap:.0e}",
            }
        )
        progress(" ".join(rows[-1].values()))
    return rows


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _time_start(case: Case, folder: Path) -> None:
    """Time new processes up to their first answer. Numba has cached its kernels by now."""
    command = [sys.executable, "-c", FIRST_ANSWER, str(folder)]
    seconds = []
    for _ in range(STARTS):
        began = time.perf_counter()
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdin and process.stdout
            process.stdin.write(pickle.dumps(case.requests[0]))
            process.stdin.close()
            if not process.stdout.readline():
                sys.exit("The new process has given no answer.")
            seconds.append(time.perf_counter() - began)
    files = list((folder / "tables").iterdir())
    size = sum(file.stat().st_size for file in files)
    print(
        f"A new process answers from {size / 1e9:.0f} GB in {len(files)} sparse files after "
        f"{median_and_range(seconds, '.2f')} s."
    )


if __name__ == "__main__":
    main()
