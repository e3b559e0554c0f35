"""All that knows torch. Nothing here imports Ray."""
