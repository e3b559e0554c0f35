import pytest

from tests.support.command import write_config
from tests.support.samples import click_tree, write_clicks


@pytest.fixture
def config(tmp_path):
    """A config file for 1,001 clicks, on the CPU and without W&B."""
    path = write_clicks(tmp_path / "clicks.parquet", 1001)
    tree = click_tree(path, wandb={"mode": "disabled"}, cluster={"device": "cpu"})
    return write_config(tmp_path, tree)
