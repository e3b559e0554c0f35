"""The commands that use a trained model, and their scorers."""
