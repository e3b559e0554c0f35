"""HSTU's attention on a GPU, forward and backward, beside the Triton kernel of its authors."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from benchmarks.harness import cli
from benchmarks.harness.report import Row, print_table, progress
from benchmarks.sequences.histories import LONGEST, attention_flops, power_law_lengths, rising_times
from trainer.ops.attention import POSITION_BUCKETS, TIME_BUCKETS, hstu_attention
from trainer.runtime.cuda_graph import Graph

PEER = "generative_recommenders.ops.triton.triton_hstu_attention"
TOLERANCE = 2**-6  # of the relative difference between two results in bf16
KERNELS = ("_hstu_attn_fwd", "_hstu_attn_bwd")  # the peer's, each with its autotuner
VARIANTS = {False: "Peer, ms", True: "Peer with TMA, ms"}
TUNING_MS = 10  # for which the peer's autotuner times each of its tilings


@dataclass(frozen=True)
class Shape:
    """A batch of sequences, and the heads that attend within them."""

    batch: int
    heads: int
    dim: int
    max_length: int
    is_power_law: bool = False  # or else all have the greatest length

    def __str__(self) -> str:
        lengths = f"{'up to ' * self.is_power_law}{self.max_length:,}"
        return f"{self.batch} sequences of {lengths}, {self.heads} heads of {self.dim}"


SHAPES = [
    Shape(256, 4, 128, LONGEST, is_power_law=True),
    Shape(256, 8, 64, LONGEST, is_power_law=True),
    *(Shape(128, 4, 64, length) for length in (256, 1024, 4096)),
]


class Problem:
    """Random inputs of one shape in bf16, and each side's attention over them."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        random = np.random.default_rng(0)
        self.lengths = np.full(shape.batch, shape.max_length)
        if shape.is_power_law:
            self.lengths = power_law_lengths(random, shape.batch, shape.max_length)
        self._offsets = torch.tensor([0, *self.lengths.cumsum()], device="cuda")
        self._times = torch.from_numpy(rising_times(random, self.lengths)).cuda()
        size = 4, len(self._times), shape.heads, shape.dim
        *self._qkv, self._given = torch.randn(size, device="cuda", dtype=torch.bfloat16)
        self._biases = [torch.randn(n, device="cuda") for n in (POSITION_BUCKETS, TIME_BUCKETS)]

    def ours(self, with_biases: bool) -> Sequence[Tensor]:
        """Return the result and the gradients."""
        inputs = [x.detach().requires_grad_() for x in self._qkv + self._biases * with_biases]
        q, k, v, *biases = inputs
        extra = [*biases, self._times] * with_biases
        result = hstu_attention(q, k, v, self._offsets, self.shape.max_length, *extra)
        return result.detach(), *torch.autograd.grad(result, inputs, self._given)

    def theirs(self, peer: Any, uses_tma: bool, with_backward: bool = True) -> Sequence[Tensor]:
        inputs = [x.detach().requires_grad_() for x in self._qkv]
        result = peer.triton_hstu_mha(
            self.shape.max_length,
            self.shape.dim**-0.5,
            *inputs,
            self._offsets,
            sort_by_length=self.shape.is_power_law,
            enable_tma=uses_tma,
        )
        if not with_backward:
            return [result.detach()]
        return result.detach(), *torch.autograd.grad(result, inputs, self._given)


class Trial(NamedTuple):
    """One of the tilings among which the peer's autotuner picks."""

    uses_tma: bool
    kernel: str
    tiling: int


def main() -> None:
    parser = cli.new_parser(__doc__, takes_overrides=False)
    parser.add_argument(
        "--peer",
        type=Path,
        metavar="FOLDER",
        help="a checkout of meta-recsys/generative-recommenders; without it, ours runs alone",
    )
    checkout = parser.parse_args().peer
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    if checkout and not (checkout / f"{PEER.replace('.', '/')}.py").is_file():
        parser.error(f"{checkout} has no module {PEER}")

    faults = try_tilings(checkout) if checkout else {}
    rows, notes = compare(checkout, faults)
    print(f"{torch.cuda.get_device_name()}.\n")
    print_table(rows, notes)


def try_tilings(checkout: Path) -> dict[Trial, str]:
    """Compile and check all of the peer's tilings, on all cores. Return each one's fault, or "".

    Its autotuner would compile on one core, and a tiling that crashes would end the benchmark.
    """
    peer = _import_peer(checkout)
    trials = [
        Trial(uses_tma, kernel, index)
        for uses_tma in VARIANTS
        for kernel in KERNELS
        for index in range(len(getattr(peer, kernel).configs))
    ]
    faults: dict[Trial, str] = {}
    while left := [trial for trial in trials if trial not in faults]:
        count = min(os.cpu_count() or 1, 16, len(left))
        with ProcessPoolExecutor(count, get_context("spawn"), max_tasks_per_child=1) as pool:
            for found in pool.map(partial(_try, checkout), [left[n::count] for n in range(count)]):
                faults |= found
        progress({trial: fault for trial, fault in faults.items() if fault})
    return faults


def compare(checkout: Path | None, faults: dict[Trial, str]) -> tuple[list[Row], list[str]]:
    """Time both sides. The peer has no biases, and counts with the faster of its two variants."""
    problems = [Problem(shape) for shape in SHAPES]
    ours = [_graphed_ms(partial(problem.ours, with_biases=False)) for problem in problems]
    rows = []
    for problem, ms in zip(problems, ours, strict=True):
        flops = attention_flops(problem.lengths, problem.shape.heads * problem.shape.dim)
        with_biases = _graphed_ms(partial(problem.ours, with_biases=True))
        figures = {"Shardline, ms": f"{ms:.3f}", "TFLOP/s": f"{flops / ms / 1e9:.0f}"}
        rows.append(
            {"Shape": str(problem.shape), **figures, "With biases, ms": f"{with_biases:.3f}"}
        )
    progress(rows)
    if not checkout:
        return rows, []

    peer = _import_peer(checkout)
    tilings = {kernel: getattr(peer, kernel).configs for kernel in KERNELS}
    best = [float("inf")] * len(problems)
    notes = []
    for uses_tma, heading in VARIANTS.items():
        for kernel, all_of_them in tilings.items():
            sound = [x for n, x in enumerate(all_of_them) if not faults[Trial(uses_tma, kernel, n)]]
            notes.append(f"{heading}: {len(sound)} of {kernel}'s {len(all_of_them)} tilings work.")
            getattr(peer, kernel).configs = sound
            getattr(peer, kernel).cache.clear()  # the variant is no part of its key
        if not all(getattr(peer, kernel).configs for kernel in KERNELS):
            continue
        for n, problem in enumerate(problems):
            theirs = partial(problem.theirs, peer, uses_tma)
            difference = _difference(theirs(), problem.ours(with_biases=False))
            if not difference < TOLERANCE:
                sys.exit(
                    f"{problem.shape}: the two sides differ by {difference:.2g} of their size."
                )
            ms = _graphed_ms(theirs)
            best[n] = min(best[n], ms)
            rows[n] |= {heading: f"{ms:.3f}"}
            progress(
                f"{problem.shape}. {heading}: {ms:.3f}. The results differ by {difference:.1e}."
            )
    for row, our_ms, their_ms in zip(rows, ours, best, strict=True):
        row["Speed over the peer"] = f"{their_ms / our_ms:.2f}"
    return rows, notes


def _difference(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest relative difference, as far as there are tensors `found`."""
    pairs = zip(found, expected, strict=False)
    return float(torch.stack([(a.float() - b).norm() / b.float().norm() for a, b in pairs]).max())


def _graphed_ms(passes: Callable[[], Sequence[Tensor]]) -> float:
    """Return the median replay of a CUDA graph, with the GPU's cache emptied before each."""
    return float(do_bench(Graph(passes, []), warmup=25, rep=150, return_mode="median"))


def _import_peer(checkout: Path) -> Any:
    """Import the peer, and have it tune its kernels anew for each length."""
    sys.path.insert(0, str(checkout))
    importlib.import_module("generative_recommenders.common").set_use_runtime_max_seq_len(True)
    peer = importlib.import_module(PEER)
    for kernel in KERNELS:
        getattr(peer, kernel).do_bench = partial(do_bench, warmup=1, rep=TUNING_MS)
    return peer


def _try(checkout: Path, trials: list[Trial]) -> dict[Trial, str]:
    """Run the trials on small problems, until one crashes and so spoils this process."""
    peer = _import_peer(checkout)
    tilings = {kernel: getattr(peer, kernel).configs for kernel in KERNELS}
    kinds = sorted({(x.heads, x.dim, x.is_power_law) for x in SHAPES})
    problems = [Problem(Shape(16, heads, dim, 256, varies)) for heads, dim, varies in kinds]
    expected = [problem.ours(with_biases=False) for problem in problems]
    faults = {}
    for trial in trials:
        for kernel in KERNELS:
            index = trial.tiling if kernel == trial.kernel else 0
            getattr(peer, kernel).configs = [tilings[kernel][index]]
        faults[trial] = ""
        for problem, ours in zip(problems, expected, strict=True):
            try:
                theirs = problem.theirs(peer, trial.uses_tma, trial.kernel == KERNELS[1])
                if not _difference(theirs, ours) < TOLERANCE:
                    faults[trial] = "its result is wrong"
            except OutOfResources:
                pass  # the autotuner passes over it too, for this shape
            except RuntimeError as error:
                return faults | {trial: str(error).splitlines()[0]}
    return faults


if __name__ == "__main__":
    main()
