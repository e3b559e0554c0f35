"""Keyed tables: the speed of a step, and what growing costs."""
