"""A row's values as a person reads them, with the words marked in which two of them differ."""

import re
import unicodedata
from collections.abc import Collection
from typing import NamedTuple

import msgspec
from rapidfuzz.distance import Levenshtein

from streams.core.guard.rules import Example
from streams.core.protocol.delta_filter import with_parents
from streams.core.protocol.records import DeltaRecord
from streams.feed.file import Feed
from streams.queries.field_changes import FieldChange, field_changes, leaves, shortened
from streams.queries.net_changes import NetChange
from streams.service.log import printable

_SHORT_CHARS, _SUMMARY_CHARS, _CONTEXT_CHARS = 24, 64, 24
_WORDS_MAX = 20_000
"""What lies between a text's first and last edit is marked as one beyond so many words."""
_EMPTY = ("null", '""', "[]", "{}")
_WORD = re.compile(r"\s*(?:[0-9A-Za-z\u00c0-\u052f]+(?:\.[0-9]+)?|\S)|\s+")
_PART_OF_TEXT = "\t\n\r\u00ad\u200b\u200c\u200d\u200e\u200f\u2060"
"""Python calls them unprintable. Unlike an override of direction, they cannot disguise a text."""
_BREAKS = {"\t": "tab", "\n": "line break", "\r": "carriage return"}
Pieces = list[tuple[str, bool]]
"""Each piece of a text, and whether it is marked. An absent value has none."""


class Edit(NamedTuple):
    path: str
    old: Pieces
    new: Pieces
    is_long: bool


class Edits(NamedTuple):
    shown: list[Edit]
    more: int


class Summary(NamedTuple):
    cells: list[tuple[str, str]]
    more: int


def readable(text: str) -> str:
    """Return the text as it reads, with only its control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(c if _is_blank(c) else printable(c) for c in text)


def edits(
    change: DeltaRecord | NetChange, most: int, chars_max: int, first: Collection[str] = ()
) -> Edits:
    """Return `most` of a change's edits. Those of the fields in `first` lead, and are all there."""
    paths = sorted(change.changed_fields, key=lambda path: not is_among(path, first))
    most = max(most, sum(is_among(path, first) for path in paths))
    fields = field_changes(change.before or "{}", change.after or "{}", paths[:most])
    shown = [edit(field, chars_max, field.path) for field in fields[:most]]
    return Edits(shown, len(fields[most:]) + len(paths[most:]))


def cells(row: str | msgspec.Raw | None, chars_max: int) -> list[tuple[str, str]]:
    """Return each field's dotted path and its value."""
    return [(path, _shown(value, chars_max)) for path, value in leaves(row or "{}")]


def summary(
    row: str | msgspec.Raw | None, feed: Feed, most: int, first: Collection[str] = ()
) -> Summary:
    """Return the fields that say most about a row: `first`, then filled ones beside its key."""
    parent = "".join(feed.key[0].rpartition(".")[:2])
    left_out = {*feed.key, *feed.policy.ignore}

    def rank(leaf: tuple[str, str]) -> tuple[bool, ...]:
        path, value = leaf
        return not is_among(path, first), value in _EMPTY, not path.startswith(parent)

    kept = [leaf for leaf in leaves(row or "{}") if left_out.isdisjoint(with_parents([leaf[0]]))]
    shown = [
        (path.removeprefix(parent), _shown(value, _SUMMARY_CHARS))
        for path, value in sorted(kept, key=rank)[: max(most, len(first))]
    ]
    return Summary(shown, len(kept) - len(shown))


def is_among(path: str, fields: Collection[str]) -> bool:
    """Whether a path is one of `fields`, lies inside one, or holds one."""
    return any(name in fields for name in with_parents([path])) or path in with_parents(fields)


def _shown(value: str, chars_max: int) -> str:
    return readable(shortened(_unquoted(value), chars_max))


def edit(change: FieldChange | Example, chars_max: int, path: str = "") -> Edit:
    """Mark how two values differ. Quotes are dropped unless they tell a text from a number."""
    texts = [change.before or "", change.after or ""]
    if all(text in ("", "null") or text.startswith('"') for text in texts):
        texts = list(map(_unquoted, texts))
    old, new = texts
    is_long = bool(old and new) and max(len(old), len(new)) > _SHORT_CHARS
    sides = [(old, False)] * bool(old), [(new, False)] * bool(new)
    if is_long or (" " in old and " " in new) or _look(old) == _look(new) != '""':
        sides = _marked(old, new) or sides
    old_side, new_side = (_fitted(side, chars_max) for side in sides)
    return Edit(path, old_side, new_side, is_long)


def _marked(old: str, new: str) -> tuple[Pieces, Pieces] | None:
    """Mark where two values differ. None if they have nothing in common."""
    words = [_words(old), _words(new)]
    sides: tuple[Pieces, Pieces] = [], []
    in_common = _look(old) == _look(new)
    for differs, parts in _stretches(*words):
        in_common |= not differs
        if differs and _look(parts[0]) == _look(parts[1]):
            parts = list(map(_spelled_out, parts))
        for pieces, text in zip(sides, parts, strict=True):
            space = " " * (differs and text[:1] == " " and text[1:2].strip() != "")
            pieces += [(space, False), (text[len(space) :], differs)] if text else []
    return sides if in_common else None


def _words(text: str) -> list[str]:
    """A text that is too long to compare word by word is compared in longer pieces."""
    words = _WORD.findall(text)
    if len(words) <= _WORDS_MAX:
        return words
    half = _WORDS_MAX // 2
    return [*words[:half], "".join(words[half:-half]), *words[-half:]]


def _stretches(old: list[str], new: list[str]) -> list[tuple[bool, list[str]]]:
    """Split two texts into stretches that are alike in both, and those that differ."""
    stretches: list[tuple[bool, list[str]]] = []
    for step in Levenshtein.opcodes(old, new):
        differs = step.tag != "equal"
        if not stretches or stretches[-1][0] != differs:
            stretches.append((differs, ["", ""]))
        stretches[-1][1][0] += "".join(old[step.src_start : step.src_end])
        stretches[-1][1][1] += "".join(new[step.dest_start : step.dest_end])
    return stretches


def _fitted(pieces: Pieces, chars_max: int) -> Pieces:
    """Cut what lies between a long text's marks. Marks beyond the room are counted at its end."""
    if sum(len(text) for text, _ in pieces) <= chars_max or len(pieces) == 1:
        return [(readable(shortened(text, chars_max)), marked) for text, marked in pieces]
    fitted: Pieces = []
    room = 4 * chars_max
    for index, (text, marked) in enumerate(pieces):
        if room < 0 and marked:
            return [*fitted, (f"… and {sum(mark for _, mark in pieces[index:]):,} more", False)]
        head = text[:_CONTEXT_CHARS] if index else ""
        tail = text[-_CONTEXT_CHARS:] if index < len(pieces) - 1 else ""
        if not marked and len(text) > len(head + tail) + 1:
            text = "…".join([re.sub(r"(?<= )\S+$", "", head), re.sub(r"^\S+(?= )", "", tail)])
        fitted.append((readable(shortened(text, chars_max)), marked))
        room -= len(fitted[-1][0])
    return fitted


def _is_blank(character: str) -> bool:
    return character in _PART_OF_TEXT or unicodedata.category(character).startswith("Z")


def _look(text: str) -> str:
    """Return what is left of a text for an eye that cannot tell one blank from another."""
    return "".join(c for c in unicodedata.normalize("NFC", text[:1000]) if not _is_blank(c))


def _spelled_out(text: str) -> str:
    """Name the blanks and accents in a text that looks like another."""
    return "".join(
        f"⟨{_BREAKS.get(c) or unicodedata.name(c).lower()}⟩"
        if (_is_blank(c) and c != " ") or unicodedata.combining(c)
        else c
        for c in text
    )


def _unquoted(value: str) -> str:
    try:
        text = msgspec.json.decode(value, type=str)
    except msgspec.DecodeError:  # it is no text, or was cut short
        return value
    return text if text and text == text.strip() and text != "null" else f'"{text}"'
