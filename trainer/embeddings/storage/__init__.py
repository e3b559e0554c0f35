"""The host and disk tiers: tables that are trained through a cache on the device.

A `key` numbers a row among all the shards that share a cache. The row lies in a `slot` of the
cache, or at a `place` in host memory. All three count from 1. Zero means none, and pads the lists
whose true length only the device knows. Start at `cache.py`.
"""
