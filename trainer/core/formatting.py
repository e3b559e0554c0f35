"""Bytes, for people."""


def amount(size: float) -> str:
    unit, name = next((u for u in ((1e12, "TB"), (1e9, "GB")) if size >= u[0]), (1e6, "MB"))
    return f"{size / unit:,.1f} {name}" if size >= 1e5 or not size else f"{size / 1e3:,.1f} kB"
