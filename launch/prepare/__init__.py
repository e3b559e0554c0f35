"""`shardline prepare`: from a log of events to three splits and a config.

`command.prepare` runs the steps in order: `staging` reads the user's files and `columns` types
them, `log` has DuckDB join and sort them out of core, `histories` finds what each event may know of
the past, `samples` writes the rows, and `starter` writes the config.
"""
