"""What differs between two files or frames, as the differ finds it in two polls of them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from os import PathLike, fspath
from pathlib import Path
from typing import Any
from weakref import finalize

import msgspec

from streams.admin.drafting import samples
from streams.admin.drafting.layout import Layout
from streams.admin.drafting.profile import propose
from streams.admin.pairing import CheckLines, Pairing, SharedChecks, Snapshot, Spool
from streams.core.errors import BadRow, SettingsError
from streams.core.guard.deletes import Thresholds, is_start_of
from streams.core.protocol.checkpoint import Checkpoint, Entry, Step, packed_entries, unpack_entry
from streams.core.protocol.delta_batch import DeltaBatch
from streams.core.protocol.digests import digests_of, pack
from streams.core.protocol.messages import Begin, Rows
from streams.core.protocol.records import Counts, DeltaRecord
from streams.core.protocol.summary import Summary
from streams.core.rows.canonical import NOT_JSON, encode_exact, fields_of, items_of, parse
from streams.core.rows.paths import locate
from streams.core.rows.policy import CompiledPolicy, Policy
from streams.core.source_memory import SourceMemory, XmlNames
from streams.feed.file import Feed, Limits
from streams.feed.source_settings import FileSource
from streams.service.disk import DiskMap, DiskQueue
from streams.service.processes import cores, spare_process
from streams.service.progress import progress
from streams.sources import given_rows
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.content import SUFFIX
from streams.sources.formats.items import Item, Items, NoLineEnd, ReadRequest, Source
from streams.sources.formats.registry import FORMATS
from streams.sources.registry import open_source
from streams.stages.differ.dry_run import DryRun
from streams.stages.poller.batcher import Batch, RowBatcher
from streams.stages.poller.guard.delete_guard import BY_NUMBER, DeleteGuard
from streams.store.tables.scopes import Memory

_SAMPLE_ROWS = 2500
_KEY_TRIES = 3
_REASONS_MAX = 3
_LARGE_BYTES = 32 << 20
"""A child process is worth its start for a table of this size."""
_LIMITS = Limits(row_bytes=16 << 20)
_SIDES = ("old", "new")
_ONLY_TEXT = ("csv", "tsv", "xlsx", "xml")


def named_policy(*fields: Iterable[str] | None) -> Policy:
    """Make a policy of the fields for `ignore`, `only`, `numbers` and `timestamps`."""
    ignore, only, numbers, timestamps = (tuple(names or ()) for names in fields)
    if ignore and only:
        raise SettingsError("give `ignore` or `only`, not both")
    return Policy(ignore=ignore, only=only, numbers=numbers, timestamps=timestamps)


class Comparison:
    """Compares when it is made. Nothing is stored but in temporary files without a name."""

    def __init__(
        self,
        sides: Sequence[given_rows.Rows],
        key: tuple[str, ...],
        policy: Policy,
        settings: dict[str, Any],
        *,
        allow_deletes: bool = False,
    ) -> None:
        """Compare by `key`, or else by one that is found. `settings` are [source]'s, for both."""
        self.key = key
        self.notes: list[str] = []
        """What was not compared, though nothing is wrong with it."""
        self.sources: list[SourceMemory] = []
        """What each side declares of its columns, the new one first."""
        self._policy = CompiledPolicy(policy)
        self._labels = [_path(side) or label for side, label in zip(sides, _SIDES, strict=True)]
        with ExitStack() as stack:
            old, new = self._open(sides, settings, stack)
            if policy.only:
                _require_any(chain(old.blocks(), new.blocks()), policy.only)
            rest = self._paired(old, new) if key else self._paired_by_found_key(old, new)
        self._batches = DiskQueue[DeltaBatch]()
        finalize(self, self._batches.close)
        self.fields: Counter[str] = Counter()
        """In how many rows each field has changed."""
        self.summary = self._compare(rest, allow_deletes, key_was_given=bool(key))

    def differences(self) -> Iterator[DeltaRecord]:
        """Give the new and changed rows in the order of the new side, and then the deleted ones."""
        return (delta for batch in self._batches for delta in batch.records())

    def _feed(self, key: tuple[str, ...], source: FileSource | None = None) -> Feed:
        policy, path = self._policy.policy, Path.cwd() / "feed.toml"
        try:
            return Feed(
                name="compare", key=key, source=source, policy=policy, limits=_LIMITS, path=path
            )
        except ValueError as error:
            raise SettingsError(str(error)) from None

    def _open(
        self, sides: Sequence[given_rows.Rows], settings: dict[str, Any], stack: ExitStack
    ) -> list[Snapshot]:
        """Open each side. A plain file of lines is read anew for each pass, others are spooled."""
        files = [{"type": "file", "path": path} for path in map(_path, sides) if path]
        layouts = iter(samples.look_at_all(files, settings, ends=False) if files else ())
        snapshots: list[Snapshot] = []
        formats, spellings, checks = [], list[str](), SharedChecks()
        xml_names = XmlNames()
        for side in sides:
            memory = SourceMemory(xml=xml_names)
            path, reading = (
                _path(side),
                ReadRequest("", math.inf, spellings=spellings, memory=memory),
            )
            layout = next(layouts) if path else None
            formats.append(layout.format if layout else "")
            self.sources.insert(0, reading.memory)
            if not (path and layout):
                source = given_rows.GivenRows(self._feed(self.key or ("id",)), side)
                snapshots.append(Spool(map(_counted, _items(source, reading))))
                continue
            feed = self._feed_of_file(path, layout, spellings, "sheet" in settings)
            items = _items(open_source(feed), reading)
            if SUFFIX.search(path) or not FORMATS[layout.format].is_open_ended:
                snapshots.append(Spool(map(_counted, items)))
                continue
            read = partial(_read_again, feed, tuple(spellings))
            is_large_table = layout.format != "jsonl" and Path(path).stat().st_size > _LARGE_BYTES
            if is_large_table and not snapshots and cores() > 1:
                stack.enter_context(spare_process())
                stack.enter_context(checks.check_ahead(read))
            with closing(items):
                next(items, None)  # for the header's spellings
            snapshots.append(
                Snapshot(partial(checks.read_new if snapshots else checks.read_old, read))
            )
        are_text = [name in _ONLY_TEXT for name in formats]
        if sum(are_text) == 1:
            text, typed = are_text.index(True), are_text.index(False)
            snapshots[typed] = _as_text(snapshots[typed], snapshots[text], formats[text] == "xml")
        return snapshots

    def _feed_of_file(
        self, path: str, layout: Layout, spellings: list[str], sheet_was_named: bool
    ) -> Feed:
        """Make a feed that reads the file. Until the key is known, a column finds the header."""
        if layout.other_sheets and not sheet_was_named:
            left_out = ", ".join(map(repr, layout.other_sheets))
            self.notes.append(f"{path}: only the sheet {layout.sheet!r} was read, not {left_out}")
        first = layout.first_column or "id"
        spelled = next((name for name in spellings if name.lower() == first.lower()), first)
        source = msgspec.convert({"type": "file", "path": path} | layout.settings, FileSource)
        return self._feed(self.key or (spelled,), source)

    def _paired(self, old: Snapshot, new: Snapshot) -> Pairing:
        pairing = Pairing(old, new, self.key)
        pairing.take_out(self._policy)
        return pairing

    def _paired_by_found_key(self, old: Snapshot, new: Snapshot) -> Pairing:
        """Choose the key by the first rows, and again if later ones turn out to share it."""
        old_rows, new_rows = (_parsed(_first_rows(side)) for side in (old, new))
        for _ in range(_KEY_TRIES):
            some = old_rows or new_rows
            if not (proposal := some and propose(some, new_rows or old_rows)):
                raise SettingsError("there are no rows, or no field to be their key: name the key")
            if proposal.key == self.key:
                break
            self.key = proposal.key
            rest = self._paired(old, new)
            clashes = [] if proposal.repeats else list(map(rest.clashes, (rest.old, rest.new)))
            if not any(clashes):
                break
            old_rows, new_rows = old_rows + _parsed(clashes[0]), new_rows + _parsed(clashes[1])
        return rest

    def _compare(self, rest: Pairing, allow_deletes: bool, *, key_was_given: bool) -> Summary:
        memory, known = Memory(), _KnownRows(self._policy)
        polls = [
            self._poll(rest.old, memory, [], known.add, trusted=True),
            self._poll(rest.new, memory, [known], self._keep, trusted=allow_deletes),
        ]
        reasons = polls[1].reasons[:] if polls[1].counts.missing else []
        for label, poll in zip(self._labels, polls, strict=True):
            counts = poll.counts
            if key_was_given and not (rest.pairs or poll.has_keys) and counts.quarantined:
                raise SettingsError(f"{label}: no row has the key that was named: {poll.faults[0]}")
            reasons += [f"{label}: {fault}" for fault in poll.faults]
            if counts.conflicts:
                reasons.append(
                    f"{label}: {counts.conflicts:,} rows differ from an earlier one with their key"
                )
        counts = msgspec.structs.replace(counts, unchanged=counts.unchanged + rest.pairs)
        return Summary(feed="", polls=1, outcome="finished", counts=counts, reasons=reasons)

    def _keep(self, batch: DeltaBatch) -> None:
        self.fields.update(name for names in batch.changed_fields for name in names)
        size = sum(len(row or b"") for row in (*batch.befores, *batch.afters))
        self._batches.add(batch, size)

    def _poll(
        self,
        side: Snapshot,
        memory: Memory,
        states: "list[_KnownRows]",
        take: Callable[[DeltaBatch], None],
        *,
        trusted: bool,
    ) -> "_Outcome":
        """Run one side through the guard and the differ. Only damage withholds its deletes."""
        outcome, is_unended = _Outcome(take), False
        begin = Begin(
            feed="compare",
            epoch=1,
            key_fields=list(self.key),
            poll_id=_SIDES[len(states)],
            scope="",
            polled_at="1970-01-01T00:00:00.000000Z",
            time_allowed_ms=1 << 40,
            policy=self._policy.text,
            row_bytes=_LIMITS.row_bytes,
        )
        reading = ReadRequest("", math.inf)
        batcher = RowBatcher(self._feed(self.key), reading, begin.poll_id, hashes=True)
        with (
            closing(DeleteGuard(memory, self._policy, Thresholds())) as guard,
            DryRun(states, outcome.watch).open(begin) as differ,
        ):
            for event in batcher.from_source(side.items()):
                if not isinstance(event, Batch):
                    guard.note(event)
                elif is_unended and states:
                    guard.watch_unended(
                        event.rows, overruled=trusted, is_cut_short=states[0].has_more_of
                    )
                elif is_unended:
                    guard.watch_unended(event.rows, overruled=True)
                else:
                    guard.watch(event.rows)
                if isinstance(event, Batch):
                    outcome.has_keys |= any(event.rows.keys)
                    differ.send(event.rows)
                    progress.advance(len(event.rows.keys))
                is_unended = isinstance(event, NoLineEnd)
            guard.end_read()
            doubt = None if trusted else guard.verdict()
            doubt = doubt if doubt and doubt.rule not in BY_NUMBER else None
            guard.conclude(doubt)
            differ.end("finished", doubt is None, doubt.reason if doubt else None)
        return outcome


class _Outcome:
    """What the differ made of one side."""

    def __init__(self, take: Callable[[DeltaBatch], None]) -> None:
        self.counts = Counts()
        self.reasons: list[str] = []
        """Why deletes were withheld."""
        self.faults: list[str] = []
        """Why the first few rows were quarantined."""
        self.has_keys = False
        self._take = take

    def watch(self, step: Step) -> None:
        for batch in step.batches:
            self._take(batch)
        for record in step.quarantine[: _REASONS_MAX - len(self.faults)]:
            self.faults.append(f"line {record.line}: " * bool(record.line) + record.reason)
        if report := step.report:
            self.counts, self.reasons = report.counts, [report.reason] if report.reason else []


class _KnownRows:
    """The old side's rows, as the state against which the differ holds the new side."""

    def __init__(self, policy: CompiledPolicy) -> None:
        self._policy_id = policy.id
        self._entries = DiskMap()
        self._segments: list[bytes] = []

    def add(self, batch: DeltaBatch) -> None:
        self._entries.update(packed_entries(batch))
        self._segments.append(pack(self._policy_id, batch.keys, digests_of(batch.fingerprints)))

    def load(self) -> Checkpoint:
        return Checkpoint()

    def entries(self, scope: str, keys: Sequence[bytes]) -> list[Entry | None]:
        packed = self._entries.get(keys)
        return [unpack_entry(packed[key]) if key in packed else None for key in keys]

    def segments(self, scope: str) -> Iterator[bytes]:
        return iter(self._segments)

    def segments_since(self, scope: str, offset: int) -> Iterator[bytes]:
        return self.segments(scope)

    def has_more_of(self, rows: Rows) -> bool:
        """Whether one of these rows is what is left of a known one when its line is cut short."""
        return any(
            entry
            and entry.row
            and entry.row != row
            and is_start_of(row.decode(), entry.row.decode())
            for row, entry in zip(rows.contents, self.entries("", rows.keys), strict=True)
        )


def _path(side: given_rows.Rows) -> str | None:
    if not isinstance(side, str | PathLike):
        return None
    if "://" in (path := fspath(side)) or not Path(path).exists():
        raise SettingsError(f"{path.rpartition('@')[2].partition('?')[0]}: there is no such file")
    return path


def _items(source: Source, reading: ReadRequest) -> Items:
    with closing(source):
        yield from source.read(reading)


def _read_again(feed: Feed, spellings: Sequence[str], check_lines: CheckLines) -> Items:
    reading = ReadRequest("", math.inf, spellings=list(spellings), check_lines=check_lines)
    return _items(open_source(feed), reading)


def _counted(item: Item) -> Item:
    progress.advance(len(item.records) if isinstance(item, RowBlock) else 0)
    return item


def _first_rows(side: Snapshot) -> Iterator[bytes]:
    parts = (part for block in side.blocks() for part in block.split(_SAMPLE_ROWS))
    return islice((row for part in parts for row in part.rows()), _SAMPLE_ROWS)


def _require_any(blocks: Iterator[RowBlock], paths: Sequence[str]) -> None:
    if first := next(blocks, None):
        rows = (row for block in chain([first], blocks) for row in _parsed(block.rows()))
        if not any(locate(row, path) for row in rows for path in paths):
            raise SettingsError(f"no row has {' or '.join(paths)}, so no change would show")


def _parsed(rows: Iterable[bytes]) -> list[dict[str, Any]]:
    parsed = []
    for row in rows:
        with suppress(BadRow):
            parsed += [parse(row)] if len(row) <= _LIMITS.row_bytes else []
    return parsed


def _as_text(typed: Snapshot, text: Snapshot, is_nested: bool) -> Snapshot:
    """Give one side's values as the other, which has only text, would hold them.

    A table cannot leave a field out, so an absent one is empty, as is null.
    """
    blank = {} if is_nested else {name: "" for row in _parsed(_first_rows(text)) for name in row}

    def converted(row: bytes) -> bytes:
        try:
            fields = {name: _text(raw, is_nested) for name, raw in fields_of(row).items()}
        except NOT_JSON:
            return row  # to be quarantined with its own reason
        return encode_exact(blank | fields)

    return Spool(
        replace(item, records=list(map(converted, item.rows())), table=None)
        if isinstance(item, RowBlock)
        else item
        for item in typed.items()
    )


def _text(value: msgspec.Raw, is_nested: bool) -> Any:
    spelled = bytes(value)
    if is_nested and spelled.startswith(b"{"):
        return {name: _text(item, True) for name, item in fields_of(value).items()}
    if is_nested and spelled.startswith(b"["):
        return [_text(item, True) for item in items_of(value)]
    return value if spelled.startswith(b'"') else "" if spelled == b"null" else spelled.decode()
