"""Formats sizes for messages and reports."""


def format_bytes(size: float) -> str:
    """Format a number of bytes in decimal units, as in `1.5 GB`."""
    if size >= 1e12:
        return f"{size / 1e12:,.1f} TB"
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    if size >= 1e5 or size == 0:
        return f"{size / 1e6:,.1f} MB"
    return f"{size / 1e3:,.1f} kB"
