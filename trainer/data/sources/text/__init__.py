"""The readers of text files: CSV and its relatives, and JSON Lines."""
