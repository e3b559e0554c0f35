"""Chooses each table's sharding and workers, by the cost model. Start at `mixes.py`."""
