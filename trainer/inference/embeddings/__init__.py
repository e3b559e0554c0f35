"""A scorer's tables: their lookups on each source, and the merge into the model's input."""
