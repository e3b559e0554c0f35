"""From the files that were found to the splits that are read. Start at `prepare.py`."""
