"""Lists the keys whose deletes a poll has withheld, for `streams deletes list`."""

from array import array
from collections.abc import Iterable
from hashlib import sha256

from streams.core.errors import Unavailable
from streams.core.protocol.messages import Begin
from streams.service.log import log
from streams.store.tables.reviews import Review, ScopeReviews


class WithheldDeletes:
    """Keeps 8 bytes for each row. If two keys share a hash, one is not listed, and so is kept."""

    def __init__(self, reviews: ScopeReviews, begin: Begin) -> None:
        self._reviews = reviews
        self._begin = begin
        self._accounted = array("q", map(hash, begin.held))

    def account_for(self, keys: Iterable[bytes]) -> None:
        """Leave out these keys: the snapshot has them, or their deletes are approved."""
        self._accounted.extend(map(hash, keys))

    def record(self, reason: str | None, live_keys: Iterable[list[bytes]]) -> None:
        """Replace the scope's list. `reason` is None if nothing was withheld."""
        begin, keys = self._begin, self._missing(live_keys) if reason else []
        review = None
        if reason and keys:
            review = Review(
                kind="deletes",
                scope=begin.scope,
                id=sha256(b"\n".join(keys)).hexdigest(),
                count=len(keys),
                reason=reason,
                poll_id=begin.poll_id,
                polled_at=begin.polled_at,
            )
            self._reviews.store_keys(review, keys)
        self._reviews.settle("deletes", review)

    def _missing(self, live_keys: Iterable[list[bytes]]) -> list[bytes]:
        accounted = set(self._accounted)
        try:
            return sorted({key for keys in live_keys for key in keys if hash(key) not in accounted})
        except Unavailable as error:
            log.warning("deletes.not_listed", feed=self._begin.feed, reason=str(error))
            return []
