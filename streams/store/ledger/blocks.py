"""The `entry_blocks` table, and the search of entries that it makes quick.

Each whole block of 1,024 entries has one row: its span of time, and a tag for each op, scope and
changed field in it. An index on those columns would cost a write for every entry.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple
from zlib import crc32

import msgspec

from streams.core.protocol.delta_filter import DeltaFilter, with_parents
from streams.core.protocol.records import PartitionId
from streams.store.db.database import AT_PARTITION, Database, json_text, marks
from streams.store.ledger import pages
from streams.store.ledger.stored_entries import MARKS

BLOCK_ENTRIES = 1024
_SUMMARIES_AT_ONCE = 256
"""Bounds the work of one append, while the entries of an earlier release are summarised."""
_BLOCKS_A_QUERY = 4096
_READ_MAX = 8 * BLOCK_ENTRIES
_TAGS_MAX = 4096
_ANYTHING = "*"
_IN_SPAN = f"{AT_PARTITION} AND seq > ? AND seq <= ?"
_decode_fields = msgspec.json.Decoder(list[str]).decode


class Span(NamedTuple):
    """The entries of a partition beyond `after`, up to `last`."""

    after: int
    last: int
    first_at: str
    last_at: str
    """No entry in it was polled before the first of these, or after the second."""


class Match(NamedTuple):
    polled_at: str
    seq: int
    changed_fields: str
    scope: str
    key: str
    op: str


def summarise(database: Database, partition: PartitionId, head_seq: int) -> None:
    """Add the missing rows for the whole blocks up to `head_seq`."""
    whole = head_seq // BLOCK_ENTRIES
    done = _summarised(database, partition) if whole else 0
    after, last = done * BLOCK_ENTRIES, min(whole, done + _SUMMARIES_AT_ONCE) * BLOCK_ENTRIES
    if after >= last:
        return
    sql = f"""SELECT block, op, scope, changed_fields, (
            SELECT polled_at FROM entry_runs WHERE {AT_PARTITION} AND run = kinds.run
        ) FROM (
            SELECT DISTINCT (seq - 1) / {BLOCK_ENTRIES} AS block, op, scope, changed_fields, run
            FROM stored_entries WHERE {_IN_SPAN}
        ) AS kinds"""
    tags: dict[int, set[str]] = {block: set() for block in range(done, last // BLOCK_ENTRIES)}
    times: defaultdict[int, set[str]] = defaultdict(set)
    rows = database.query(sql, *partition.columns, *partition.columns, after, last)
    for block, op, scope, fields, polled_at in rows:
        tags[block] |= {_tag("op", op), _tag("scope", scope)}
        tags[block] |= {_tag("field", name) for name in with_parents(_fields(fields))}
        times[block].add(polled_at or "")
    summaries = []
    for block, named in tags.items():
        span = min(times[block], default=""), max(times[block], default="")
        listed = " ".join(sorted(named)) if len(named) <= _TAGS_MAX else _ANYTHING
        summaries.append((*partition.columns, block, *span, listed))
    database.execute_many(f"INSERT INTO entry_blocks VALUES ({marks(7)})", summaries)


def spans(
    database: Database, partition: PartitionId, last: int, only: DeltaFilter
) -> Iterator[Span]:
    """The blocks up to seq `last` that may hold an entry which passes the filter, newest first."""
    summarised = _summarised(database, partition)
    of_runs = f"""SELECT coalesce(min(polled_at), ''), coalesce(max(polled_at), '') FROM entry_runs
        WHERE {AT_PARTITION} AND run IN (SELECT run FROM stored_entries WHERE {_IN_SPAN})"""
    for block in range((last - 1) // BLOCK_ENTRIES, summarised - 1, -1):
        seqs = _seqs_of(block, last)
        yield Span(
            *seqs, *database.query(of_runs, *partition.columns, *partition.columns, *seqs)[0]
        )
    condition, parameters = _block_condition(only)
    sql = f"""SELECT block, first_at, last_at FROM entry_blocks WHERE {AT_PARTITION}
        AND block < ? {condition} ORDER BY block DESC LIMIT {_BLOCKS_A_QUERY}"""
    below = min(summarised, (last - 1) // BLOCK_ENTRIES + 1)
    while below and (rows := database.query(sql, *partition.columns, below, *parameters)):
        yield from (Span(*_seqs_of(block, last), *times) for block, *times in rows)
        below = rows[-1][0] if len(rows) == _BLOCKS_A_QUERY else 0


def search(
    database: Database, partition: PartitionId, span: Span, only: DeltaFilter
) -> Iterator[Match]:
    """The span's entries that pass the filter, but for `when`, newest first."""
    condition, parameters = _narrowed(partition, span, only)
    sql = f"SELECT seq FROM stored_entries WHERE {condition} ORDER BY seq DESC"
    seqs = database.values(sql, *parameters)
    key = "key" if only.key else "''"
    if seqs:
        sql = f"""SELECT polled_at, seq, changed_fields, scope, {key}, op FROM entries
            WHERE {_IN_SPAN} AND seq + 0 IN ({pages.listed(seqs)}) ORDER BY seq DESC"""
        rows = database.query(sql, *partition.columns, seqs[-1] - 1, seqs[0])
        yield from (
            match
            for match in map(Match._make, rows)
            if only.has_time(match.polled_at)
            if not only.fields or only.has_field(match.op, _fields(match.changed_fields))
            if not only.key or only.key.items() <= msgspec.json.decode(match.key).items()
        )


def keys_in_time(
    database: Database, partition: PartitionId, last: int, fields: Sequence[str], only: DeltaFilter
) -> Iterator[list[tuple[int, str]]]:
    """Give the entries up to seq `last` in the filter's time and scope, oldest first, in pages.

    Each is its `seq`, and a text that stands for its scope and key, whose `fields` are given.
    Where the filter has a key, some entries of other keys may be among them.
    """
    key = "key"
    names: list[str] = []
    for mark, name in zip(MARKS, fields, strict=False):  # a migrated entry's key has no marks
        key, names = f"replace({key}, ?, ?)", [*names, mark.decode(), json_text(name) + ":"]
    oldest_first = reversed(list(spans(database, partition, last, only)))
    for is_inside, alike in groupby(
        oldest_first, lambda span: only.has_time(span.first_at) and only.has_time(span.last_at)
    ):
        for span in joined(alike):
            condition, parameters = _narrowed(partition, span, only)
            if not is_inside:
                condition += f""" AND (SELECT polled_at FROM entry_runs
                    WHERE {AT_PARTITION} AND run = stored_entries.run) BETWEEN ? AND ?"""
                parameters += [*partition.columns, only.since or "", only.until or span.last_at]
            sql = f"SELECT seq, {key} || scope FROM stored_entries WHERE {condition} ORDER BY seq"
            yield database.query(sql, *names, *parameters)


def keys_with(
    database: Database, partition: PartitionId, span: Span, characters: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Give each new scope and key of a span that has these lower-case characters, in order."""
    sql = f"SELECT seq FROM stored_entries WHERE {_IN_SPAN} AND version = 1 AND lower(key) LIKE ?"
    pattern = "%".join(["", *characters, ""])
    if seqs := database.values(sql, *partition.columns, span.after, span.last, pattern):
        listed = pages.listed(seqs)
        sql = f"SELECT scope, key FROM entries WHERE {AT_PARTITION} AND seq IN ({listed})"
        for scope, key in database.query(sql, *partition.columns):
            yield scope, msgspec.json.decode(key)


def joined(oldest_first: Iterable[Span]) -> list[Span]:
    """Join spans that follow each other, up to as many entries as one query should read."""
    longer: list[Span] = []
    for span in oldest_first:
        if longer and longer[-1].last == span.after and span.last - longer[-1].after <= _READ_MAX:
            after, _, first_at, last_at = longer.pop()
            span = Span(after, span.last, min(first_at, span.first_at), max(last_at, span.last_at))
        longer.append(span)
    return longer


def field_counts(database: Database, partition: PartitionId, after: int, last: int) -> Counter[str]:
    """How many of these entries changed each field."""
    sql = f"SELECT changed_fields, count(*) FROM stored_entries WHERE {_IN_SPAN} GROUP BY 1"
    counts: Counter[str] = Counter()
    for text, count in database.query(sql, *partition.columns, after, last):
        counts.update(dict.fromkeys(_fields(text), count))
    return counts


def _summarised(database: Database, partition: PartitionId) -> int:
    sql = f"SELECT block + 1 FROM entry_blocks WHERE {AT_PARTITION} ORDER BY block DESC LIMIT 1"
    return database.value(sql, *partition.columns) or 0


def _seqs_of(block: int, last: int) -> tuple[int, int]:
    return block * BLOCK_ENTRIES, min((block + 1) * BLOCK_ENTRIES, last)


def _narrowed(partition: PartitionId, span: Span, only: DeltaFilter) -> tuple[str, list[Any]]:
    """Make a condition on a span's stored entries, which all that pass the filter meet."""
    stored: dict[str, list[Any]] = {_IN_SPAN: [*partition.columns, span.after, span.last]}
    if only.scope is not None:
        stored["scope = ?"] = [only.scope]
    if only.ops:
        stored[f"op IN ({marks(len(only.ops))})"] = list(only.ops)
    # LIKE only narrows: SQLite's ignores letter case, and it cannot tell a name from a value.
    if only.fields:
        starts = [_containing(json_text(name)[:-1]) for name in with_parents(only.fields)]
        stored[f"(op <> 'changed' OR {_like('changed_fields', len(starts), 'OR')})"] = starts
    if only.key:
        stored[_like("key", len(only.key), "AND")] = [
            *map(_containing, map(json_text, only.key.values()))
        ]
    return " AND ".join(stored), [value for values in stored.values() for value in values]


def _block_condition(only: DeltaFilter) -> tuple[str, list[str]]:
    sql, parameters = "", []
    for column, time in (("last_at >=", only.since), ("first_at <=", only.until)):
        if time is not None:
            sql += f" AND {column} ?"
            parameters.append(time)
    choices = [[_tag("op", op) for op in only.ops]]
    if only.scope is not None:
        choices.append([_tag("scope", only.scope)])
    if only.fields:
        unjudged = [_tag("op", op) for op in only.ops or ("new", "deleted") if op != "changed"]
        choices.append([*unjudged, *(_tag("field", name) for name in with_parents(only.fields))])
    for tags in filter(None, choices):
        sql += f" AND {_like('tags', len(tags) + 1, 'OR')}"
        parameters += [_ANYTHING, *map(_containing, tags)]
    return sql, parameters


def _tag(kind: str, name: str) -> str:
    return f"{crc32(f'{kind} {name}'.encode()):08x}"


def _fields(text: str) -> list[str]:
    """A damaged entry must not stop the writer: it is for `ledger verify` to report."""
    try:
        return _decode_fields(text)
    except msgspec.DecodeError:
        return []


def _like(column: str, count: int, joint: str) -> str:
    return "(" + f" {joint} ".join([f"{column} LIKE ? ESCAPE '!'"] * count) + ")"


def _containing(text: str) -> str:
    return "%" + text.replace("!", "!!").replace("%", "!%").replace("_", "!_") + "%"
