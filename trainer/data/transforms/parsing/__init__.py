"""Parses one column, in whatever type and notation a file has it. `values` has the errors."""
