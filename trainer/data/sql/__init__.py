"""Checks and evaluates the SQL expressions of `data.derive` and `data.where`, with DuckDB.

An export holds a copy of this package, so that serving computes exactly what training did. It may
therefore import nothing else of Shardline. DuckDB itself is imported on first use.
"""
