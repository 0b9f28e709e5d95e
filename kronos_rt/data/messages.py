"""Small helpers for the wording of messages."""

from kronos_rt.data.clock import DAY, HOUR, MINUTE, SECOND


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 bar" or "2,000 bars"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(nanoseconds: int) -> str:
    """Return a length of time in the largest unit that it holds twice or exactly, such as "1 day" or "33 hours"."""
    for unit, name in ((DAY, "day"), (HOUR, "hour"), (MINUTE, "minute")):
        if nanoseconds >= 2 * unit or nanoseconds == unit:
            return plural(round(nanoseconds / unit), name)
    return plural(round(nanoseconds / SECOND), "second")
