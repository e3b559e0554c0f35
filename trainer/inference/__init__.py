"""Scores from a checkpoint, in one process and with no process group."""
