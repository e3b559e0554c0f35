"""The fault drill, which disturbs runs and checks their results, and the soak."""
