"""The `shardline` command, and the files that deploy it on a cluster. Start at `cli`."""
