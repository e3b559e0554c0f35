"""Where a worker's rows live: on the device, or in host memory or on disk behind a cache.

A `key` numbers a row among all the shards that share a cache. The row lies in a `slot` of the
cache, or in a `record` of host memory. All three count from 1. Zero means none, and pads the lists
whose true length only the device knows. Start at `table_group.py` and `cache.py`.
"""
