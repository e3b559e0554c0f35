"""From encoded samples to each worker's batches: their order, shuffling and prefetching."""
