"""What queries take and give: times and keys as a person types them, and pages with their
cursors.
"""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Generic, TypeVar
from zoneinfo import ZoneInfo

import msgspec

from streams.core.errors import SettingsError
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.rows.canonical import NOT_JSON
from streams.core.rows.instants import has_zone, read_instant, time_text
from streams.core.rows.reshaping import masked
from streams.feed.file import Feed
from streams.feed.timetable import typed_time as typed_time
from streams.stages.poller.transform import mask_key

ITEMS_MAX = 1000
_BAD_CURSOR = "the cursor is not from this query: ask for the first page again"
Item = TypeVar("Item")
Position = TypeVar("Position")


class Page(msgspec.Struct, Generic[Item], frozen=True):
    items: list[Item]
    next: str | None = None
    """The cursor of the next page. The work for a page is bounded, so a page that has a next one
    may be short, or even empty."""


def check_limit(limit: int) -> None:
    if not 1 <= limit <= ITEMS_MAX:
        raise SettingsError(f"a page holds from 1 to {ITEMS_MAX:,} items")


def write_cursor(query: str, position: Any) -> str:
    """`query` names the kind of page and its epoch, so that a cursor fits no other."""
    return urlsafe_b64encode(msgspec.json.encode([query, position])).decode().rstrip("=")


def read_cursor(query: str, cursor: str, kind: type[Position]) -> Position:
    try:
        text = urlsafe_b64decode(cursor + "==")
        asked, position = msgspec.json.decode(text, type=tuple[str, Any])
        if asked == query and b"\\u0000" not in text:
            return msgspec.convert(position, kind)
    except NOT_JSON:
        pass
    raise SettingsError(_BAD_CURSOR)


def first_page(
    query: str, items: Sequence[Item], limit: int, position: Callable[[Item], Any]
) -> Page[Item]:
    """Give the first `limit` items and, if more follow, a cursor at the last one's `position`."""
    more = len(items) > limit
    return Page(
        list(items[:limit]), write_cursor(query, position(items[limit - 1])) if more else None
    )


def every_item(page_at: Callable[[str | None], Page[Item]]) -> Iterator[Item]:
    """The items of all the pages that a query gives for each cursor in turn."""
    page = page_at(None)
    yield from page.items
    while page.next is not None:
        page = page_at(page.next)
        yield from page.items


def typed_filter(
    since: str | None,
    until: str | None,
    *,
    after_since: bool = False,
    ops: Iterable[str] | None = None,
    fields: Iterable[str] | None = None,
    **others: Any,
) -> DeltaFilter:
    """Make a filter from times as they were typed. `after_since` leaves out a poll at `since`."""
    start = None if since is None else typed_time(since, just_after=after_since)
    end = None if until is None else typed_time(until)
    if since and until and typed_time(since) > typed_time(until):
        raise SettingsError("the first time is later than the second: swap them")
    others |= {"ops": tuple(map(str, ops or ())), "fields": tuple(fields or ())}
    return DeltaFilter(since=start, until=end, **others)


def feed_time(feed: Feed, text: str) -> str:
    """A poll's past time. Without a zone it is in that of the feed's window, so its day stays."""
    time = typed_time(text)
    if feed.window is None or has_zone(text) or not read_instant(text):
        return time
    with suppress(OverflowError):
        return time_text(
            datetime.fromisoformat(time).replace(tzinfo=ZoneInfo(feed.window.timezone))
        )
    return time


def named_key(feed: Feed, scope: str, parts: list[str]) -> dict[str, str]:
    if bool(scope) != (feed.scopes is not None):
        need = "has scopes: name one with --scope" if feed.scopes else "has no scopes"
        raise SettingsError(f"{feed.name} {need}")
    return as_stored(feed, named_parts(feed.key, parts))


def as_stored(feed: Feed, key: dict[str, str]) -> dict[str, str]:
    """The key with each part masked that the feed masks, unless it was typed as its hash."""
    clear = [
        name
        for name, text in key.items()
        if feed.transform and feed.transform.masks(name) and not re.fullmatch("[0-9a-f]{64}", text)
    ]
    if clear and not feed.has_file:
        raise SettingsError(f"{feed.name} masks {clear[0]!r}: give its hash, or the feed's file")
    return key | {name: masked(key[name], mask_key(feed)) for name in clear}


def named_parts(fields: tuple[str, ...], parts: list[str]) -> dict[str, str]:
    if len(parts) != len(fields):
        raise SettingsError(f"give one value for each key field: {', '.join(fields)}")
    given = {name: text for name, equals, text in (p.partition("=") for p in parts) if equals}
    if given.keys() == set(fields):
        return {name: given[name] for name in fields}
    return dict(zip(fields, parts, strict=True))


def some_parts(fields: tuple[str, ...], parts: list[str]) -> dict[str, str]:
    """A whole key, or some of its fields as name=value."""
    given = {name: text for name, equals, text in (p.partition("=") for p in parts) if equals}
    if len(given) == len(parts) and given.keys() <= set(fields):
        return given
    return named_parts(fields, parts)
