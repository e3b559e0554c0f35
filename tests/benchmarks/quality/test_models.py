import pytest

from benchmarks.quality.models import SETTINGS
from benchmarks.quality.runs import DATA_FILES
from launch.config.loader import load_config
from tests.support.samples import RANKERS


def test_the_quality_benchmark_has_settings_for_every_ranking_model():
    assert SETTINGS.keys() == {*RANKERS}


@pytest.mark.parametrize("data", DATA_FILES)
@pytest.mark.parametrize("model", SETTINGS)
def test_each_models_benchmark_settings_select_that_model_and_keep_the_data_set(model, data):
    recipe, *overrides = SETTINGS[model][data]
    config = load_config(recipe, overrides)
    assert config.model.name == model
    assert config.data == load_config(data).data
