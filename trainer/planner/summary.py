"""Summarises a plan as tables of text, for the terminal, W&B and the report.

The tables' and the workers' rows need only plan.json (`Plan.to_dict`), which the report reads.
"""

from collections.abc import Iterable
from typing import Any

from trainer.core.formatting import format_bytes
from trainer.embeddings.plan import as_ranges
from trainer.planner.costs.step_time import StepTime
from trainer.planner.costs.traffic import Traffic

Rows = list[dict[str, str]]

STEP_PARTS = {
    "dense": "the dense model",
    "tables": "the busiest worker's tables",
    "exchanges": "waiting for exchanges",
    "cache_misses": "waiting for cache misses",
    "host": "the host's time to issue it",
}


def table_rows(plan: dict[str, Any]) -> Rows:
    """Return a row of text cells for each embedding table."""
    return [
        {
            "Table": name,
            "Rows": f"{table['shards'][-1]['rows'][1]:,}"
            + ", and grows" * table.get("keyed", False),
            "Dim": str(table["shards"][-1]["columns"][1]),
            "Sharding": table["sharding"],
            **({"Exchange": table["exchange"]} if "exchange" in table else {}),  # or an older plan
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


def traffic_rows(traffic: Traffic) -> Rows:
    """Return a row of text cells for each kind of exchange in a step.

    A figure is the most that any one worker sends, or receives, over that kind of link.
    """
    flows = {
        "Lengths and ids": traffic.ids,
        "Embeddings and gradients": traffic.embeddings_and_gradients,
        "All-reduce": traffic.all_reduce,
    }
    return [
        {
            "Busiest worker, each step": exchange,
            "Within its node": format_bytes(flow.busiest[0]),
            "Between nodes": format_bytes(flow.busiest[1]),
        }
        for exchange, flow in flows.items()
    ]


def step_rows(step: StepTime, batch_size: int) -> Rows:
    """Return a row of text cells for a predicted step, and one for each of its parts."""
    parts = step._asdict()
    values = {
        "Step": f"{1000 * step.seconds:,.2f} ms",
        "Samples a second": f"{batch_size / step.seconds:,.0f}",
        "Bound by": STEP_PARTS[step.bound_by],
        **{f"  {STEP_PARTS[x]}": f"{1000 * parts[x]:,.2f} ms" for x in parts if parts[x]},
    }
    return [{"Predicted for H100s": name, "": value} for name, value in values.items()]


def _ranges(numbers: Iterable[int]) -> str:
    """Abbreviate runs, so that 0, 1, 2, 5 becomes "0-2, 5"."""
    runs = as_ranges(sorted(set(numbers)))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
