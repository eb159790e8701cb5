"""The steps of `[transform]` that need no outside world. Each changes a decoded row in place."""

import hmac
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from typing import Any

import msgspec

from streams.core.errors import BadRow
from streams.core.rows.canonical import encode, encode_exact, number_text, parse
from streams.core.rows.paths import EACH, locate

Row = dict[str, Any]
LEFT_OUT = "_left_out_by_where"
"""Marks a cursor feed's row that no longer passes `where`, and so deletes its key."""
decode_spelled = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
"""JSON, with its numbers as they are spelled."""
_MASK = re.compile("[0-9a-f]{64}")


def rename(row: Row, names: Mapping[str, str]) -> None:
    """All the fields move at once, so two can trade names."""
    moved = [
        (old, new, container, container.pop(index))
        for old, new in names.items()
        for container, index in locate(row, old)
    ]
    for old, new, container, value in moved:
        if "." not in new and new != EACH and new not in row:
            row[new] = value
            continue
        in_list = EACH in new.split(".")
        for home, name in [(container, new.rpartition(".")[2])] if in_list else _homes(row, new):
            if home.get(name) in (None, ""):
                home[name] = value
            elif value not in (None, "") and value_text(value) != value_text(home[name]):
                raise BadRow(f"`rename` would put {old!r} over {new!r}, which has another value")


def fill_defaults(row: Row, defaults: Mapping[str, Any]) -> None:
    for path, value in defaults.items():
        with suppress(BadRow):  # the row has something else than an object on the way
            for home, name in _homes(row, path):
                if home.get(name) is None:
                    home[name] = deepcopy(value)


def _homes(node: Any, path: str) -> list[tuple[Row, str]]:
    """Where a field at `path` belongs. Objects on the way to it are made as they are needed."""
    step, dot, rest = path.partition(".")
    if type(node) is list and step == EACH and dot:
        return [home for item in node for home in _homes(item, rest)]
    if type(node) is not dict or step == EACH:
        raise BadRow(f"there is no object to hold {path!r}")
    if path in node or not dot:
        return [(node, path)]
    if node.get(step) is None and not rest.startswith(EACH):
        node[step] = {}
    return _homes(node.get(step), rest)


class Condition:
    """One field of `where`. Values compare as key parts do, so `7` also finds a cell's "7"."""

    def __init__(self, path: str, wanted: Sequence[Any]) -> None:
        self._path = path
        self._texts = set(map(value_text, wanted))
        self._typed = {value_text(value) for value in wanted if type(value) is not str}

    def holds(self, row: Row) -> bool:
        values = (container[index] for container, index in locate(row, self._path))
        return any(self._accepts(value) for value in values if value is not None)

    def _accepts(self, value: Any) -> bool:
        text = value_text(value)
        if text in self._texts or not self._typed:
            return text in self._texts
        text = text.strip().lower()  # a spreadsheet's TRUE, or its 7.0
        with suppress(BadRow):
            text = number_text(text) if any(map(str.isdigit, text)) else text
        return text in self._typed


def value_text(value: Any) -> str:
    """A string itself, and any other value as canonical JSON."""
    if type(value) is str:
        return value
    return encode(parse(b'{"":%b}' % encode_exact(value))[""]).decode()


def masked(value: Any, key: bytes) -> Any:
    """The value's HMAC-SHA256 in hex. Null and empty text hide nothing, and stay."""
    if value is None or value == "":
        return value
    return hmac.digest(key, value_text(value).encode(), "sha256").hex()


def private_places(node: Any, path: str) -> Iterator[tuple[Any, Any]]:
    """Every place that `path` could mean, as a container and an index into it.

    Unlike `locate`, it ignores letter case and outer spaces, and enters a list without a `*`:
    a value that is missed here is stored for good. Give `path` in lower case.
    """
    if type(node) is list:
        if path == EACH:
            yield from ((node, index) for index in reversed(range(len(node))))
            return
        for item in node:
            yield from private_places(item, path.removeprefix("*."))
    elif type(node) is dict:
        if path.startswith("*."):  # a list of one, as XML gives it
            yield from private_places(node, path[2:])
        for name, rest in _private_steps(tuple(node), path):
            if rest is None:
                yield node, name
            else:
                yield from private_places(node[name], rest)


@lru_cache(maxsize=256)
def _private_steps(names: tuple[str, ...], path: str) -> list[tuple[str, str | None]]:
    """The names that `path` means, with None, and those that it leads into, with its rest."""
    steps: list[tuple[str, str | None]] = []
    for name in names:
        plain = folded(name)
        if path in (plain, EACH) or plain.startswith(f"{path}."):  # such as XML's `a.@b`
            steps.append((name, None))
        elif path.startswith(prefix := "*." if path.startswith("*.") else plain + "."):
            steps.append((name, path.removeprefix(prefix)))
    return steps


def without_private(stored: bytes, dropped: Sequence[str], masks: Sequence[str]) -> bytes:
    """Take from a stored row the values that `drop` and `mask` now hide, if it has any."""
    if not (dropped or masks):
        return stored
    row, had_any = decode_spelled(stored), False
    for path in (*dropped, *masks):
        for container, index in private_places(row, path):
            value = container[index]
            is_hidden = value in (None, "") or (type(value) is str and _MASK.fullmatch(value))
            if path in dropped or not is_hidden:
                del container[index]
                had_any = True
    return encode_exact(row) if had_any else stored


def folded(name: str) -> str:
    return name.strip().casefold()
