"""What several workers cost: the host's time, the bytes exchanged, and a projection from those."""
