"""The speed of reading files, and how time and memory grow with them."""
