"""A snapshot that has lost a field of `only` under [policy] is refused, before any row is sent."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from tempfile import SpooledTemporaryFile

from streams.core.errors import BadRow, PollFailed
from streams.core.rows.canonical import parse
from streams.core.rows.paths import EACH, locate
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.items import Item

_IN_MEMORY_BYTES = 8 << 20


class ComparedFields:
    """Otherwise a field that the source renames would make every later change "unchanged"."""

    def __init__(self, only: Sequence[str], known: Sequence[str], row_bytes: int) -> None:
        self._only = only
        self._unseen = set(only)
        self._expected = self._unseen.intersection(known)
        self._row_bytes = row_bytes
        self._has_rows = False

    @property
    def known(self) -> list[str]:
        """The fields that the next poll must have."""
        return sorted(self._expected.union(set(self._only) - self._unseen))

    def screen(self, items: Iterable[Item]) -> Iterator[Item]:
        """Pass the items on, but keep them back until each known field has shown in some row."""
        with SpooledTemporaryFile(_IN_MEMORY_BYTES) as kept:
            count = 0

            def release() -> Iterator[Item]:
                kept.seek(0)
                return (pickle.load(kept) for _ in range(count))

            for item in items:
                if self._unseen and isinstance(item, RowBlock):
                    self._look_at(item.rows())
                if not self._expected.isdisjoint(self._unseen):
                    pickle.dump(item, kept)
                    count += 1
                    continue
                yield from release()
                count = 0
                yield item
            if self._has_rows and (lost := sorted(self._expected & self._unseen)):
                raise PollFailed(
                    f"no row has `{'` or `'.join(lost)}` any more, so its changes would not show: "
                    "correct `only` under [policy] or, if no row is meant to have it, poll once "
                    "with --allow-deletes"
                )
            yield from release()

    def _look_at(self, rows: list[bytes]) -> None:
        text = b"".join(rows)
        sought = [path for path in self._unseen if _may_hold(text, path)]
        for row in rows:
            if self._has_rows and not sought:
                return
            if len(row) <= self._row_bytes:
                with suppress(BadRow):
                    fields = parse(row)
                    self._has_rows = True
                    self._unseen -= {path for path in sought if locate(fields, path)}
                    sought = [path for path in sought if path in self._unseen]


def _may_hold(text: bytes, path: str) -> bool:
    """A quick test that spares parsing every row for a field that none has."""
    return b"\\" in text or all(step == EACH or step.encode() in text for step in path.split("."))
