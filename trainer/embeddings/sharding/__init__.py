"""How ids, embeddings and gradients travel between the workers. Start at `collection.py`."""
