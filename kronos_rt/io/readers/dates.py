"""One written date, or one written time of day. A column has few distinct ones, so these need not be fast."""

import re
import unicodedata
from datetime import date

from kronos_rt.data.clock import HOUR, MINUTE, SECOND

ORDERS = ("dmy", "mdy", "ymd")
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_NOISE = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|(星期|周)\w|\(\w\)")
_EPOCH = date(1970, 1, 1).toordinal()

# Splits a timestamp into its date and the rest. RE2 and `re` both read it.
DATE_AND_CLOCK = (
    r"^(?P<date>.*?)(?:(?:[T\s,_-]+(?:at )?)(?P<clock>(?:上午|下午)?\s*\d{1,2}(?::\d\d|[ -]?[AaPp][Mm]).*))?$"
)
COMPACT = r"^(\d{8}|\d{4}[-./]\d\d[-./]\d\d)[T\s_]+(\d\d)(\d\d)(\d\d)?([^\d:].*)?$"  # 20240102 093000
_CLOCK = re.compile(
    r"(?P<half>上午|下午)?\s*(?P<hour>\d{1,2})(?::(?P<minute>\d\d)(?::(?P<second>\d\d)?(?:[.,:](?P<fraction>\d{1,9}))?)?)?"
    r"[ -]?(?P<meridian>[ap]\.?m\b\.?)?\s*(?:(?:GMT|UTC)?\s*(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?"
    r"\s*(?P<zone>[A-Z][\w/+-]*)?\s*(?:[(\[].*[)\]])?",
    re.IGNORECASE,
)
# Abbreviations that mean one offset only. The others (CST, IST) leave the time on its own clock.
_ZONE_HOURS = {"Z": 0, "UTC": 0, "GMT": 0, "EST": -5, "EDT": -4, "PST": -8, "PDT": -7, "BST": 1, "CET": 1, "CEST": 2}
_ZONE_HOURS |= {"EET": 2, "EEST": 3, "MSK": 3, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11}
_VAGUE_ZONES = {"CST", "CDT", "MST", "MDT", "IST", "ET", "CT", "PT"}


def read_date(text: str) -> dict[str, int]:
    """The days since 1970 that a date means in each order of its parts that makes it a date."""
    text = _NOISE.sub(" ", unicodedata.normalize("NFKC", text).lower())
    if re.search(r"[^a-z\d\s./,'年月日년월일-]", text):
        return {}
    parts = re.findall(r"\d+|[a-z]+", text)
    if len(parts) == 1 and len(parts[0]) == 8:
        parts = [parts[0][:4], parts[0][4:6], parts[0][6:]]
    elif len(parts) == 2 and max(map(len, filter(str.isdigit, parts)), default=0) == 4:  # a month
        parts = [*sorted(parts, key=lambda part: not (part.isdigit() and len(part) == 4)), "1"]
    if len(parts) != 3:
        return {}
    readings = {order: day for order in ORDERS if (day := _day(dict(zip(order, parts, strict=True)))) is not None}
    # A four-digit year first, or a month's name, leaves no choice: such a date fits a column in any order.
    if len(readings) == 1 and (len(parts[0]) == 4 or (len(parts[2]) == 4 and not "".join(parts).isdigit())):
        return dict.fromkeys(ORDERS, *readings.values())
    return readings


def _day(parts: dict[str, str]) -> int | None:
    year, month, day = parts["y"], parts["m"], parts["d"]
    if len(month) >= 3 and month.isalpha():
        month = next((str(i) for i, name in enumerate(_MONTHS, 1) if name.startswith(month)), month)
    if not (year + month + day).isdigit() or len(year) not in (2, 4) or len(month) > 2 or len(day) > 2:
        return None
    century = 0 if len(year) == 4 else 1900 if int(year) >= 60 else 2000
    try:
        found = date(century + int(year), int(month), int(day))
    except ValueError:
        return None
    return found.toordinal() - _EPOCH if 1678 <= found.year < 2262 else None


def read_clock(text: str) -> tuple[int, int | str | None] | None:
    """The time since midnight, with its offset from UTC or its zone's name if it has one."""
    if not text:
        return 0, None
    found = _CLOCK.fullmatch(unicodedata.normalize("NFKC", text).strip())
    if not found:
        return None
    hour, minute, second = (int(found[part] or 0) for part in ("hour", "minute", "second"))
    if half := (found["meridian"] or found["half"] or "").lower():
        if hour > 12:
            return None
        hour = hour % 12 + (12 if half[0] in "p下" else 0)
    time = hour * HOUR + minute * MINUTE + second * SECOND + int((found["fraction"] or "").ljust(9, "0"))
    if minute > 59 or second > 59 or time > 24 * HOUR:
        return None
    if found["sign"]:
        offset = int(found["hours"]) * HOUR + int(found["minutes"] or 0) * MINUTE
        return (time, -offset if found["sign"] == "-" else offset) if offset <= 14 * HOUR else None
    zone = found["zone"]
    if zone is None or zone in _VAGUE_ZONES:
        return time, None
    if zone.upper() in _ZONE_HOURS:
        return time, _ZONE_HOURS[zone.upper()] * HOUR
    return (time, zone) if "/" in zone else None


def is_timestamp(cell: str) -> bool:
    """Whether a cell could be a bar's date or timestamp, as opposed to a title, a counter or a price."""
    cell = cell.strip()
    if re.fullmatch(r"\d{8,19}(\.\d*)?", cell):
        return True
    found = re.match(DATE_AND_CLOCK, re.sub(COMPACT, r"\1", cell), re.DOTALL)
    return bool(found and not re.fullmatch(r"[\d,]+[.,]\d+", cell) and read_date(found["date"]))
