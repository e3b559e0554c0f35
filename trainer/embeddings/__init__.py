"""The plan, the sharded lookup and the merge."""
