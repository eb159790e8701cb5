"""Which page follows which, and whether the pages agree with the source's own count."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import httpx2

from streams.clients.http.addresses import join
from streams.core.errors import PollFailed
from streams.feed.source_settings import HttpSource, Paging
from streams.sources.formats.envelope import (
    ENVELOPE,
    MORE,
    claimed_counts,
    flag,
    more_to_come,
    next_among,
    partial_result,
    plain_name,
)
from streams.sources.formats.items import Counted

PagePointer = str | int | httpx2.URL | None
"""A cursor, a page number, an offset or a link; None is the address as the feed file has it."""

_HEADER = "header:"
_LINK = re.compile(r'<([^<>]*)>((?:[^<"]|"[^"]*")*+)')
_ATTRIBUTE = re.compile(r""";\s*([\w*-]+)\s*=\s*(?:"([^"]*)"|'?([^\s;,']*))""")
_IN_ROWS = re.compile(r"(^|\.)-1(\.|$)")
_NO_SUCH_PAGE = (204, 404, 416)


@dataclass
class Page:
    response: httpx2.Response
    picked: dict[str, Any] = field(default_factory=dict)
    rows: int = 0
    parents: int | None = None
    """How many items it has, where the rows are nested in them and the source pages by them."""
    edges: tuple[bytes, bytes] = (b"", b"")
    """What identifies its first and its last row."""

    @property
    def size(self) -> int:
        return self.rows if self.parents is None else self.parents

    def value_at(self, path: str) -> Any:
        if path.startswith(_HEADER):
            return self.response.headers.get(path.removeprefix(_HEADER).strip())
        return self.picked.get(path)


class Count:
    """A number that the source gives on each page, of its rows or its pages, against our own."""

    def __init__(self, path: str | None, unit: str) -> None:
        self._path = path
        self._unit = unit
        self._totals: list[int] = []
        self.counted = 0

    def add(self, page: Page, counted: int) -> None:
        self.counted += counted
        value = page.value_at(self._path) if self._path else None
        if value is None:
            return
        digits = str(value).strip().removesuffix(".0")
        if not (digits.isascii() and digits.isdigit() and len(digits) < 20):
            raise PollFailed(f"the count at `{self._path}` is not a whole number")
        # Some sources count along with the rows, and so say 0 on the empty page at the end.
        says_nothing = self._totals and not page.size and not int(digits)
        if not says_nothing and int(digits) not in self._totals[-1:]:
            self._totals.append(int(digits))

    @property
    def left(self) -> int | None:
        """How many are still to come, if the source has said."""
        return self._totals[-1] - self.counted if self._totals else None

    def contradiction(self, *, or_more: bool = False) -> str | None:
        if self._path is None:
            return None
        if self.left is None:
            return f"the source gave no count at `{self._path}`"
        if len(self._totals) > 1:
            first, second = self._totals[:2]
            return f"the source's count went from {first:,} to {second:,} between pages"
        if self.left > 0 or (self.left < 0 and not or_more):
            return f"the source counts {self._totals[0]:,} {self._unit}, but gave {self.counted:,}"
        return None


class Pager:
    """Walks the pages of one poll."""

    def __init__(self, settings: HttpSource, token: str | None, resumable: bool) -> None:
        self._paging = paging = settings.paging
        self._resumable = resumable
        total_at = (paging and paging.total_at) or settings.total_at
        self._rows, self._items = Count(total_at, "rows"), Count(total_at, "rows")
        self._pages = Count(paging.pages_at if paging else None, "pages")
        self._claims: dict[str, int] = {}
        self._has_total = total_at is not None
        self._was_promised = False
        self._doubt: str | None = None
        self._unread: str | None = None
        self.position: PagePointer = token or None
        self.ends: tuple[int, ...] = ()
        """The statuses which, in reply to the next request, mean that there is no such page."""
        if paging and paging.type in ("page", "offset"):
            first = 1 if paging.type == "page" else 0
            self.position = first if paging.start is None else paging.start
        self._seen: set[object] = {self.position}

    def advance(self, page: Page) -> bool:
        """Move past `page`. False if it was the last; a cursor then stays where to resume."""
        paging, envelope = self._paging, page.picked.get(ENVELOPE, {})
        self._rows.add(page, page.rows)
        self._items.add(page, page.size)
        self._pages.add(page, 1)
        for at, count in claimed_counts(envelope, page.response.headers).items():
            self._claims[at] = max(count, self._claims.get(at, 0))
        if path := partial_result(envelope, is_empty=not page.size):
            self._doubt = f"the reply says at `{path}` that it left rows out"
        elif self._items.left != 0 and self._belies_page_count(page):
            self._doubt = f"page {self._pages.counted:,} does not fit the source's count of pages"
        is_settled = self._items.left == 0 or (paging and _more(paging, page) is False)
        sign = more_to_come(envelope) or _header_of_more(page)
        self._unread = None if is_settled else self._sign_of_more(page, sign)
        return paging is not None and self._move(paging, page)

    def contradiction(self) -> str | None:
        """Say why the pages that were read may not be the whole snapshot."""
        miscount = self._items.contradiction() and self._rows.contradiction()
        return self._doubt or miscount or self._pages.contradiction(or_more=True) or self._unread

    def counted(self) -> Counted | None:
        """Give the numbers that may be the source's count, where `total_at` names none."""
        if self._has_total or not self._claims:
            return None
        return Counted(self._claims, self._items.counted)

    def _belies_page_count(self, page: Page) -> bool:
        """Whether a page that the source counts is empty, or one that it does not has rows."""
        left = self._pages.left
        if left is None:
            return False
        return left < 0 if page.size else left > 0 or (left == 0 and self._pages.counted > 1)

    def _sign_of_more(self, page: Page, path: str | None) -> str | None:
        if path is None:
            return None
        if self._paging is None:
            return f"the reply says at `{path}` that there is more: add [source.paging]"
        # A source that pages by cursor may name a next page for ever, even after an empty one.
        if (page.size and path != self._paging.next_at) or MORE.fullmatch(plain_name(path)):
            return f"the last page says at `{path}` that there is more: check [source.paging]"
        return None

    def _move(self, paging: Paging, page: Page) -> bool:
        more = _more(paging, page)
        is_absent = paging.more_at is not None and more is None
        # Some sources leave the flag out on their last page. It may also be misspelled, so
        # unless an earlier page had it, the next page is tried.
        is_named = paging.type == "link" or not _IN_ROWS.search(paging.next_at or "-1")
        self.ends = () if more else _NO_SUCH_PAGE if is_absent and not is_named else (204,)
        if paging.type in ("cursor", "link"):
            return self._follow(paging, page, more)
        if is_absent and self._was_promised:
            more = False
        self._was_promised = bool(more)
        if not page.size:
            if more:
                raise PollFailed(f"`{paging.more_at}` promises more, but the page is empty")
            if paging.type == "offset" or (self._pages.left or 0) <= 0:
                return False
        self._count_on(paging, page)
        if more is not None:
            return more
        return self._items.left != 0 if self._pages.left is None else self._pages.left > 0

    def _follow(self, paging: Paging, page: Page, more: bool | None) -> bool:
        following = _following(paging, page)
        if following is None:
            if more:
                raise PollFailed(f"`{paging.more_at}` promises more, but there is no next page")
            # Every row has an id, so only an empty page or a count can say that none follows.
            is_last = more is False or not page.size or 0 in (self._items.left, self._pages.left)
            if not is_last and paging.type == "cursor" and _IN_ROWS.search(paging.next_at or ""):
                self._doubt = f"the last row has no value at `{paging.next_at}` to page on from"
            return False
        caught_up = self._resumable and not page.size and not more
        if more is False or caught_up:
            self.position = following
            return False
        if following in self._seen or str(following) == str(page.response.url):
            raise PollFailed(f"the pages go round in a loop: the next {paging.type} came before")
        self._seen.add(following)
        self.position = following
        return True

    def _count_on(self, paging: Paging, page: Page) -> None:
        if page.rows and (page.rows, page.edges) in self._seen:
            raise PollFailed(
                f"the pages go round in a loop: {paging.type} {self.position} repeats an earlier "
                f"page; check that the source takes `{paging.param or paging.type}`"
            )
        self._seen.add((page.rows, page.edges))
        if isinstance(self.position, int):
            self.position += 1 if paging.type == "page" else page.size


def _more(paging: Paging, page: Page) -> bool | None:
    value = page.value_at(paging.more_at) if paging.more_at else None
    if value is not None and flag(value) is None:
        raise PollFailed(f"the reply has neither true nor false at `{paging.more_at}`")
    return flag(value)


def _header_of_more(page: Page) -> str | None:
    headers = page.response.headers
    span = re.search(r"([0-9]{1,18})/([0-9]{1,18})$", headers.get("Content-Range", ""))
    if span and int(span[1]) + 1 < int(span[2]):
        return f"{_HEADER}Content-Range"
    if headers.get("X-Next-Page", "").strip():
        return f"{_HEADER}X-Next-Page"
    return f"{_HEADER}Link" if next_link(page.response) else None


def _following(paging: Paging, page: Page) -> PagePointer:
    value = page.value_at(paging.next_at) if paging.next_at else next_link(page.response)
    if paging.type == "link" and isinstance(value, list):
        value = next_among(value)
    if value is None or value is False or value == "":
        return None
    if paging.type == "link" and isinstance(value, str):
        return join(page.response.url, value)
    if paging.type == "cursor" and type(value) in (str, int, Decimal):
        return value if isinstance(value, int) else str(value)
    raise PollFailed(f"the value at `{paging.next_at}` is no {paging.type}: check `next_at`")


def next_link(response: httpx2.Response) -> str | None:
    """Return the next link. httpx2's `links` stops at a semicolon, and misses rel="next last"."""
    for target, attributes in _LINK.findall(response.headers.get("Link", "")):
        for name, quoted, bare in _ATTRIBUTE.findall(attributes):
            if name.lower() == "rel" and "next" in (quoted or bare).lower().split():
                return str(target.strip())
    return None
