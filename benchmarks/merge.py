"""The merge of dcn's embeddings, five of its tables from the host: ours beside `to` and `cat`.

python -m benchmarks.merge [--gpus N] [--batch-size N]
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate, groupby, starmap
from statistics import median
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import LARGEST
from launch.config.loader import load_config
from trainer.inference import stages
from trainer.inference.all_to_one import AllToOne, ColumnSlice
from trainer.inference.copies import connect
from trainer.inference.memory_model import devices_here
from trainer.inference.options import Options
from trainer.models.build import shapes_of
from trainer.models.interface import Shapes
from trainer.ops import fbgemm
from trainer.pipeline.executor import Executor
from trainer.pipeline.lanes import make_lane
from trainer.pipeline.stage import Stage, stage

WINDOWS = 5
DTYPE = torch.bfloat16

Merger = Callable[[int], Tensor]  # merges so many times, and returns the last result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1, help="that share the other tables")
    parser.add_argument("--batch-size", type=int, default=8192)
    parser.add_argument("--merges", type=int, default=200, help="in each window")
    options = parser.parse_args()
    compare(devices_here(Options(gpus=options.gpus)), options.batch_size, options.merges)


def compare(devices: list[torch.device], batch: int, merges: int) -> None:
    shapes = shapes_of(load_config("mlperf_dcn_v2").model_spec)
    target = devices[0]
    homes = {f"device{n}": device for n, device in enumerate(devices)}
    owners = [
        "host" if name in LARGEST else f"device{n * len(devices) // len(shapes.features)}"
        for n, name in enumerate(shapes.features)
    ]
    whole = torch.randn(batch, shapes.pooled).to(DTYPE)
    features = whole.split([dim for (dim,) in shapes.features.values()], dim=1)
    spans = {}
    found = {}
    for source in dict.fromkeys(owners):
        mine = [n for n, owner in enumerate(owners) if owner == source]
        starts = accumulate((features[n].shape[1] for n in mine), initial=0)
        pairs = zip(mine, starts, strict=False)
        spans[source] = [ColumnSlice(n, range(features[n].shape[1]), start) for n, start in pairs]
        block = torch.cat([features[n] for n in mine], dim=1)
        pinned = source == "host" and target.type == "cuda"
        found[source] = block.pin_memory() if pinned else block.to(homes.get(source, "cpu"))
    for device in devices:
        connect(device, target)

    runs = _runs(owners, spans)
    fused = partial(fbgemm.ops.merge_pooled_embeddings, uncat_dim_size=batch, target_device=target)
    sides = {
        "Shardline's merge, on its lanes": _ours(shapes, spans, found, homes),
        "`Tensor.to` and `cat`": _theirs(runs, found, target, partial(torch.cat, dim=1), {*found}),
        "`Tensor.to` for the host's, and FBGEMM's": _theirs(runs, found, target, fused, {"host"}),
    }
    name = torch.cuda.get_device_name() if target.type == "cuda" else "CPU"
    sizes = ", ".join(f"{block.nbytes / 1e6:.1f} MB from {s}" for s, block in found.items())
    print(f"{name}; {sizes}.\n\n| | ms a merge (range) |\n|---|---|")
    for side, merge in sides.items():
        if not torch.equal(merge(merges).cpu(), whole):
            sys.exit(f"{side} has put the columns in other places.")
        times = [_milliseconds(merge, merges, devices) for _ in range(WINDOWS)]
        print(f"| {side} | {median(times):.3f} ({min(times):.3f} to {max(times):.3f}) |")


def _ours(
    shapes: Shapes,
    spans: dict[str, list[ColumnSlice]],
    found: dict[str, Tensor],
    homes: dict[str, torch.device],
) -> Merger:
    """A scorer's schedule, with only the stages of the merge."""
    target = homes["device0"]
    batch = len(found["host"])
    merge = AllToOne(shapes, [[mine] for mine in spans.values()], target, DTYPE)
    places = {f"places_{source}": "merged" for source in spans}

    @stage(writes=["merged", *places], parts=places)
    def make_room(merge: AllToOne) -> tuple[Any, ...]:
        return merge.allocate(batch)

    @stage(writes=["pooled"], views={"pooled": "merged"})
    def dense(merge: AllToOne, merged: list[Tensor]) -> Tensor:
        return merged[0]

    def sender(index: int, source: str) -> Stage:
        @stage(name=f"send_{source}", reads=[f"places_{source}"], changes=[f"places_{source}"])
        def send(merge: AllToOne, targets: list[Tensor]) -> None:
            merge.send(index, [found[source]], targets)

        return send

    declared = (make_room, dense, *starmap(sender, enumerate(spans)))
    names = {each.name for each in declared}
    schedule = tuple(row for row in stages.schedule(list(spans)) if row.stage in names)
    lanes = cache(lambda spec: make_lane(spec, homes[f"device{spec.device}"]))
    executor = Executor(schedule, declared, ("pooled",), merge, lanes)

    def run(merges: int) -> Tensor:
        for (pooled,) in executor.run(merges):  # noqa: B007
            pass
        return pooled

    return run


def _runs(owners: list[str], spans: dict[str, list[ColumnSlice]]) -> list[tuple[str, slice]]:
    """Return the output's columns from left to right, in as few pieces as can be."""
    by_feature = {span.feature: span for mine in spans.values() for span in mine}
    runs = []
    for source, numbers in groupby(range(len(owners)), owners.__getitem__):
        run = [by_feature[n] for n in numbers]
        runs.append((source, slice(run[0].start, run[-1].start + len(run[-1].columns))))
    return runs


def _theirs(
    runs: list[tuple[str, slice]],
    found: dict[str, Tensor],
    target: torch.device,
    join: Callable[[list[Tensor]], Tensor],
    moved: set[str],
) -> Merger:
    """At its best: one copy for each source, which does not hold up the host."""

    def run(merges: int) -> Tensor:
        for _ in range(merges):
            there = found | {s: found[s].to(target, non_blocking=True) for s in moved}
            merged = join([there[source][:, columns] for source, columns in runs])
        return merged

    return run


def _milliseconds(merge: Merger, merges: int, devices: list[torch.device]) -> float:
    began = time.perf_counter()
    merge(merges)
    for device in devices if devices[0].type == "cuda" else ():
        torch.cuda.synchronize(device)
    return 1000 * (time.perf_counter() - began) / merges


if __name__ == "__main__":
    main()
