"""From a user's files to each worker's batches.

`discovery` finds and checks the files, `sources` reads them as Arrow, `transforms` encodes their
rows as samples, and `loader` orders the samples and collates them into batches.
"""
