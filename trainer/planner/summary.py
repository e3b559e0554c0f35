"""Summarises a plan as tables of text, for the terminal, W&B and the report.

The tables' and the workers' rows need only plan.json (`Plan.to_dict`), which the report reads.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from trainer.config import Config
from trainer.core.formatting import format_bytes
from trainer.embeddings.plan import Plan, as_ranges
from trainer.planner.cost_model import all_reduce_load, all_to_all_load, step_traffic

Rows = list[dict[str, str]]


def table_rows(plan: dict[str, Any]) -> Rows:
    """Return a row of text cells for each embedding table."""
    return [
        {
            "Table": name,
            "Rows": f"{table['shards'][-1]['rows'][1]:,}",
            "Dim": str(table["shards"][-1]["columns"][1]),
            "Sharding": table["sharding"],
            "Tier": table["storage"],
            "Bytes": format_bytes(table["bytes"]),
            "Workers": _ranges(shard["worker"] for shard in table["shards"]),
        }
        for name, table in plan["tables"].items()
    ]


def worker_rows(plan: dict[str, Any]) -> Rows:
    """Return a row of text cells for each group of workers whose figures read the same.

    RAM and disk show one worker's use, against its whole node's total.
    """
    alike: dict[tuple[tuple[str, str], ...], list[int]] = {}
    for rank, worker in enumerate(plan["workers"]):
        needs = worker["needs"]
        on_gpu = worker["device"] == "cuda"
        ram = needs["ram"] + needs["device"] * (not on_gpu)
        row = (
            {"GPU": f"{format_bytes(needs['device'])} of {format_bytes(worker['memory'])}"}
            if on_gpu
            else {}
        )
        row["RAM"] = f"{format_bytes(ram)} of {format_bytes(worker['node_memory'])}"
        row["Disk"] = f"{format_bytes(needs['disk'])} of {format_bytes(worker['node_disk'])}"
        alike.setdefault(tuple(row.items()), []).append(rank)
    return [{"Workers": _ranges(workers), **dict(row)} for row, workers in alike.items()]


def traffic_rows(config: Config, plan: Plan, bag_lengths: Mapping[str, float]) -> Rows:
    """Return a row of text cells for each kind of exchange in a step, and none for one worker.

    A figure is the most that any one worker sends, or receives, over that kind of link.
    """
    machines = plan.machines
    if len(machines) == 1:
        return []
    traffic = step_traffic(config, plan, bag_lengths)
    both_ways = traffic.gradients + traffic.gradients.T
    loads = {
        "Lengths and ids": all_to_all_load(traffic.lengths + traffic.ids, machines),
        "Embeddings and gradients": all_to_all_load(both_ways, machines),
        "All-reduce": all_reduce_load(traffic.all_reduced, machines),
    }
    return [
        {
            "Busiest worker, each step": exchange,
            "Within its node": format_bytes(load.within_node),
            "Between nodes": format_bytes(load.between_nodes),
        }
        for exchange, load in loads.items()
    ]


def _ranges(numbers: Iterable[int]) -> str:
    """Abbreviate runs, so that 0, 1, 2, 5 becomes "0-2, 5"."""
    runs = as_ranges(sorted(set(numbers)))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
