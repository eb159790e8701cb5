"""Times as a person types them, and when a feed is polled."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from streams.core.errors import BadRow, SettingsError
from streams.core.rows.instants import read_instant, time_text
from streams.feed.tables import Duration

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_A_MONDAY = 1_767_571_200
_TIMES_COMPARED = 8


def known_zone(name: str) -> ZoneInfo:
    """Return a `timezone` setting's zone, or raise a `ValueError` for the user."""
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(
            f'`timezone`: {name!r} is not known: write it like "Europe/Lisbon"'
        ) from None


@dataclass(frozen=True)
class Every:
    period: float

    def next_after(self, moment: float) -> float:
        return moment + self.period


@dataclass(frozen=True)
class Cron:
    """Times as Debian's cron reads them. A `ValueError` from here is shown to the user."""

    expression: str
    timezone: str

    def __post_init__(self) -> None:
        known_zone(self.timezone)
        try:
            if len(self._fields.split()) != 5:
                raise CronSimError("It needs five fields")
            next(self._times(_A_MONDAY))
        except (CronSimError, StopIteration) as error:
            raise ValueError(
                f"`cron`: {str(error).lower() or 'its time never comes'}: write the minute, hour, "
                'day, month and weekday, as in "30 6 * * MON-FRI"'
            ) from None

    def next_after(self, moment: float) -> float:
        return _next_time(self, moment // 60 * 60)

    def last_before(self, moment: float) -> float:
        start = datetime.fromtimestamp(moment, ZoneInfo(self.timezone))
        return next(CronSim(self._fields, start, reverse=True)).timestamp()

    @cached_property
    def period(self) -> float:
        """The shortest time between two polls, roughly."""
        times = [time.timestamp() for time in islice(self._times(_A_MONDAY), _TIMES_COMPARED)]
        return min((after - before for before, after in pairwise(times)), default=365 * 86_400)

    @property
    def _fields(self) -> str:
        return _ALIASES.get(self.expression.strip().lower(), self.expression)

    def _times(self, after: float) -> CronSim:
        return CronSim(self._fields, datetime.fromtimestamp(after, ZoneInfo(self.timezone)))


Timetable = Every | Cron
"""Moments are seconds since 1970."""

cron_timetable = lru_cache(maxsize=1024)(Cron)


@lru_cache(maxsize=4096)
def _next_time(cron: Cron, minute: float) -> float:
    """Find the next time. It is cached, since a feed may ask for each of 100,000 scopes."""
    # Within an hour that daylight saving repeats, cronsim may give a time of its first pass.
    return next(at for time in cron._times(minute) if (at := time.timestamp()) > minute)


def typed_time(text: str, *, just_after: bool = False) -> str:
    """The time in our own spelling. No zone means UTC, and a duration means that long ago."""
    extra = timedelta(microseconds=just_after)
    with suppress(ValueError):
        return time_text(datetime.now(UTC) - timedelta(seconds=Duration.parse(text)))
    with suppress(BadRow, OverflowError):
        if not text.isdigit() and (instant := read_instant(text)):
            return time_text(datetime.fromisoformat(instant) + extra)
    raise SettingsError(
        f"{text!r} is not a time: write 2026-03-01, 2026-03-01T09:30:00+01:00, or 2h for two "
        "hours ago"
    )
