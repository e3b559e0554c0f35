"""The disk tier: on uniform ids, which is its worst case, and on power-law ids."""

import os

from trainer.core.environment import OPENMP, unless_set

os.environ.update(unless_set(OPENMP))  # as in a worker, whose disk threads need those cores
