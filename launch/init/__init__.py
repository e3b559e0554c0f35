"""`shardline init`: from a sample of the data to a config."""
