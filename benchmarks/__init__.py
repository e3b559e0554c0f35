"""Shardline's speed and quality, each beside a peer. `python -m benchmarks` lists the commands."""
