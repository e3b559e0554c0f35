"""Checks and evaluates the SQL expressions of `data.derive` and `data.where`, with DuckDB.

DuckDB itself is imported on first use.
"""
