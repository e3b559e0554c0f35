"""The dense models: plain modules that take dense features and embeddings, and return logits.

They hold no embedding table and know nothing of sharding. `interface` has what they are given.
"""
