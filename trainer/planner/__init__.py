"""Chooses each table's tier and shards, and the size of each cache. Start at `planner.py`."""
