"""What passes between workers: ids go to the shards, and embeddings come back.

Start at `sharding.py`, the protocol, and `collection.py`, which runs it for the pipeline.
"""
