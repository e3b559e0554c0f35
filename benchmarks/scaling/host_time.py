"""The host's time to issue a step on two ranks, without its waits, beside stock TorchRec."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import mean, median

import torch

from benchmarks.harness import cli
from benchmarks.harness.batches import generated_splits
from benchmarks.harness.measurement import losses_agree
from benchmarks.harness.ranks import on_ranks
from benchmarks.harness.report import Row, median_and_range, print_table
from benchmarks.scaling.host_clock import cpu_clock_tick
from benchmarks.scaling.host_sides import WORKERS, HostSide, config_of, run_rank
from benchmarks.scaling.traffic import describe_shardings
from benchmarks.stock.variants import matching, variants_of
from benchmarks.workloads import SMALL_SETTINGS, WORKLOADS, device_for
from trainer.planner.planner import make_plan
from trainer.planner.topology import this_machine
from trainer.training.schedules import pipeline_depth

# DDP times its first 10 steps, and waits for their events up to the 11th.
LEAST_WINDOW = 12
DEFAULT_PEERS = ("*/bf16/eager", "*/bf16/graphed")
COMPARED_CLOCKS = {"cpu": "Host CPU", "unwaited": "Wall outside waits"}  # fields of `Seconds`

Ranks = Sequence[HostSide]  # one side, as each rank measured it


def main() -> None:
    parser = cli.new_parser(f"{__doc__} train.batch_size is that of one rank.")
    cli.add_small(parser)
    cli.add_stock(parser, default=" and ".join(DEFAULT_PEERS))
    parser.add_argument("--window", type=int, default=LEAST_WINDOW, help="a peer's timed steps")
    options = parser.parse_args()
    if options.window < LEAST_WINDOW:
        parser.error(f"--window must be at least {LEAST_WINDOW}")
    workload = replace(WORKLOADS["dcn"], peers=("base", "sparse_dist"))
    if options.small:
        workload = workload.small().with_settings(SMALL_SETTINGS)
    workload = workload.with_settings(options.overrides)
    known = variants_of(workload)
    variants = matching(known, options.stock or DEFAULT_PEERS)
    if not variants:
        parser.error(f"--stock matches none of {', '.join(map(str, known))}")

    tick_ms = 1000 * cpu_clock_tick()
    if tick_ms > 1:
        print(
            f"This kernel samples CPU time every {tick_ms:.0f} ms, which makes it noisy. Go by the "
            "wall time outside waits, or raise --window.\n",
            flush=True,
        )
    config = config_of(workload, options.window)
    devices = [device_for(config)] * WORKERS  # the ranks share a GPU if there are too few
    on_gpu = devices[0].type == "cuda"
    if on_gpu and torch.cuda.device_count() >= WORKERS:
        devices = [torch.device("cuda", rank) for rank in range(WORKERS)]
    placement = {"device": devices[0].type, "gpus_per_worker": len(set(devices)) / WORKERS}
    cluster = config.cluster.model_copy(update=placement)
    with tempfile.TemporaryDirectory() as scratch:
        splits = generated_splits(config, scratch)
        machines = [this_machine(cluster, "local", WORKERS, scratch)] * WORKERS
        plan = make_plan(config, machines, splits.id_statistics, pipeline_depth(config.train))
        by_rank = on_ranks(devices, partial(run_rank, config, plan, splits, variants))

    ours, *peers = zip(*by_rank, strict=True)
    hardware = f"{len(set(devices))} {torch.cuda.get_device_name()}" if on_gpu else "CPU"
    print(
        f"{WORKERS} ranks on {hardware}, {os.cpu_count()} cores. "
        f"Tables: {describe_shardings(plan)}. "
        "Stock has those that are not cut by rows whole, where their first shard is.\n"
    )
    print_table(table(ours, peers), notes(peers))
    if mismatches := list(loss_mismatches(ours, peers)):
        sys.exit("\n".join(mismatches))


def table(ours: Ranks, peers: Sequence[Ranks]) -> list[Row]:
    """Return a row for each side, with the times of its slowest rank."""
    rows = []
    for ranks in (ours, *peers):
        row = {"Side": ranks[0].name}
        for clock, heading in COMPARED_CLOCKS.items():
            step_ms = _slowest_rank_ms(ranks, clock)
            best_peer_ms = min(median(_slowest_rank_ms(peer, clock)) for peer in peers)
            row[f"{heading}, ms a step (range)"] = median_and_range(step_ms, ".2f")
            row[f"{heading}, over stock's best"] = f"{median(step_ms) / best_peer_ms:.2f}"
        row["Wall, ms"] = f"{median(_slowest_rank_ms(ranks, 'wall')):.1f}"
        row["Mean loss"] = f"{_mean_loss(ranks):.4f}"
        rows.append(row)
    return rows


def notes(peers: Sequence[Ranks]) -> Iterator[str]:
    """Say where a peer waited without the clock stopping."""
    for ranks in peers:
        if missed := ", ".join(sorted({line for side in ranks for line in side.missed_waits})):
            yield f"{ranks[0].name}'s wall time outside waits is too high, by those at {missed}."


def loss_mismatches(ours: Ranks, peers: Sequence[Ranks]) -> Iterator[str]:
    """Describe each peer whose loss differs from Shardline's."""
    our_loss = _mean_loss(ours)
    for ranks in peers:
        loss = _mean_loss(ranks)
        if not losses_agree([our_loss], [loss]):
            yield f"{ranks[0].name} has the loss {loss}, and Shardline {our_loss}."


def _slowest_rank_ms(ranks: Ranks, clock: str) -> list[float]:
    return max((side.step_ms(clock) for side in ranks), key=median)


def _mean_loss(ranks: Ranks) -> float:
    return mean(side.loss for side in ranks)


if __name__ == "__main__":
    main()
