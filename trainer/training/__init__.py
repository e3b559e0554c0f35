"""One worker's training: its stages, their schedules and the dense model."""
