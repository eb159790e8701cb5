"""Times written as text, as APIs and spreadsheets spell them, and how `order` values compare."""

import re
from datetime import UTC, datetime, timedelta
from decimal import MAX_EMAX, Context, Decimal
from functools import lru_cache

from streams.core.errors import BadRow

_LENGTH_MAX = 200
_MONTHS = {
    spelling: number
    for number, name in enumerate(
        (
            *("january", "february", "march", "april", "may", "june", "july", "august"),
            *("september", "october", "november", "december"),
        ),
        1,
    )
    for spelling in (name, name[:3], name[:4])
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_TIME = (
    r"(?:(?:t|,? | at )(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?:(?P<half>[ap])\.?m\.?)? ?(?:z|utc|gmt)?"
    r"(?:(?P<sign>[+-])(?P<hours>2[0-3]|[01]?\d)(?::?(?P<minutes>[0-5]\d))?)?)?"
)
_YEAR = r"(?P<year>\d{4}|\d\d)"
_SHAPES = [
    re.compile(_WEEKDAY + date + _TIME, re.ASCII)
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<first>\d\d?)(?P<mark>[-/.])(?P<next>\d\d?)(?P=mark)" + _YEAR,
        r"(?P<day>\d\d?)(?:\.|st|nd|rd|th)?[-/ ](?P<month>[a-z]+)[.,]?[-/ ]" + _YEAR,
        r"(?P<month>[a-z]+)\.?[- ](?P<day>\d\d?)(?:st|nd|rd|th)?,?[- ]" + _YEAR,
    )
]
_ORDINARY = re.compile(
    r"(\d{4}-\d\d-\d\d)[T ]((?:[01]\d|2[0-3]):\d\d:\d\d)(\.\d{1,9})?"
    r"(?:Z?|[+-]00:00|([+-](?:[01]\d|2[0-3]):[0-5]\d))",
    re.ASCII,
)
"""Most times are spelled so. `datetime` reads them ten times as fast as the general patterns."""
_COMPACT = re.compile(r"^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)", re.ASCII)
_ZONED = re.compile(r"(:\d\d|t\d{6}).*(z|utc|gmt|[+-]\d\d?(:?\d\d)?)$", re.ASCII)
# A date cell that lost its format shows its days since this one. Five digits span 1927 to 2173.
_DAY_ZERO = datetime(1899, 12, 30, tzinfo=UTC)
_DAY_NUMBER = re.compile(r"[1-9]\d{4}(?:[.,]\d+)?", re.ASCII)
_CENTURY_TURN = 30  # as spreadsheets do: 29 is 2029, and 30 is 1930
ORDER_CHARS_MAX = 256
AFTER_ALL = "(latest)"
"""The `order` of a delete that has none. It outranks the key's rows so far, and is not stored."""
NUMBER, TIME, TEXT = 1, 2, 3
"""The first part of a rank."""
AHEAD_SECONDS_MAX = 86_400
"""No time zone explains a time that lies further ahead."""
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d{1,9})?", re.ASCII)
_HUGE = Decimal("1e100")

Rank = tuple[int, str, Decimal]


def time_text(moment: datetime) -> str:
    """The one spelling of our own times. It sorts as text."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def has_zone(text: str) -> bool:
    """Whether a time that `read_instant` reads names its zone or offset."""
    return bool(_ZONED.search(text.strip().lower()))


def read_instant(text: str, date_order: str | None = None) -> str | None:
    """`text` as `2026-03-01T12:00:00.5Z`, or None if it is no time. No zone means UTC.

    `date_order` settles `03/04/2026`, which is refused without it.
    """
    if ordinary := _ORDINARY.fullmatch(text):
        day, clock, fraction, offset = ordinary.groups("")
        try:
            seconds = f"{day}T{clock}"
            moment = datetime.fromisoformat(seconds + offset)
            seconds = moment.astimezone(UTC).isoformat()[:19] if offset else seconds
        except (ValueError, OverflowError):
            return None
        return f"{seconds}{fraction.rstrip('0').rstrip('.')}Z"
    return _read(text, date_order) if len(text) <= _LENGTH_MAX else None


@lru_cache(maxsize=8192)
def _read(text: str, date_order: str | None) -> str | None:
    plain = _COMPACT.sub(r"\1-\2-\3t\4:\5:\6", " ".join(text.lower().split()))
    if _DAY_NUMBER.fullmatch(plain):
        milliseconds = round(float(plain.replace(",", ".")) * 86_400_000)
        plain = (_DAY_ZERO + timedelta(milliseconds=milliseconds)).isoformat().lower()
    match = next(filter(None, (shape.fullmatch(plain) for shape in _SHAPES)), None)
    if match is None:
        return None
    part = match.groupdict("")
    year = int(part["year"])
    if len(part["year"]) == 2:
        year += 2000 if year < _CENTURY_TURN else 1900
    hour = int(part["hour"] or 0)
    if part["half"]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + (12 if part["half"] == "p" else 0)
    ahead = timedelta(hours=int(part["hours"] or 0), minutes=int(part["minutes"] or 0))
    try:
        month, day = _month_and_day(part, date_order)
        clock = hour, int(part["minute"] or 0), int(part["second"] or 0)
        moment = datetime(year, month, day, *clock, tzinfo=UTC)
        moment += ahead if part["sign"] == "-" else -ahead
    except (ValueError, OverflowError):
        return None
    fraction = part["fraction"].rstrip("0")
    return f"{moment.isoformat()[:19]}{'.' if fraction else ''}{fraction}Z"


def _month_and_day(part: dict[str, str], date_order: str | None) -> tuple[int, int]:
    if "day" in part:
        return _MONTHS.get(part["month"]) or int(part["month"]), int(part["day"])
    first, second = int(part["first"]), int(part["next"])
    if first == second or max(first, second) > 12:
        return min(first, second), max(first, second)
    if date_order is None and part["mark"] != ".":  # with dots, the day is always first
        spelling = part["mark"].join((part["first"], part["next"], part["year"]))
        raise BadRow(
            f'{spelling!r} is ambiguous: under [policy], set date_order = "dmy" if the day '
            'comes first, or date_order = "mdy" if the month does'
        )
    return (first, second) if date_order == "mdy" else (second, first)


def rank(order: str | None, date_order: str | None = None) -> Rank:
    """Numbers compare by value, times as instants, and anything else as text."""
    if order is None:
        return 0, "", Decimal(0)
    if _NUMBER.fullmatch(order):
        return NUMBER, "", Decimal(order)
    if instant := read_instant(order, date_order):
        return TIME, instant[:19], Decimal("0" + instant[19:-1])
    return TEXT, order, Decimal(0)


def just_after(order: str, date_order: str | None) -> str:
    """Give an `order` that is later than this number or time, and before a source's next."""
    kind, seconds, rest = rank(order, date_order)
    later = Context(prec=ORDER_CHARS_MAX // 2, Emax=MAX_EMAX).add(rest, Decimal("1e-12"))
    return f"{seconds}{format(later, 'f')[1:]}Z" if kind == TIME else str(later)


def value_of(ranked: Rank) -> Decimal:
    """A number's value, or a time's seconds since 1970. No number counts as more than 1e100."""
    kind, seconds, rest = ranked
    if kind == TIME:
        return int(datetime.fromisoformat(f"{seconds}Z").timestamp()) + rest
    return max(-_HUGE, min(rest, _HUGE))


def per_second(unix_time: Decimal) -> int:
    """The unit of a Unix time, told by its size: seconds, or milli-, micro- or nanoseconds."""
    return next((unit for unit in (1, 10**3, 10**6) if unix_time < unit * 10**11), 10**9)


def is_ahead(ranked: Rank, now: float, *, counts_time: bool) -> bool:
    """Whether it is a time over a day after `now`. With `counts_time`, a number is a Unix time."""
    if ranked[0] != TIME and not (counts_time and ranked[0] == NUMBER):
        return False
    value = value_of(ranked)
    return value / (1 if ranked[0] == TIME else per_second(value)) > now + AHEAD_SECONDS_MAX
