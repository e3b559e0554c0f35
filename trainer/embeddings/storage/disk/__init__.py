"""The disk tier: a log of rows, with an index in RAM, behind the caches."""
