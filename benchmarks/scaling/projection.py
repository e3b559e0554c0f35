"""Projects dcn's step onto 8, 64 and 512 H100s, from the planner's cost model at rated speeds."""

from actors.train.planning import Described
from benchmarks.harness import cli
from benchmarks.harness.report import Row, print_table
from benchmarks.workloads import WORKLOADS
from trainer.embeddings.plan import Plan
from trainer.planner.cost_model import (
    Bandwidth,
    Transfer,
    all_reduce_load,
    all_to_all_load,
    extra_lookup_bytes,
    step_traffic,
)
from trainer.planner.planner import make_plan
from trainer.training.schedules import pipeline_depth

NODE_COUNTS = (1, 8, 64)
GPUS_PER_NODE = 8
LOCAL_BATCH = 8192
LINKS = Bandwidth(within_node=450e9, between_nodes=50e9)  # NVLink, and 400 Gb/s for each GPU
MEMORY_BANDWIDTH = 3.35e12  # bytes a second, of an H100


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--step-ms", type=float, required=True, help="of dcn, on one GPU")
    options = parser.parse_args()
    print_table([project(nodes, options.step_ms, options.overrides) for nodes in NODE_COUNTS])


def project(nodes: int, lone_step_ms: float, overrides: list[str]) -> Row:
    """Plan dcn for so many nodes, and bound its step from below and from above."""
    gpus = nodes * GPUS_PER_NODE
    batch = gpus * LOCAL_BATCH
    config = WORKLOADS["dcn"].with_settings([f"train.batch_size={batch}", *overrides]).config()
    assert config.data.generate
    bag_lengths = {name: column.length for name, column in config.data.generate.columns.items()}
    machines = Described(nodes, GPUS_PER_NODE, gpu_gb=80, ram_gb=2000, disk_gb=0).machines()
    plan = make_plan(config, machines, bag_lengths, pipeline_depth(config.train))

    traffic = step_traffic(config, plan, bag_lengths)
    lengths = all_to_all_load(traffic.lengths, machines).bottleneck(LINKS)
    ids = all_to_all_load(traffic.ids, machines).bottleneck(LINKS)
    embeddings = all_to_all_load(traffic.gradients.T, machines).bottleneck(LINKS)
    gradients = all_to_all_load(traffic.gradients, machines).bottleneck(LINKS)
    all_reduce = all_reduce_load(traffic.all_reduced, machines).bottleneck(LINKS)
    lookup_bytes = extra_lookup_bytes(config, plan, bag_lengths)
    lookups = Transfer(lookup_bytes, lookup_bytes / MEMORY_BANDWIDTH)

    work_ms = lone_step_ms + _milliseconds(lookups)
    wire_ms = _milliseconds(lengths, ids, embeddings, gradients, all_reduce)
    least_ms = max(work_ms, wire_ms)  # if every exchange is hidden behind the work
    most_ms = work_ms + wire_ms  # if none is
    return {
        "GPUs": str(gpus),
        "Tables": describe_shardings(plan),
        "Lengths and ids, MB (ms)": _cell(lengths, ids),
        "Embeddings and gradients": _cell(embeddings, gradients),
        "All-reduce": _cell(all_reduce),
        "More lookups than alone": _cell(lookups),
        "Projected step, ms": f"{least_ms:.1f} to {most_ms:.1f}",
        "Projected samples/s": f"{batch / most_ms / 1000:.0f}M to {batch / least_ms / 1000:.0f}M",
    }


def describe_shardings(plan: Plan) -> str:
    """Return the number of tables of each sharding type, the commonest first."""
    return ", ".join(f"{count} `{sharding}`" for sharding, count in plan.shardings.most_common())


def _milliseconds(*transfers: Transfer) -> float:
    return 1000 * sum(transfer.seconds for transfer in transfers)


def _cell(*transfers: Transfer) -> str:
    megabytes = sum(transfer.bytes for transfer in transfers) / 1e6
    return f"{megabytes:,.0f} ({_milliseconds(*transfers):.1f})"


if __name__ == "__main__":
    main()
