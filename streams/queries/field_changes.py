"""What a change did to each field: old and new, and the part that differs."""

import re
from collections.abc import Iterator
from itertools import compress, count, zip_longest
from operator import ne
from typing import Any, NamedTuple

import msgspec

from streams.core.rows.canonical import decode_exact, encode_exact, fields_of
from streams.core.rows.paths import EACH, locate, lookup

_CONTEXT_CHARS = 30
_ID = re.compile(r"(?i:(?:^|[\W_])(?:id|key|code|sku|name))$|[a-z](?:Id|ID|Key|Code|Name)$")


class Excerpt(NamedTuple):
    """A value's JSON text in three parts. An ellipsis stands for what was left out."""

    lead: str
    differing: str
    trail: str


class FieldChange(NamedTuple):
    """One field's values as JSON text; None where the row lacks it."""

    path: str
    before: str | None
    after: str | None

    def excerpts(self, chars_max: int = 120) -> tuple[Excerpt, Excerpt]:
        """Both values, cut to about `chars_max` around the place where they first differ."""
        old, new = self.before or "", self.after or ""
        start = _shared_start(old, new)
        end = _shared_start(old[start:][::-1], new[start:][::-1])
        lead, trail = old[:start], old[len(old) - end :]
        middles = old[start : len(old) - end], new[start : len(new) - end]
        if max(len(old), len(new)) > chars_max:
            lead = lead if len(lead) <= _CONTEXT_CHARS else "…" + lead[-_CONTEXT_CHARS:]
            trail = shortened(trail, _CONTEXT_CHARS)
            room = max(chars_max - len(lead) - len(trail), _CONTEXT_CHARS)
            middles = shortened(middles[0], room), shortened(middles[1], room)
        return Excerpt(lead, middles[0], trail), Excerpt(lead, middles[1], trail)


def field_changes(before: str, after: str, paths: list[str]) -> list[FieldChange]:
    """The values at `paths` in two versions of a row. Each list item that differs is named."""
    old, new = decode_exact(before), decode_exact(after)
    return [change for path in paths for change in _changes(old, new, path)]


def _changes(old: Any, new: Any, path: str) -> list[FieldChange]:
    whole = FieldChange(path, _at(old, path), _at(new, path))
    head, each, tail = path.partition(f".{EACH}.")
    lists = lookup(old, head), lookup(new, head)
    if each and all(type(items) is list for items in lists):
        for pairs in (_paired_by_name(*lists), _paired_by_position(*lists)):
            if named := [
                change._replace(path=f"{head}[{name}].{change.path}")
                for name, pair in pairs.items()
                for change in _changes(*pair, tail)
                if change.before != change.after
            ]:
                return named
    return [whole]


def _paired_by_name(old: list[Any], new: list[Any]) -> dict[str, tuple[Any, Any]]:
    """Pair the items by a field that reads like their id, and names the same ones in both."""
    for field in filter(_ID.search, old[0] if old and type(old[0]) is dict else ()):
        was, now = ({_at(item, field): item for item in items} for items in (old, new))
        if was.keys() == now.keys() and len(was) == len(old) == len(new) and None not in was:
            return {f"{field}=" + str(name).strip('"'): (was[name], now[name]) for name in now}
    return {}


def _paired_by_position(old: list[Any], new: list[Any]) -> dict[str, tuple[Any, Any]]:
    return {f"#{number}": pair for number, pair in enumerate(zip_longest(old, new), 1)}


def leaves(row: str | msgspec.Raw, parent: str = "") -> Iterator[tuple[str, str]]:
    """Give the dotted path and the JSON text of each value that is no object with fields."""
    for name, raw in fields_of(row).items():
        value = bytes(raw).decode()
        if value[0] == "{" and value[1:-1].strip():
            yield from leaves(raw, f"{parent}{name}.")
        else:
            yield parent + name, value


def shortened(text: str, chars_max: int = 120) -> str:
    return text if len(text) <= chars_max else text[: chars_max - 1] + "…"


def _shared_start(old: str, new: str) -> int:
    return next(compress(count(), map(ne, old, new)), min(len(old), len(new)))


def _at(row: dict[str, Any], path: str) -> str | None:
    values = [container[index] for container, index in locate(row, path)]
    if not values:
        return None
    return encode_exact(values if EACH in path.split(".") else values[0]).decode()
