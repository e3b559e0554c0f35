"""What all benchmarks share: their command line, their printer, and ways to run Shardline."""
