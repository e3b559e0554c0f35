"""Test AUC of the recipes on real data, and what semi-synchronous training changes of it."""

from benchmarks.harness.report import print_table
from benchmarks.quality import runs

BASELINE = "`sync`"
SCHEDULES = {
    BASELINE: ["train.pipeline=sync"],
    "`semi_sync`": ["train.pipeline=semi_sync"],
    "`semi_sync`, `delay_dense`": ["train.pipeline=semi_sync", "train.semi_sync.delay_dense=true"],
}


def main() -> None:
    options = runs.new_parser(__doc__, seeds=5).parse_args()
    rows = []
    for recipe in runs.DATA_FILES:
        files = runs.data_settings(recipe, options.data)
        shared = [*files, "cluster.workers=2", *options.overrides]
        by_schedule = {
            schedule: runs.aucs_by_seed(recipe, [*shared, *settings], options.seeds)
            for schedule, settings in SCHEDULES.items()
        }
        for schedule, aucs in by_schedule.items():
            change = runs.change_cell(runs.changes_by_seed(aucs, by_schedule[BASELINE]))
            rows.append(
                {
                    "Recipe": f"`{recipe}`",
                    "Schedule": schedule,
                    "Test AUC": runs.auc_cell(aucs),
                    f"Change from {BASELINE}": "" if schedule == BASELINE else change,
                    "Each seed": " ".join(f"{auc:.4f}" for auc in aucs),
                }
            )
    print_table(rows)


if __name__ == "__main__":
    main()
