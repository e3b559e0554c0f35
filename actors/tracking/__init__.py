"""A run's outputs: its folder, the terminal and W&B."""
