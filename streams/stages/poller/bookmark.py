"""Where a cursor feed's next poll goes on from."""

from decimal import Decimal

from streams.core.protocol.messages import Rows
from streams.core.rows.order import NUMBER, TIME, per_second, rank, value_of
from streams.feed.source_settings import Cursor

LOOKBACK_SECONDS = 60
_UNIX_TIMES = range(10**9, 2**32)
_STEPS = 1000


class Bookmark:
    """Chooses the cursor: the source's own token, or else one of the `order` values that it gave.

    That value is the greatest that lies more than `lookback` before the newest row, and before
    now. So rows that commit late, or share the newest value, are asked for again, in a spelling
    that the source knows, whether it takes the cursor as "after" or as "from".
    """

    def __init__(
        self, settings: Cursor, start: str | None, date_order: str | None, now: float
    ) -> None:
        self._settings = settings
        self._start = start
        self._date_order = date_order or "dmy"
        self._now = Decimal(now)
        self._token: str | None = None
        self._orders: dict[Decimal, str] = {}
        """The `order` values that may yet become the cursor, by their number or Unix time."""
        self._newest: Decimal | None = None
        self._kind = NUMBER
        self.ascending = True

    def watch(self, rows: Rows) -> None:
        for stamp in rows.stamps.values():
            if stamp.order is None:
                continue
            ranked = rank(stamp.order, self._date_order)
            value = value_of(ranked)
            self._orders.setdefault(value, stamp.order)
            if self._newest is None or value > self._newest:
                self._newest, self._kind = value, ranked[0]
            elif value < self._newest:
                self.ascending = False
        if len(self._orders) > 4 * _STEPS:
            self._thin_out()

    def after_page(self, token: str | None, *, is_sorted: bool) -> str | None:
        """The cursor once a page is acknowledged. Only a sorted source has no older rows left."""
        self._token = token or self._token
        return self.at_end() if is_sorted and self.ascending else self._token or self._start

    def at_end(self) -> str | None:
        """The cursor once the source was read to its end, and all rows are acknowledged."""
        if self._token is not None:
            return self._token
        settled, start = self._last_settled(), rank(self._start, self._date_order)
        if settled is None or rank(self._orders[settled], self._date_order) <= start:
            return self._start
        return self._orders[settled]

    def _last_settled(self) -> Decimal | None:
        """The greatest value below which no row is still expected."""
        if self._newest is None:
            return None
        edge = self._edge(self._newest)
        return max((value for value in self._orders if value < edge), default=None)

    def _edge(self, newest: Decimal) -> Decimal:
        """The value from which on rows may still be committed."""
        settings, lookback = self._settings, self._settings.lookback_amount
        unit = 1 if self._kind == TIME else per_second(newest)
        if self._kind == TIME or settings.counts_time:
            seconds = LOOKBACK_SECONDS if lookback is None else Decimal(lookback)
            return min(newest, self._now * unit) - seconds * unit
        if lookback is None:  # if it is no Unix time after all, a few more rows are read again
            is_like_a_time = _UNIX_TIMES.start <= newest / unit < _UNIX_TIMES.stop
            return newest - LOOKBACK_SECONDS * unit * is_like_a_time
        return newest - Decimal(lookback)

    def _thin_out(self) -> None:
        """Keep the last settled value, the newest two, and an even spread of those between."""
        settled = self._last_settled()
        later = sorted(value for value in self._orders if settled is None or value >= settled)
        kept = later[:: len(later) // _STEPS + 1] + later[-2:]
        self._orders = {value: self._orders[value] for value in kept}
