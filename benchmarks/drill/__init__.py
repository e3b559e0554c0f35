"""The fault drill, which kills processes of a run and checks its result."""
