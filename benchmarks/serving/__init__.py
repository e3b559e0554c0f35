"""Benchmarks of scoring requests from an export, serving them, and keeping the model fresh."""
