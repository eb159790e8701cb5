"""What differs between two files, as two polls would find it. Nothing is stored."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from streams.admin.drafting import samples
from streams.admin.drafting.profile import propose
from streams.admin.indexed_file import IndexedFile
from streams.admin.same_records import SameRecords
from streams.core.errors import BadRow, SettingsError
from streams.core.guard.deletes import Thresholds
from streams.core.protocol.records import Counts
from streams.core.protocol.summary import Summary
from streams.core.rows.canonical import parse
from streams.core.rows.keys import decode_key
from streams.core.rows.policy import CompiledPolicy, Policy, changed_fields
from streams.feed.file import Feed, Limits
from streams.feed.source_settings import FileSource
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.items import Contradiction, Item, NoLineEnd, ReadRequest
from streams.sources.registry import open_source
from streams.stages.poller.batcher import Batch, RowBatcher
from streams.stages.poller.guard.delete_guard import BY_NUMBER, DeleteGuard
from streams.store.tables.scopes import Memory

_SAMPLE_ROWS = 2500
_KEY_TRIES = 3
_LIMITS = Limits(row_bytes=16 << 20)
_Row = dict[str, Any]
_Screen = Callable[[Iterable[Item]], Iterable[Item]]


class Difference(NamedTuple):
    op: str
    key: dict[str, str]
    before: bytes | None
    after: bytes | None
    changed_fields: list[str]


class Comparison:
    """Reads both files when it is made. Close it to free their rows."""

    def __init__(
        self,
        paths: Sequence[str],
        key: tuple[str, ...],
        policy: Policy,
        settings: dict[str, Any],
        *,
        allow_deletes: bool = False,
    ) -> None:
        self.fields: Counter[str] = Counter()
        """In how many rows each field has changed, among the differences given so far."""
        self._policy = CompiledPolicy(policy)
        self._allow_deletes = allow_deletes
        self._reading = ReadRequest("", math.inf)
        self._files = ExitStack()
        self._paths = paths
        self._feeds = [self._feed(path, settings) for path in paths]
        self.key = key
        if key:
            self._load()
        else:
            self._find_key()
        for path, file in zip(paths, (self._old, self._new), strict=True):
            if key and file.counts.quarantined and not (file.numbers or file.set_aside):
                raise SettingsError(
                    f"{path}: no row has the key that --key names: {file.reasons[0]}"
                )

    def close(self) -> None:
        self._files.close()

    def differences(self) -> Iterator[Difference]:
        """Give the new and changed rows in the order of the new file, and then the deleted ones."""
        old, new, view_of = self._old, self._new, self._policy.view_of
        for key, number in new.numbers.items():
            if (earlier := old.numbers.get(key)) is None:
                yield Difference("new", self._named(key), None, new.text(number), [])
            elif old.digests[earlier] != new.digests[number]:
                before, after = old.text(earlier), new.text(number)
                fields = changed_fields(view_of(before), view_of(after))
                self.fields.update(fields)
                yield Difference("changed", self._named(key), before, after, fields)
        for key in () if self._doubt else self._absent():
            yield Difference("deleted", self._named(key), old.text(old.numbers[key]), None, [])

    def summary(self, found: Counter[str]) -> Summary:
        """`found` counts the differences by their `op`."""
        old, new = self._old, self._new
        counts: Counts = replace(
            new.counts,
            new=found["new"],
            changed=found["changed"],
            deleted=found["deleted"],
            unchanged=self._alike + len(new.numbers) - found["new"] - found["changed"],
            missing=len(self._absent()) if self._doubt else 0,
        )
        reasons = [self._doubt] if self._doubt and counts.missing else []
        for path, file in zip(self._paths, (old, new), strict=True):
            reasons += [f"{path}: {reason}" for reason in file.reasons]
            if clashes := file.counts.conflicts:
                reasons.append(
                    f"{path}: {clashes:,} rows differ from an earlier one with their key"
                )
        return Summary(feed="", polls=1, outcome="finished", counts=counts, reasons=reasons)

    def _absent(self) -> list[bytes]:
        new = self._new
        return [k for k in self._old.numbers if k not in new.numbers and k not in new.set_aside]

    def _named(self, key: bytes) -> dict[str, str]:
        return dict(zip(self.key, decode_key(key)[1], strict=True))

    def _feed(self, path: str, settings: dict[str, Any]) -> Feed:
        """Give a feed that reads the file. For now its key only serves to find a table's header."""
        source = {"type": "file", "path": path}
        if "://" in path or not Path(path).exists():
            raise SettingsError(
                f"{path.rpartition('@')[2].partition('?')[0]}: there is no such file"
            )
        layout = samples.look_at(source, settings, ends=False)
        return Feed(
            name="compare",
            key=(layout.first_column or "id",),
            source=msgspec.convert(source | layout.settings, FileSource),
            policy=self._policy.policy,
            limits=_LIMITS,
            path=Path.cwd() / "feed.toml",
        )

    def _find_key(self) -> None:
        """Choose the key by the first rows, and again if later ones turn out to share it."""
        old, new = map(self._sample, self._feeds)
        tried: tuple[str, ...] = ()
        for _ in range(_KEY_TRIES):
            proposal = propose(old or new, new or old) if old or new else None
            if proposal is None:
                raise SettingsError(
                    "the files have no rows, or no field to be their key: give --key"
                )
            if proposal.key == tried:
                return
            self.key = tried = proposal.key
            self._load()
            if proposal.repeats or not (self._old.clashes or self._new.clashes):
                return
            old += map(parse, self._old.clashes)
            new += map(parse, self._new.clashes)

    def _sample(self, feed: Feed) -> list[_Row]:
        spelled = (name for name in self._reading.spellings if name.lower() == feed.key[0].lower())
        rows: list[_Row] = []
        with (
            closing(open_source(replace(feed, key=(next(spelled, feed.key[0]),)))) as source,
            closing(source.read(self._reading)) as items,
        ):
            for block in (item for item in items if isinstance(item, RowBlock)):
                for row in next(block.split(_SAMPLE_ROWS - len(rows))).rows():
                    with suppress(BadRow):
                        rows += [parse(row)] if len(row) <= _LIMITS.row_bytes else []
                if len(rows) >= _SAMPLE_ROWS:
                    break
        return rows

    def _load(self) -> None:
        """Read both files. Where all is in order, rows that are spelled alike are left out."""
        self._files.close()
        memory, same, trusted = Memory(), SameRecords(), self._allow_deletes
        self._old, _ = self._index(self._feeds[0], memory, same.note, trusted=True)
        old, self._alike = self._old, 0
        if old.is_clean:
            self._new, self._doubt = self._index(
                self._feeds[1], replace(memory), same.drop, trusted=trusted
            )
            unmatched = same.unmatched()
            numbers = {key: number for key, number in old.numbers.items() if number in unmatched}
            repeats = any(key in old.numbers and key not in numbers for key in self._new.numbers)
            if self._new.is_clean and not (self._doubt or repeats):
                self._alike, old.numbers = len(old.numbers) - len(numbers), numbers
                return
        self._new, self._doubt = self._index(self._feeds[1], memory, iter, trusted=trusted)

    def _index(
        self, feed: Feed, memory: Memory, screen: _Screen, *, trusted: bool
    ) -> tuple[IndexedFile, str | None]:
        """Read a file, and say why it is no evidence that rows were deleted, if it is damaged."""
        feed = replace(feed, key=self.key)
        file = self._files.enter_context(closing(IndexedFile()))
        guard, unended = DeleteGuard(memory, self._policy, Thresholds()), False
        with closing(open_source(feed)) as source:
            batcher = RowBatcher(feed, self._reading, "", hashes=True)
            for event in batcher.from_source(source.read(self._reading), screen):
                if isinstance(event, Batch):
                    if unended:
                        guard.watch_unended(event.rows, overruled=trusted)
                    else:
                        guard.watch(event.rows)
                    file.add(event.rows)
                elif isinstance(event, Contradiction):
                    guard.note(event)
                unended = isinstance(event, NoLineEnd)
        guard.end_read()
        doubt = guard.conclude(None if trusted else guard.verdict())
        return file, doubt.reason if doubt and doubt.rule not in BY_NUMBER else None
