"""Builds many texts of one shape from their columns, with no Python code run for each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, TypeVar

T = TypeVar("T")
Piece = bytes | Iterable[bytes]
"""A part of each text: the same bytes in all of them, or a column."""


def is_uniform(column: Sequence[Any]) -> bool:
    """Whether a column that is not empty holds one value only."""
    return bool(column[0] == column[-1]) and column.count(column[0]) == len(column)


def spelled(column: Sequence[T], spell: Callable[[T], bytes]) -> Piece:
    """Spell each value, or only the first if all are the same."""
    return spell(column[0]) if is_uniform(column) else map(spell, column)


def optional(
    column: Sequence[Any], spell: Callable[[Any], list[Piece]], null: bytes
) -> list[Piece]:
    """The pieces that `spell` makes of a column's values, with `null` for each None."""
    if all(column):
        return spell(column)
    if column.count(None) == len(column):
        return [null]
    present = [value for value in column if value is not None]
    texts = joined(len(present), *spell(present))
    return [[null if value is None else next(texts) for value in column]]


def joined(count: int, *pieces: Piece) -> Iterator[bytes]:
    """Join the pieces into `count` texts."""
    merged: list[Piece] = []
    for piece in pieces:
        if merged and isinstance(piece, bytes) and isinstance(merged[-1], bytes):
            merged[-1] += piece
        else:
            merged.append(piece)
    columns = [repeat(piece, count) if isinstance(piece, bytes) else piece for piece in merged]
    return map(b"".join, zip(*columns, strict=True))
