"""Shardline's speed and quality, each beside a peer. `python -m benchmarks` lists the commands."""

import os

from trainer.core.environment import ARROW, unless_set

os.environ.update(unless_set(ARROW))  # as the command does, and for the peers too
