"""What every package may use. Nothing here imports torch."""
