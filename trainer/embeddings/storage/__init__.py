"""Tables in host memory or on disk, trained in a cache on the device.

A row of a cache's shards goes by a key, and lies in a slot of the cache or at a place in a store.
All three count from 1. Zero means none, and pads the lists whose length only the device knows.
"""
