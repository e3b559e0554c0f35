import pytest

from benchmarks.models import SETTINGS
from benchmarks.quality import RECIPES
from launch.config.loader import load_config
from trainer.models.build import BUILT_IN


def test_every_built_in_model_has_settings():
    assert SETTINGS.keys() == BUILT_IN.keys()


@pytest.mark.parametrize("data", RECIPES)
@pytest.mark.parametrize("model", SETTINGS)
def test_the_settings_give_that_model_on_that_data(model, data):
    recipe, *overrides = SETTINGS[model][data]
    config = load_config(recipe, overrides)
    assert config.model.name == model
    assert config.data == load_config(data).data
