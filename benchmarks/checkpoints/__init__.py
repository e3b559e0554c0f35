"""The cost of saving and restoring checkpoints."""
