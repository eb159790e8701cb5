"""The ledger as JSON Lines, which can be verified without a database."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.chain import Decision, Head, LedgerEntry
from streams.core.protocol.records import DeltaRecord, ErasedDelta, PartitionId
from streams.store.audit.heads import Heads
from streams.store.audit.verify import Chains, Verification, stored_partitions
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs

_LINE_BYTES_MAX = 256 << 20


class Line(DeltaRecord, kw_only=True, forbid_unknown_fields=True):
    """An entry. Its rows stay JSON text, since their hashes are of those very bytes."""

    before_sha256: str | None
    after_sha256: str | None
    hash: str
    format: Literal[1]


class _DecisionLine(Decision, frozen=True):
    format: Literal[1]


def lines(
    database: Database, feed: str, epoch: int | None, after: Heads | None, until: Heads | None
) -> Iterator[Line]:
    epochs.required(database, feed, epoch)
    starts, ends = after.of(feed) if after else {}, until.of(feed) if until else None
    for partition in stored_partitions(database, feed, epoch):
        end = entries.head(database, partition) if ends is None else ends.get(partition, Head())
        for rows in entries.rows_after(database, partition, starts.get(partition, Head()).seq):
            wanted = [entry for entry in map(entries.from_row, rows) if entry.delta.seq <= end.seq]
            yield from (line(entries.handed_out(database, entry)) for entry in wanted)
            if len(wanted) < len(rows):
                break


def line(entry: LedgerEntry) -> Line:
    """An entry as it is exported. Erased rows are null beside their hashes."""
    exported = Line(
        *msgspec.structs.astuple(entry.delta),
        before_sha256=entry.before_sha256,
        after_sha256=entry.after_sha256,
        hash=entry.hash,
        format=1,
    )
    if entry.delta.content_erased:
        exported.before = exported.after = None
    return exported


def entry(line: Line) -> LedgerEntry:
    blank = line.before is None and line.after is None
    delta = ErasedDelta.of(DeltaRecord(*msgspec.structs.astuple(line)[:20])) if blank else line
    return LedgerEntry(delta, line.before_sha256, line.after_sha256, line.hash)


def decision_line(decision: Decision) -> dict[str, Any]:
    """A decision as it is exported."""
    return {"format": 1, **msgspec.structs.asdict(decision)}


def verify_files(
    paths: Sequence[Path], feed: str | None, kept: Sequence[Heads], epoch: int | None
) -> Verification:
    """Check exports that follow each other. `feed` is by default the first line's.

    Decisions are checked only if a file holds them, and blank entries need them.
    """
    feed = feed or (kept[0].feed if kept else None)
    chains = Chains(feed, kept, epoch) if feed else None
    of_decisions = [path for path in paths if _holds_decisions(path)]
    for path in [*of_decisions, *(path for path in paths if path not in of_decisions)]:
        for where, item in _read(path, _DecisionLine if path in of_decisions else Line):
            feed = feed or item.feed
            chains = chains or Chains(feed, kept, epoch)
            if item.feed != feed:
                raise StreamsError(f"{where} is an entry of {item.feed}, not of {feed}")
            if isinstance(item, Decision):
                chains.decisions.add(item)
            elif epoch in (None, item.epoch):
                chains.add(PartitionId(feed, item.epoch, item.partition), entry(item))
    result = chains and chains.result(chains.decisions.breaks() if of_decisions else [])
    if not result or (result.ok and not result.entries):
        raise StreamsError(f"there is no entry to verify in {', '.join(map(str, paths))}")
    return result


def _holds_decisions(path: Path) -> bool:
    with suppress(StreamsError), closing(_read(path, _DecisionLine)) as decision_lines:
        return next(decision_lines, None) is not None
    return False


def _read(path: Path, kind: type[Any]) -> Generator[tuple[str, Line | Decision], None, None]:
    decode = msgspec.json.Decoder(kind).decode
    try:
        with path.open("rb") as file:
            for number, text in enumerate(iter(lambda: file.readline(_LINE_BYTES_MAX), b""), 1):
                where = f"{path}, line {number},"
                try:
                    yield where, decode(text)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    raise StreamsError(f"{where} is not a ledger entry: {error}") from None
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None
