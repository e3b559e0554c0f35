"""Shardline from Python: load a run, and score a table.

model = shardline.load("runs/movies")
scores = model.predict(table)
"""

from shardline.model import Model, load
from trainer.core.errors import UserError

__all__ = ["Model", "UserError", "load"]
