"""What "changed" means for a feed."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from hashlib import sha256
from itertools import filterfalse
from typing import Any, Literal
from unicodedata import normalize

import msgspec

from streams.core.errors import BadRow
from streams.core.rows.amounts import read_amount
from streams.core.rows.canonical import encode, parse
from streams.core.rows.instants import read_instant
from streams.core.rows.paths import EACH, locate, project

POLICY_ID_BYTES = 8
# Bounds `changed_fields`, so that a delta's size follows from the row size limit.
CHANGED_FIELDS_CHARS_MAX = 16_384
_CANONICAL_INSTANT = re.compile(r"\d{4}-\d\d-\d\dT(?:[01]\d|2[0-3]):\d\d:\d\dZ", re.ASCII).fullmatch
_CANONICAL_NUMBER = re.compile(r"(?:0|-?[1-9]\d{0,19})(?:\.\d{0,19}[1-9])?", re.ASCII).fullmatch


class Policy(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    forbid_unknown_fields=True,
    omit_defaults=True,
):
    """The `[policy]` table of a feed file."""

    ignore: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    timestamps: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    unordered: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    currency: str = "$"

    def __post_init__(self) -> None:
        if self.ignore and self.only:
            raise ValueError("set `ignore` or `only`, not both")


class CompiledPolicy:
    """A policy, made ready to apply to rows."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.text = msgspec.json.encode(policy, order="sorted").decode()
        self.id = policy_id(self.text)
        self._ignored_names = [path for path in policy.ignore if "." not in path]
        self._ignored_paths = [path for path in policy.ignore if "." in path]
        inner_first = sorted(policy.unordered, key=lambda path: -path.count("."))
        self.rewrites: list[tuple[str, Callable[[Any], Any]]] = [
            *((path, _as_read) for path in policy.text),
            *((path, self._as_instant) for path in policy.timestamps),
            *((path, self._as_number) for path in policy.numbers),
            *((path, _as_multiset) for path in inner_first),
        ]

    def rewritten(self, texts: Collection[str], rewrite: Callable[[Any], Any]) -> dict[str, Any]:
        """Give what one of `rewrites` makes of each text. Those in canonical form cost little."""
        done: dict[str, Any] = {}
        if rewrite == self._as_instant:
            done = {text: text for text in filter(_CANONICAL_INSTANT, texts)}
        elif rewrite == self._as_number and self.policy.decimal != ",":
            done = {text: msgspec.Raw(text) for text in filter(_CANONICAL_NUMBER, texts)}
        rest = list(filterfalse(done.__contains__, texts)) if len(done) < len(texts) else []
        done.update(zip(rest, map(rewrite, rest), strict=True))
        return done

    def view(self, fields: dict[str, Any], strict: bool = True) -> dict[str, Any]:
        """The part of a parsed row that counts, in comparable form. It uses up `fields`.

        An ambiguous number or date raises `BadRow`; without `strict` it stays text.
        """
        if self.policy.only:
            fields = project(fields, self.policy.only)
        for name in self._ignored_names:
            fields.pop(name, None)
        for path in self._ignored_paths:
            for container, index in reversed(locate(fields, path)):
                del container[index]
        for path, rewrite in self.rewrites:
            for container, index in locate(fields, path):
                try:
                    container[index] = rewrite(container[index])
                except BadRow as error:
                    if strict:
                        raise BadRow(f"{path}: {error}") from None
        return fields

    def view_of(self, row: bytes) -> dict[str, Any]:
        """The view of a row that was admitted earlier, perhaps under another policy."""
        return self.view(parse(row), strict=False)

    def fingerprint(self, view: dict[str, Any]) -> bytes:
        return sha256(encode(view)).digest()

    def _as_instant(self, value: Any) -> Any:
        return (type(value) is str and read_instant(value, self.policy.date_order)) or value

    def _as_number(self, value: Any) -> Any:
        amount = read_amount(value, self.policy.decimal) if type(value) is str else None
        if amount is None:
            return value
        digits, currency = amount
        if currency in ("", self.policy.currency):
            return msgspec.Raw(digits.encode())
        return f"{digits} {currency}"


@lru_cache(maxsize=64)
def compiled_policy(policy_text: str) -> CompiledPolicy:
    return CompiledPolicy(msgspec.json.decode(policy_text, type=Policy))


def policy_id(policy_text: str) -> bytes:
    return sha256(policy_text.encode()).digest()[:POLICY_ID_BYTES]


def _as_read(value: Any) -> Any:
    """Give text as a person reads it: in NFC, trimmed, and with each run of white space as one."""
    return " ".join(normalize("NFC", value).split()) if type(value) is str else value


def _as_multiset(value: Any) -> Any:
    return sorted(value, key=encode) if type(value) is list else value


def changed_fields(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The paths at which two views differ, sorted, as a feed file would name them."""
    paths = sorted(set(_differences(before, after, "")))
    room = CHANGED_FIELDS_CHARS_MAX
    return [path for path in paths if (room := room - len(path) - 1) >= 0]


def _differences(before: dict[str, Any], after: dict[str, Any], prefix: str) -> Iterator[str]:
    for name in before.keys() ^ after.keys():
        yield prefix + name
    for name in before.keys() & after.keys():
        old, new = before[name], after[name]
        if type(old) is dict and type(new) is dict:
            yield from _differences(old, new, f"{prefix}{name}.")
        elif _pair_up(old, new):
            for old_item, new_item in zip(old, new, strict=True):
                yield from _differences(old_item, new_item, f"{prefix}{name}.{EACH}.")
        elif old != new if type(old) is str else encode(old) != encode(new):
            yield prefix + name


def _pair_up(old: Any, new: Any) -> bool:
    """Whether both are lists of equally many objects."""
    lists = type(old) is list and type(new) is list and len(old) == len(new)
    return lists and all(type(item) is dict for item in (*old, *new))
