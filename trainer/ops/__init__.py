"""Operators on plain tensors, which know nothing of configs, plans or workers."""
