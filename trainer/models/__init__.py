"""Plain modules: dense features and embeddings in, logits out."""
