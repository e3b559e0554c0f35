"""All that comes before Ray is started needs no process of its own."""

import os
from contextlib import chdir
from unittest.mock import patch

from actors.train import driver
from launch.config.loader import load_config
from tests.support.command import environment


def in_this_process(folder, *overrides):
    """Do as `train` does with the folder's config.yaml. What gives exit code 2 is a UserError."""
    with chdir(folder), patch.dict(os.environ, environment(folder / "home"), clear=True):
        driver.train(load_config("config.yaml", ["run.dir=run", *overrides]))
