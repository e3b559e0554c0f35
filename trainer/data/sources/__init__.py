"""The readers of each format, from a file's bytes to Arrow."""
