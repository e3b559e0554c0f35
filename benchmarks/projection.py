"""dcn's traffic on clusters that nobody has run it on, and its time at the links' rated speeds."""

from collections.abc import Iterator, Mapping

import numpy as np

from actors.train.planning import Described
from benchmarks.traffic import Traffic
from benchmarks.workloads import WORKLOADS
from launch.config.loader import load_config
from trainer.config import Config
from trainer.embeddings.plan import Plan
from trainer.planner.planner import make_plan
from trainer.training.schedules import pipeline_depth

NODES, GPUS, BATCH = (1, 8, 64), 8, 8192  # a node's GPUs, and a GPU's samples
# Bytes a second each way, for each GPU: an H100's NVLink, and a network card of 400 Gb/s.
NVLINK = 450e9
NETWORK = 50e9
MEMORY = 3.35e12  # bytes a second, of an H100's own


def table(step_ms: float, overrides: list[str]) -> Iterator[str]:
    yield (
        "| GPUs | Tables | Lengths and ids, MB (ms) | Embeddings and gradients | All-reduce | "
        "More lookups than alone | Projected step, ms | Projected samples/s |"
    )
    yield "|---" * 8 + "|"
    for nodes in NODES:
        batch = nodes * GPUS * BATCH
        config = load_config(WORKLOADS["dcn"].recipe, [f"train.batch_size={batch}", *overrides])
        assert config.data.generate
        lengths = {name: x.length for name, x in config.data.generate.columns.items()}
        plan = make_plan(
            config,
            Described(nodes, GPUS, 80, 2000, 0).machines(),
            lengths,
            pipeline_depth(config.train),
        )
        traffic = Traffic.of(config, plan, {name: BATCH * n for name, n in lengths.items()}, {})
        parts = [
            exchange(traffic.lengths) + exchange(traffic.ids),
            2 * exchange(traffic.gradients),
            all_reduce(traffic.summed, nodes),
        ]
        wire = sum(ms for _, ms in parts)
        more = more_lookups(config, plan, lengths)
        parts.append(np.array([more, 1000 * more / MEMORY]))
        work = step_ms + parts[-1][1]
        least = max(work, wire)
        most = work + wire
        cells = [
            str(nodes * GPUS),
            shardings(plan),
            *(f"{size / 1e6:,.0f} ({ms:.1f})" for size, ms in parts),
            f"{least:.1f} to {most:.1f}",
            f"{batch / most / 1000:.0f}M to {batch / least / 1000:.0f}M",
        ]
        yield f"| {' | '.join(cells)} |"


def exchange(sent: np.ndarray) -> np.ndarray:
    """Return the bytes and milliseconds of the link that an all-to-all keeps busy longest."""
    node = np.arange(len(sent)) // GPUS
    near = node[:, None] == node
    links = (near & ~np.eye(len(sent), dtype=bool), NVLINK), (~near, NETWORK)
    return _slowest([((sent * on).sum(way).max(), rate) for on, rate in links for way in (0, 1)])


def all_reduce(size: int, nodes: int) -> np.ndarray:
    """The same for rings within the nodes, and across them through all their network cards."""
    within = 2 * size * (GPUS - 1) / GPUS
    across = 2 * size * (nodes - 1) / nodes / GPUS
    return _slowest([(within, NVLINK), (across, NETWORK)])


def more_lookups(config: Config, plan: Plan, lengths: Mapping[str, int]) -> float:
    """Return how many more bytes the busiest GPU's kernels move than those of a lone GPU.

    They move a row for each id and for each bag, forward and backward.
    """
    workers = len(plan.machines)
    alone = 0
    moved = np.zeros(workers)
    for name, feature in config.features.items():
        table = config.tables[feature.table]
        placed = plan.tables[feature.table]
        samples = BATCH * (1 if placed.sharding == "data_parallel" else workers)
        alone += BATCH * (lengths[name] + 1) * table.dim
        for shard in placed.shards:
            ids = lengths[name] * len(shard.rows) / table.rows
            moved[shard.worker] += samples * (ids + 1) * len(shard.columns)
    return 2 * 4 * float(moved.max() - alone)


def shardings(plan: Plan) -> str:
    return ", ".join(f"{count} `{sharding}`" for sharding, count in plan.shardings.most_common())


def _slowest(loads: list[tuple[float, float]]) -> np.ndarray:
    milliseconds, size = max((1000 * size / rate, size) for size, rate in loads)
    return np.array([size, milliseconds])
