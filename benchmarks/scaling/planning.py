"""The time that planning takes for many tables and workers, with and without tiers."""

import time
from collections import Counter
from typing import NamedTuple

import numpy as np

from actors.train.planning import Described, generated_statistics
from benchmarks.harness import cli
from benchmarks.harness.report import Row, print_table
from benchmarks.scaling.traffic import describe_shardings
from trainer.config import Config
from trainer.core.formatting import format_bytes
from trainer.planner.planner import make_plan
from trainer.training.schedules import pipeline_depth

GPUS_PER_NODE = 8
LOCAL_BATCH = 2048
WIDTHS = (16, 32, 64, 128, 256)
MOST_IDS = 100  # in a bag
SEQUENCE_SHARE = 0.02  # of the features


class Case(NamedTuple):
    """Tables have from 10 to `most_rows` rows, spread evenly over the orders of magnitude."""

    most_rows: float
    optimizer: str
    ram_gb: float = 2000  # of a node


CASES = (
    Case(1e8, "rowwise_adagrad"),
    Case(1e8, "adagrad"),  # which allows column shards too
    Case(3e9, "rowwise_adagrad"),
    Case(3e9, "rowwise_adagrad", ram_gb=1000),
)


def main() -> None:
    parser = cli.new_parser(__doc__, takes_overrides=False)
    parser.add_argument("--tables", type=int, default=1000, help="by default 1000")
    parser.add_argument("--nodes", type=int, default=64, help="of eight H100s; by default 64")
    options = parser.parse_args()
    print_table([measure(case, options.tables, options.nodes) for case in CASES])


def many_tables(case: Case, count: int, workers: int) -> Config:
    """Return a config of `count` tables with a feature each. Most bags are short."""
    rng = np.random.default_rng(0)
    tables = {}
    features = {}
    columns = {}
    for index in range(count):
        name = f"t{index}"
        rows = int(10 ** rng.uniform(1, np.log10(case.most_rows)))
        length = int(MOST_IDS ** (rng.random() ** 2))
        tables[name] = {"rows": rows, "dim": int(rng.choice(WIDTHS))}
        columns[name] = {"values": min(rows, 2**32), "length": length}
        as_sequence = {"pooling": "sequence", "max_length": length}
        features[name] = {"table": name} | (as_sequence if rng.random() < SEQUENCE_SHARE else {})
    return Config.model_validate(
        {
            "data": {"generate": {"train_rows": 10**9, "columns": columns}, "label": "label"},
            "tables": tables,
            "features": features,
            "train": {"batch_size": workers * LOCAL_BATCH},
            "optimizer": {"sparse": {"name": case.optimizer}},
        }
    )


def measure(case: Case, tables: int, nodes: int) -> Row:
    machines = Described(nodes, GPUS_PER_NODE, 85, case.ram_gb, disk_gb=30_000).machines()
    config = many_tables(case, tables, len(machines))
    start = time.process_time()
    statistics = generated_statistics(config)
    measured = time.process_time()
    plan = make_plan(config, machines, statistics, pipeline_depth(config.train))
    planned = time.process_time()
    tiers = Counter(table.storage for table in plan.tables.values())
    return {
        "Tables' size": format_bytes(sum(plan.table_bytes.values())),
        "A node's RAM": format_bytes(1e9 * case.ram_gb),
        "Optimizer": f"`{case.optimizer}`",
        "Tiers": ", ".join(f"{count} `{tier}`" for tier, count in tiers.most_common()),
        "Shardings": describe_shardings(plan),
        "Drawing and counting ids, CPU s": f"{measured - start:.1f}",
        "Planning, CPU s": f"{planned - measured:.1f}",
    }


if __name__ == "__main__":
    main()
