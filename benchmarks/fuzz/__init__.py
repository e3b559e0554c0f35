"""Gives the readers of checkpoints, exports and requests damaged input, and judges the outcome."""
