"""What several workers cost: the host's time, the bytes exchanged, and the time to plan."""
