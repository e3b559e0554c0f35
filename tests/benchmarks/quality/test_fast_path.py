from pathlib import Path
from unittest.mock import patch

import pytest

from benchmarks.quality import fast_path, runs


def test_the_fast_path_benchmark_fails_only_for_the_recipe_whose_auc_moves(capsys):
    def auc_of(recipe, seed, settings):
        is_worse = recipe == "criteo_kaggle" and "train.compile=true" in settings
        return 0.7 + seed / 10 - 0.003 * is_worse

    with patch.object(runs, "auc_of", auc_of):
        aucs = fast_path.measure(Path("unused"), seeds=2, jobs=2, overrides=[])
    with pytest.raises(SystemExit, match=r"0\.002: criteo_kaggle\.$"):
        fast_path.report(aucs)
    assert "| -0.00300 ± 0.00000 |" in capsys.readouterr().out
