"""The ways to run stock TorchRec, and how `--stock` picks among them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch

from benchmarks.workloads import Workload, device_for

PRECISIONS = ("tf32", "bf16")
MODES = ("eager", "compiled", "graphed")  # graphed is compiled, and replayed as CUDA graphs
CPU_PIPELINES = ("base", "sparse_dist")


@dataclass(frozen=True)
class Variant:
    """One way to run the peer. Its name, which `--stock` matches, is PIPELINE/PRECISION/MODE."""

    pipeline: str  # a key of `pipelines.PIPELINES`
    precision: str
    mode: str
    deduplicates: bool = False  # the ids of sequences; TorchRec has that only on a GPU
    collision_free: str = ""  # the kind of table that takes raw ids, if any does

    def __str__(self) -> str:
        suffix = "".join(f"+{x}" for x in ("dedup" * self.deduplicates, self.collision_free) if x)
        return f"{self.pipeline}/{self.precision}/{self.mode}{suffix}"


def variants_of(workload: Workload) -> list[Variant]:
    """Return all of a workload's peers that this machine can run."""
    config = workload.config()
    on_gpu = device_for(config).type == "cuda"
    modes = [mode for mode in MODES if on_gpu or mode != "graphed"]
    pipelines = [name for name in workload.peers if on_gpu or name in CPU_PIPELINES]
    deduplication = (False, True) if on_gpu and config.input_schema.unpooled else (False,)
    return [
        Variant(pipeline, precision, mode, deduplicates)
        for mode in modes
        for pipeline in pipelines
        for precision in PRECISIONS
        for deduplicates in deduplication
    ]


def matching(variants: Iterable[Variant], patterns: Sequence[str]) -> list[Variant]:
    """Return the variants whose names match any of the shell-style patterns."""
    return [
        variant
        for variant in variants
        if any(fnmatch(str(variant), pattern) for pattern in patterns)
    ]
