"""`shardline doctor`: checks of a machine or a cluster."""
