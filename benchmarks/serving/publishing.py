"""What a delta each minute costs the training of dcn, by the wall clock.

One run publishes a full export and then deltas. Its pace before the first version is the baseline.
"""

import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.harness import cli, command
from benchmarks.harness.report import print_figures, print_table

WINDOW = 100  # steps between two readings of the clock
WARM_UP_STEPS = 1000
NEVER = 10**9


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--recipe", default="mlperf_dcn_v2")
    parser.add_argument("--every", type=float, default=60, help="seconds between two versions")
    parser.add_argument("--deltas", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        settings = [
            "wandb.mode=disabled",
            "cluster.workers=1",
            f"train.epochs={NEVER}",
            f"train.log_every_steps={WINDOW}",
            f"publish.dir={name}/model",
            f"publish.every_seconds={options.every}",
            *options.overrides,
        ]
        reached, versions = _watch(options.recipe, Path(name, "run"), settings, options.deltas)
    print_table([_row(line) for line in versions])
    print_figures(_costs(reached, versions))


def _watch(
    recipe: str, folder: Path, settings: list[str], deltas: int
) -> tuple[dict[int, float], list[command.MetricsLine]]:
    """Run until so many deltas are published, and the full export that they may overtake.

    Return when each step was seen, and the versions.
    """
    reached: dict[int, float] = {}
    versions: list[command.MetricsLine] = []
    process = command.start(recipe, folder, settings)
    try:
        while not Counter(x["publish/kind"] for x in versions) >= Counter(full=1, delta=deltas):
            if process.poll() is not None:
                raise SystemExit("The run has ended early.")
            time.sleep(command.POLL_SECONDS)
            now = time.perf_counter()
            lines = command.metrics(folder)
            reached = {line["step"]: now for line in lines if "loss" in line} | reached
            versions = [line for line in lines if "publish/version" in line]
    finally:
        command.kill(process)  # a signal would have it save all tables
    return reached, versions


def _costs(reached: dict[int, float], versions: list[command.MetricsLine]) -> dict[str, str]:
    """Compare the pace before the first version with that of whole periods with one delta each.

    The period with the first full export is given apart.
    """

    def step_ms(first: int, last: int) -> float:
        first, *_, last = sorted(step for step in reached if first <= step <= last)
        return 1000 * (reached[last] - reached[first]) / (last - first)

    first = min(line["publish/step"] for line in versions)
    deltas = [line for line in versions if line["publish/kind"] == "delta"]
    if first < 2 * WARM_UP_STEPS:
        raise SystemExit("Too few steps came before the first version. Raise --every.")
    baseline = step_ms(WARM_UP_STEPS, first)
    paces = {
        "from the first export's pause to the first delta's": step_ms(
            first, deltas[0]["publish/step"]
        ),
        "from one delta's commit to the last one's": step_ms(deltas[0]["step"], deltas[-1]["step"]),
    }
    figures = {"a step before the first version": f"{baseline:.3f} ms"}
    for name, ms in paces.items():
        figures[f"a step {name}"] = f"{ms:.3f} ms, {ms / baseline - 1:+.2%}"
    return figures


def _row(line: command.MetricsLine) -> dict[str, str]:
    return {
        "Version": f"{line['publish/version']}, {line['publish/kind']}",
        "Step": f"{line['publish/step']:,}",
        "GB": f"{line['publish/gb']:.2f}",
        "Pause, s": f"{line['publish/pause_seconds']:.2f}",
        "Published after, s": f"{line['publish/seconds']:.1f}",
    }


if __name__ == "__main__":
    main()
