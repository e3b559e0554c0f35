"""The models that a config names by one word. They share `trainer.models.layers`."""
