"""What finished batches tell: reports of quality and time, and whether a run has diverged."""
