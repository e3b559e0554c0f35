"""Keyed tables, in which each id has a row of its own.

An id is a 64-bit `key`. The hash of its key picks its shard, whose `Vocabulary` counts it and gives
it a row in the `KeyedStore`. Before a batch enters the step, `Admission` turns its keys into those
rows. All later stages see an ordinary table. Start at `admission.py`.
"""
