"""Small helpers for the wording of messages."""


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 bar" or "2,000 bars"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
