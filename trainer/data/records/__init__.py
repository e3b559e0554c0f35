"""Samples as records: each sample's values in one run of bytes.

A record is shuffled, cached and sent between machines as one value, however many columns it has.
`packing` makes records of Arrow columns, and `collation` makes a `Batch` of records. Both are one
call of compiled code that does not hold the GIL. Start at `layout.py`.
"""
