"""The ways of paging that a first reply suggests, likeliest first. `init` tries each in turn."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from streams.admin.drafting.layout import Layout
from streams.sources.formats.envelope import (
    MORE,
    TOTAL,
    TOTAL_HEADERS,
    is_token,
    next_among,
    plain_name,
)

Paging = dict[str, Any]

_NEXT = re.compile(
    r"next(page|records)?(url|link|uri|href|cursor|token)?|continuation(token)?|endcursor|after"
)
_PAGES = re.compile(r"(total|last|num|nb)pages?|pages|pagecount")
_OFFSETS = ("offset", "$offset", "skip", "$skip", "start", "startindex", "startat")
_ROUND = (10, 20, 25, 30, 50, 100, 200, 250, 500, 1000, 2000)


@dataclass(frozen=True)
class FirstReply:
    headers: Mapping[str, str]
    params: list[str]
    """The names of the address's parameters."""
    body: Any = None
    """What was posted."""


def find_paging(layout: Layout, reply: FirstReply) -> None:
    """Add to `layout` the ways of paging to try, and the source's own count."""
    signs = _Signs(layout, reply)
    layout.pagings = list(signs.pagings())
    if signs.total_at:
        for table in layout.pagings or [layout.settings]:
            table["total_at"] = signs.total_at
    elif not layout.pagings and len(layout.items) in _ROUND:
        layout.notes.append(
            f"Exactly {len(layout.items):,} rows may be a first page. If so, add [source.paging]."
        )


class _Signs:
    def __init__(self, layout: Layout, reply: FirstReply) -> None:
        self._layout = layout
        self._reply = reply
        rows_at = self._rows_at = layout.settings.get("rows_at", "")
        # Of two `pageInfo`, the one beside the rows is theirs.
        nearest = sorted(layout.envelope.items(), key=lambda item: -_shared_steps(item[0], rows_at))
        self._values = dict(nearest) | {
            f"header:{name}": text for name, text in reply.headers.items()
        }
        flags = [path for path in self._at(MORE, bool) if plain_name(path) != "truncated"]
        self._more = {"more_at": flags[0]} if flags else {}
        total_at = self._count(TOTAL, *TOTAL_HEADERS)
        total = int(self._values[total_at]) if total_at else -1
        self._is_short = total > len(layout.items)
        # A `count` that equals a first page's length may be only that page's.
        is_whole = total == len(layout.items) and plain_name(total_at or "") != "count"
        self.total_at = total_at if self._is_short or is_whole else None

    def pagings(self) -> Iterator[Paging]:
        headers = self._reply.headers
        if re.search(r"""rel=["']?(next|last|first)""", headers.get("link", "")) or (
            "x-github-request-id" in headers and isinstance(self._layout.items, list)
        ):
            yield {"type": "link"}
            return
        yield from self._by_link()
        yield from self._by_cursor()
        if pages_at := self._count(_PAGES, "x-total-pages", "x-wp-totalpages", "x-page-count"):
            yield self._numbered() | {"pages_at": pages_at}
        if self._more or self._is_short:
            yield from self._by_counting()

    def _by_link(self) -> Iterator[Paging]:
        for path in self._at(_NEXT, str):
            if re.match(r"https?://|[/?]", self._values[path]):
                yield {"type": "link", "next_at": path}
        for path in self._at(re.compile("links?"), list):
            if next_among(self._values[path]) or "numberMatched" in self._values:
                yield {"type": "link", "next_at": path}
        empty = [
            p for p in self._at(_NEXT, type(None)) if re.search("(next|ur[il]|link)$", p.lower())
        ]
        for path in sorted(empty, key=len)[-1:]:
            yield {"type": "link", "next_at": path}

    def _by_cursor(self) -> Iterator[Paging]:
        if is_token(str(self._values.get("offset"))):
            yield {"type": "cursor", "next_at": "offset"} | self._sent_as("offset")
        for path in self._at(_NEXT, str, int, type(None))[:2]:
            if re.match(r"https?://|[/?]", str(self._values[path])):
                continue
            own = re.sub("^(next|end)[_-]?", "", path.rpartition(".")[2], flags=re.IGNORECASE)
            names = [own[:1].lower() + own[1:] or "cursor", "cursor", "after", "page_token"]
            names.append("start_cursor")
            if plain_name(path) == "endcursor":
                variable = re.search(r"after\s*:\s*\$(\w+)", str(self._reply.body))
                names = [f"variables.{variable[1]}"] if variable else ["after", "cursor"]
            for name in dict.fromkeys(names):
                yield {"type": "cursor", "next_at": path} | self._sent_as(name) | self._more

    def _by_counting(self) -> Iterator[Paging]:
        if plain_name(self._more.get("more_at", "")) == "exceededtransferlimit":
            yield {"type": "offset", "param": "resultOffset"} | self._more
            return
        spelled = [*self._reply.params, *(path.rpartition(".")[2] for path in self._values)]
        known = {name.lower(): name for name in spelled}
        offsets = [known[name] for name in _OFFSETS if name in known]
        by_offset = [{"type": "offset"} | self._sent_as(name) for name in [*offsets, "offset"][:1]]
        by_page, by_id = [self._numbered()], []
        last = self._layout.items[-1] if self._layout.items else None
        if self._more and isinstance(last, dict) and "id" in last and "*" not in self._rows_at:
            names = ["after"] if "last_id" in known else ["starting_after", "after"]
            next_at = f"{self._rows_at}.-1.id"
            by_id = [{"type": "cursor", "next_at": next_at} | self._sent_as(name) for name in names]
        if offsets:
            ways = by_offset + by_page + by_id
        elif known.keys() & {"page", "current_page", "per_page"}:
            ways = by_page + by_id + by_offset
        else:
            ways = by_id + by_page + by_offset
        yield from (way | self._more for way in ways)

    def _numbered(self) -> Paging:
        current = self._at(re.compile("(current)?page(number)?|number"), int)
        from_zero = {"start": 0} if current and self._values[current[0]] == 0 else {}
        return {"type": "page"} | self._sent_as("page") | from_zero

    def _sent_as(self, name: str) -> Paging:
        return {"param": name} | ({"send_in": "body"} if isinstance(self._reply.body, dict) else {})

    def _count(self, pattern: re.Pattern[str], *headers: str) -> str | None:
        paths = [*self._at(pattern, int, str), *(f"header:{name}" for name in headers)]
        counts = [
            path for path in paths if re.fullmatch("[0-9]{1,18}", str(self._values.get(path)))
        ]
        return min(counts, key=lambda path: plain_name(path) == "count", default=None)

    def _at(self, pattern: re.Pattern[str], *kinds: type) -> list[str]:
        """Return the paths in the body whose last name fits, and whose value is of these kinds."""
        return [
            path
            for path, value in self._values.items()
            if pattern.fullmatch(plain_name(path.removesuffix(".href"))) and type(value) in kinds
        ]


def _shared_steps(path: str, other: str) -> int:
    return sum(map(str.__eq__, path.split("."), other.split(".")))
