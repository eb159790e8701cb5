"""A made-up catalog that nothing was tuned to: free text with accents, and a random key.

It is written in every format and shape that `breadth` reads.
"""

import csv
import json
import random
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from ops.bench.environment import FOLDER

Row = dict[str, Any]
PAGE_ROWS = 1000
_WORDS = (
    "café naïve Zürich señor crème brûlée smörgåsbord façade jalapeño São Paulo résumé piñata the "
    "of and with delivery pending ordered shipped invoice warehouse returned spare parts north"
)


@cache
def _phrases() -> list[str]:
    chosen, words = random.Random(7), _WORDS.split()
    return [" ".join(chosen.choices(words, k=chosen.randint(3, 14))) for _ in range(4096)]


def plain(number: int, raised: bool) -> Row:
    digest, phrases = sha256(str(number).encode()).digest(), _phrases()
    a, b, c = (int.from_bytes(digest[at : at + 3]) for at in (16, 19, 22))
    return {
        "id": digest[:16].hex(),
        "title": phrases[a % 4096][:40].strip(),
        "notes": f"{phrases[b % 4096]}, {phrases[c % 4096]}",
        "city": phrases[c % 4096].partition(" ")[0],
        "price": (a % 90_000 + 500 * raised) / 100,
        "stock": b % 500,
        "active": c % 7 > 0,
        "supplier": f"S-{a % 9973:04}",
        "updated_at": f"2026-{a % 12 + 1:02}-{b % 28 + 1:02}T{c % 24:02}:{a % 60:02}:{b % 60:02}Z",
    }


def wide(number: int, raised: bool) -> Row:
    return plain(number, raised) | {f"measure_{n}": (number * n) % 1009 for n in range(291)}


def deep(number: int, raised: bool) -> Row:
    row = inner = plain(number, raised)
    for level in range(12):
        inner = {"level": level, "tags": ["a", level], "parts": [inner]}
    return {"id": row["id"], "tree": inner}


def long(number: int, raised: bool) -> Row:
    start = number % 3800
    return plain(number, raised) | {"body": "\n".join(_phrases()[start : start + 256])}


def rows(count: int, snapshot: int, shape: Callable[[int, bool], Row] = plain) -> Iterator[Row]:
    """In the second snapshot, one row in a hundred has another price."""
    return (shape(number, snapshot == 2 and number % 100 == 7) for number in range(count))


def changed(count: int) -> int:
    return len(range(7, count, 100))


def written(
    count: int, snapshot: int, extension: str, shape: Callable[[int, bool], Row] = plain
) -> Path:
    path = FOLDER / f"catalog-{shape.__name__}-{count}-{snapshot}.{extension}"
    if not path.exists():
        draft = FOLDER / f"draft.{extension}"
        draft.unlink(missing_ok=True)
        _WRITERS[extension](draft, rows(count, snapshot, shape))
        draft.replace(path)
    return path


def _line(row: Row) -> str:
    return json.dumps(row, ensure_ascii=False, separators=(",", ":"))


def _pages(items: Iterator[Row], size: int) -> Iterator[list[Row]]:
    return iter(lambda: list(islice(items, size)), [])


def _json_lines(path: Path, items: Iterator[Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{_line(row)}\n" for row in items)


def _json(path: Path, items: Iterator[Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write('{"rows":[' + _line(next(items)))
        file.writelines(f",{_line(row)}" for row in items)
        file.write("]}")


def _replies(path: Path, items: Iterator[Row]) -> None:
    """A line for each page of an API."""
    _json_lines(path, ({"rows": page} for page in _pages(items, PAGE_ROWS)))


def _csv(path: Path, items: Iterator[Row]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(plain(0, False))
        writer.writerows(row.values() for row in items)


def _xml(path: Path, items: Iterator[Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write("<catalog>\n")
        for row in items:
            fields = (f"<{name}>{escape(str(value))}</{name}>" for name, value in row.items())
            file.write(f"<item>{''.join(fields)}</item>\n")
        file.write("</catalog>\n")


def _parquet(path: Path, items: Iterator[Row]) -> None:
    import pyarrow
    from pyarrow import parquet

    schema = pyarrow.Table.from_pylist([plain(0, False)]).schema
    with parquet.ParquetWriter(path, schema) as writer:
        for page in _pages(items, 20_000):
            writer.write_table(pyarrow.Table.from_pylist(page, schema))


def _workbook(path: Path, items: Iterator[Row]) -> None:
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append(list(plain(0, False)))
    for row in items:
        sheet.append(list(row.values()))
    book.save(path)


def _sqlite(path: Path, items: Iterator[Row]) -> None:
    names = list(plain(0, False))
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"CREATE TABLE items ({', '.join(names)})")
        database.executemany(f"INSERT INTO items VALUES (:{', :'.join(names)})", items)


_WRITERS = {
    "jsonl": _json_lines,
    "json": _json,
    "replies": _replies,
    "csv": _csv,
    "xml": _xml,
    "parquet": _parquet,
    "xlsx": _workbook,
    "db": _sqlite,
}
