"""From samples to each worker's batches."""
