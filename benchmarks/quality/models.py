"""Test AUC of every built-in ranking model on real data."""

from benchmarks.harness.report import print_table
from benchmarks.quality import runs

COLUMNS = {"movietweetings": "MovieTweetings", "criteo_kaggle": "Criteo sample"}
# Criteo has no history, so one column stands in for it.
C1_AS_SEQUENCE = [
    "features.C1.pooling=sequence",
    "features.C1.max_length=1",
    "model.candidates.C1=C2",
]
# Each model's recipe and overrides on each data set, chosen on validation: see docs/benchmarks.md.
SETTINGS = {
    "dlrm": {
        "movietweetings": ["movietweetings", "model.name=dlrm"],
        "criteo_kaggle": ["criteo_kaggle", "model.name=dlrm"],
    },
    "dcn_v2": {
        "movietweetings": ["movietweetings"],
        "criteo_kaggle": ["criteo_kaggle"],
    },
    "deepfm": {
        "movietweetings": ["movietweetings", "model.name=deepfm", "optimizer.sparse.lr=0.025"],
        "criteo_kaggle": ["criteo_kaggle", "model.name=deepfm", "optimizer.sparse.lr=0.015"],
    },
    "din": {
        "movietweetings": ["movietweetings_din"],
        "criteo_kaggle": [
            "criteo_kaggle",
            "model.name=din",
            *C1_AS_SEQUENCE,
            "optimizer.sparse.lr=0.015",
        ],
    },
    "transformer": {
        "movietweetings": [
            "movietweetings",
            "model.name=transformer",
            "features.history.pooling=sequence",
        ],
        "criteo_kaggle": ["criteo_kaggle", "model.name=transformer", *C1_AS_SEQUENCE],
    },
    "hstu": {
        "movietweetings": [
            "movietweetings",
            "model.name=hstu",
            "features.history.pooling=sequence",
        ],
        "criteo_kaggle": ["criteo_kaggle", "model.name=hstu", *C1_AS_SEQUENCE],
    },
    "mmoe": {
        "movietweetings": [
            "movietweetings",
            "model.name=mmoe",
            "optimizer.dense.name=adam",
            "optimizer.dense.lr=0.002",
        ],
        "criteo_kaggle": ["criteo_kaggle", "model.name=mmoe"],
    },
}


def main() -> None:
    options = runs.new_parser(__doc__, seeds=3).parse_args()
    rows = []
    for model, by_data in SETTINGS.items():
        row = {"Model": f"`{model}`"}
        for data, column in COLUMNS.items():
            recipe, *settings = by_data[data]
            files = runs.data_settings(data, options.data)
            overrides = [*files, "cluster.workers=1", *settings, *options.overrides]
            row[column] = runs.auc_cell(runs.aucs_by_seed(recipe, overrides, options.seeds))
        rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    main()
