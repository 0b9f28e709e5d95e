"""Parsing one written date or time of day. A column has few distinct ones, so these need not be fast.

Only forms that Arrow can't cast get here. pandas' lenient parser is not used, because it misreads some without an
error: it takes GMT+0100 for an hour behind UTC, puts 01/02/65 in 2065, and swaps day and month from row to row.
"""

import re
import unicodedata
from datetime import date

from kronos_rt.data.clock import HOUR, MINUTE, SECOND

ORDERS: tuple[str, ...] = ("dmy", "mdy", "ymd")
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
# Weekdays, in English, Chinese and Japanese, and the endings of 1st and 2nd say nothing that the rest doesn't.
_REDUNDANT = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|(星期|周)\w|\(\w\)")
_EPOCH = date(1970, 1, 1).toordinal()
_LONGEST_TIMESTAMP = 100  # Longer text is not searched, because the patterns take quadratic time on it.
_DATE_SHAPE = re.compile(r"\s*\d{1,4}([-/.])\d\d?\1\d{1,4}(\s|$)")
# Each calendar that counts years from another start: the pattern of a year, and what to add to it.
_ERAS = {
    "Republic of China": (re.compile(r"^(?:民國\s*)?(\d{2,3})(?=[-/.年]\d\d?[-/.月]\d\d?日?$)"), 1911),
    "Buddhist": (re.compile(r"\b(2[4-6]\d\d)\b"), -543),
}

# This splits a timestamp into its date and the rest. Both `re` and Arrow's RE2 can read it.
DATE_AND_CLOCK = (
    r"^(?P<date>.*?)(?:(?:[T\s,_-]+(?:at )?)(?P<clock>(?:上午|下午)?\s*\d{1,2}(?::\d\d|[ -]?[AaPp][Mm]).*))?$"
)
# This matches a date with a time that has no colons, such as 20240102 093000.
COMPACT = r"^(\d{8}|\d{4}[-./]\d\d[-./]\d\d)[T\s_]+(\d\d)(\d\d)(\d\d)?([^\d:].*)?$"
_CLOCK = re.compile(
    r"""
    (?P<chinese_meridiem>上午|下午)? \s*
    (?P<hour>\d{1,2}) (?: :(?P<minute>\d\d) (?: :(?P<second>\d\d)? (?:[.,:](?P<fraction>\d{1,9}))? )? )?
    [ -]? (?P<meridiem>[ap]\.?m\b\.?)? \s*
    (?: (?:GMT|UTC)? \s* (?P<sign>[+-]) (?P<offset_hours>\d\d?) :? (?P<offset_minutes>\d\d)? )? \s*
    (?P<zone>[A-Z][\w/+-]*)? \s*
    (?:[(\[].*[)\]])?  # A remark in brackets, such as (Central European Time), is ignored.
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Each of these abbreviations means only one offset from UTC, in hours.
_ZONE_HOURS = {"Z": 0, "UTC": 0, "GMT": 0, "EST": -5, "EDT": -4, "PST": -8, "PDT": -7, "BST": 1, "CET": 1, "CEST": 2}
_ZONE_HOURS |= {"EET": 2, "EEST": 3, "MSK": 3, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11}
# These can mean several offsets, so their times are read as wall times with no zone.
_AMBIGUOUS_ZONES = {"CST", "CDT", "MST", "MDT", "IST", "ET", "CT", "PT"}


def read_date(text: str) -> dict[str, int]:
    """Return the date `text` as days since 1970, for each of the `ORDERS` of day, month and year in which it is valid.

    The result is empty if the text is not a date.
    """
    text = _REDUNDANT.sub(" ", unicodedata.normalize("NFKC", text).lower())
    if re.search(r"[^a-z\d\s./,'年月日년월일-]", text):
        return {}
    parts = re.findall(r"\d+|[a-z]+", text)
    if len(parts) == 1 and len(parts[0]) == 8:
        parts = [parts[0][:4], parts[0][4:6], parts[0][6:]]
    elif len(parts) == 2 and any(map(_is_full_year, parts)):
        # A month, such as "Jan 2024", stands for its first day.
        year, month = parts if _is_full_year(parts[0]) else parts[::-1]
        parts = [year, month, "1"]
    if len(parts) != 3:
        return {}

    readings = {}
    for order in ORDERS:
        day = _days_since_1970(parts[order.index("y")], parts[order.index("m")], parts[order.index("d")])
        if day is not None:
            readings[order] = day
    # A full year that comes first, or that follows a month's name, leaves no choice. Such a date fits any column.
    has_month_name = not "".join(parts).isdigit()
    if len(readings) == 1 and (len(parts[0]) == 4 or (len(parts[2]) == 4 and has_month_name)):
        (day,) = readings.values()
        return dict.fromkeys(ORDERS, day)
    return readings


def from_era(texts: list[str]) -> tuple[str, list[str]] | None:
    """Return the name of the era in which all the dates `texts` count their years, and the dates with common years.

    The result is None unless the dates have such years, and then are valid and not in the future.
    """
    for era, (pattern, offset) in _ERAS.items():
        years = [year for year in map(pattern.search, texts) if year]
        if len(years) < len(texts) or all(len(year[1]) == 2 for year in years):
            continue
        common = [f"{year.string[: year.start()]}{int(year[1]) + offset}{year.string[year.end() :]}" for year in years]
        if all(map(read_date, common)) and max(int(year[1]) for year in years) + offset <= date.today().year + 1:
            return era, common
    return None


def has_date_shape(cell: str) -> bool:
    """Return whether `cell` starts with three numbers joined like a date, which need not be a valid one."""
    return bool(_DATE_SHAPE.match(cell))


def _is_full_year(part: str) -> bool:
    return len(part) == 4 and part.isdigit()


def _days_since_1970(year: str, month: str, day: str) -> int | None:
    """Return the date with these written parts, or None if there is none that int64 nanoseconds can hold."""
    if len(month) >= 3 and month.isalpha():
        month = next((str(i) for i, name in enumerate(_MONTHS, 1) if name.startswith(month)), month)
    if not (year + month + day).isdigit() or len(year) not in (2, 4) or len(month) > 2 or len(day) > 2:
        return None
    full_year = int(year)
    if len(year) == 2:
        full_year += 1900 if full_year >= 60 else 2000
    try:
        found = date(full_year, int(month), int(day))
    except ValueError:
        return None
    return found.toordinal() - _EPOCH if 1678 <= found.year < 2262 else None


def read_clock(text: str) -> tuple[int, int | str | None] | None:
    """Parse the time of day `text`. Empty text is midnight.

    Returns:
        The nanoseconds since midnight, with the zone: an offset from UTC in nanoseconds, a name, or None. If the text
        is not a time of day, the result is None.
    """
    if not text:
        return 0, None
    found = _CLOCK.fullmatch(unicodedata.normalize("NFKC", text).strip())
    if not found:
        return None
    hour, minute, second = (int(found[part] or 0) for part in ("hour", "minute", "second"))
    meridiem = found["meridiem"] or found["chinese_meridiem"]
    if meridiem:
        if hour > 12:
            return None
        hour %= 12
        if meridiem.lower().startswith(("p", "下午")):
            hour += 12
    nanoseconds = int((found["fraction"] or "").ljust(9, "0"))
    time = hour * HOUR + minute * MINUTE + second * SECOND + nanoseconds
    if minute > 59 or second > 59 or time > 24 * HOUR:
        return None

    if found["sign"]:
        offset = int(found["offset_hours"]) * HOUR + int(found["offset_minutes"] or 0) * MINUTE
        if offset > 14 * HOUR:
            return None
        return time, -offset if found["sign"] == "-" else offset
    zone = found["zone"]
    if zone is None or zone in _AMBIGUOUS_ZONES:
        return time, None
    if zone.upper() in _ZONE_HOURS:
        return time, _ZONE_HOURS[zone.upper()] * HOUR
    return (time, zone) if "/" in zone else None


def is_timestamp(cell: str) -> bool:
    """Return whether `cell` could be a bar's date or timestamp, as opposed to a title, a counter or a price."""
    cell = cell.strip()
    if len(cell) > _LONGEST_TIMESTAMP:
        return False
    if re.fullmatch(r"\d{8,19}(\.\d*)?", cell):  # This is an epoch, or digits such as 20240102.
        return True
    if re.fullmatch(r"[\d,]+[.,]\d+", cell):  # A price such as 2024.10 would otherwise pass for a month.
        return False
    found = re.match(DATE_AND_CLOCK, re.sub(COMPACT, r"\1", cell), re.DOTALL)
    return bool(found and read_date(found["date"]))
