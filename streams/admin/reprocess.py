"""The polls that the snapshots topic still holds, found and run again into another feed.

The live feed is only read.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from msgspec.structs import replace

from streams.clients.kafka.consumer import KafkaPartition, Receiver
from streams.clients.kafka.snapshot_wire import BLOCK_BYTES, decode_snapshots
from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.erasure import Erasures
from streams.core.protocol.messages import (
    Approved,
    Begin,
    End,
    Forecast,
    Input,
    Marker,
    Rows,
    Stamp,
    Window,
)
from streams.core.protocol.records import identity
from streams.core.protocol.summary import Summary
from streams.core.rows.keys import KEYLESS, KeyReader
from streams.core.rows.policy import CompiledPolicy
from streams.feed.connections import Connections
from streams.feed.file import Feed
from streams.feed.source_settings import DocumentSettings
from streams.modes import choose_mode
from streams.modes.mode import Mode
from streams.runtime.pipeline import open_poller
from streams.sources.formats.items import NoSource, ReadRequest
from streams.stages.differ.open_poll import BegunPoll, closed_by, opened_by
from streams.stages.poller.batcher import RowBatcher
from streams.stages.poller.documents import points_at_document
from streams.stages.poller.poll import Polled, PollOptions
from streams.stages.poller.poller import Poller
from streams.store.db.database import Database
from streams.store.ledger import decisions, entries, epochs, erasures, holds, polls
from streams.store.ledger.gates import erasures_of
from streams.store.tables.scopes import Memory, ScopeRecord
from streams.store.topology import Topology

_UNSURE = "the snapshot allowed no deletes, or some of its rows cannot be placed under this key"


class Part(BegunPoll):
    """One poll on one partition, up to where the differ closed it."""

    last = 0
    """The offset of its last block."""
    end: End | None = None
    """Its end marker, if that came in time and after all the rows."""
    approved: tuple[list[bytes], ...] = ()
    """The keys whose deletes a person had approved, in batches."""


@dataclass
class RetainedPoll:
    parts: dict[int, Part] = field(default_factory=dict)

    @property
    def begin(self) -> Begin:
        return next(iter(self.parts.values())).begin

    @property
    def held(self) -> list[bytes]:
        return sorted(key for part in self.parts.values() for key in part.begin.held)

    @property
    def outcome(self) -> str:
        outcomes = {part.end.outcome if part.end else "failed" for part in self.parts.values()}
        return outcomes.pop() if len(outcomes) == 1 else "failed"

    @property
    def forecast(self) -> Forecast | None:
        return next((part.end.forecast for part in self.parts.values() if part.end), None)

    @property
    def is_partial(self) -> bool:
        """Whether it said nothing of the keys that it lacked."""
        ends = [part.end for part in self.parts.values()]
        return all(end and not (end.deletes_allowed or end.reason) for end in ends)

    @property
    def deletes_allowed(self) -> bool:
        return all(part.end and part.end.deletes_allowed for part in self.parts.values())


def retained_polls(topology: Topology) -> dict[str, list[RetainedPoll]]:
    """List each scope's first complete snapshot and all its later polls, in order.

    A cursor feed's polls are all listed.
    """
    by_id: dict[str, RetainedPoll] = {}
    with receiver_for(topology) as receiver:
        for partition in topology.epoch.partition_ids:
            first, end = topology.admin.bounds(topology.topic("snapshots"), partition.number)
            items = _scan(receiver, topology, partition.number, first, end - 1)
            for part in _parts(items):
                by_id.setdefault(part.begin.poll_id, RetainedPoll()).parts[partition.number] = part
    by_scope: dict[str, list[RetainedPoll]] = {}
    whole = (poll for poll in by_id.values() if len(poll.parts) == poll.begin.partitions)
    for poll in sorted(whole, key=lambda poll: poll.parts[min(poll.parts)].offset):
        scope, outcome = poll.begin.scope, poll.outcome
        if poll.begin.erase:
            continue
        if outcome != "not_modified" and (
            scope in by_scope or poll.begin.cursor or outcome == "finished"
        ):
            by_scope.setdefault(scope, []).append(poll)
    return by_scope


def receiver_for(topology: Topology) -> Receiver:
    return Receiver(topology.cluster, f"{topology.epoch.feed}.reprocess")


def rows_of(receiver: Receiver, topology: Topology, poll: RetainedPoll) -> Iterator[Rows]:
    """The poll's rows with their keys. Small blocks, such as an earlier release's, are joined."""
    key_reader = KeyReader(poll.begin.scope, poll.begin.key_fields)
    joined, size = Rows(poll.begin.poll_id, [], []), 0
    for block in _blocks_of(receiver, topology, poll):
        pairs = zip(block.keys, key_reader.keys(block.contents), strict=True)
        block.keys = [stamped or read for stamped, read in pairs]
        joined.extend(block)
        if (size := size + sum(map(len, block.contents))) > BLOCK_BYTES:
            yield joined
            joined, size = Rows(poll.begin.poll_id, [], []), 0
    if joined.keys:
        yield joined


def _blocks_of(receiver: Receiver, topology: Topology, poll: RetainedPoll) -> Iterator[Rows]:
    for partition, part in poll.parts.items():
        if not part.received:
            continue
        if topology.admin.bounds(topology.topic("snapshots"), partition)[0] > part.offset:
            raise StreamsError(
                "retention removed a snapshot before it was read: raise `snapshots_retention` "
                "while you reprocess"
            )
        for item in _scan(receiver, topology, partition, part.offset, part.last):
            if isinstance(item, Rows) and item.poll_id == poll.begin.poll_id:
                yield item


def _scan(
    receiver: Receiver, topology: Topology, partition: int, first: int, last: int
) -> Iterator[Input]:
    if first > last:
        return
    topic_partition = KafkaPartition(topology.topic("snapshots"), partition)
    for messages in receiver.scan(topic_partition, first):
        wanted = [message for message in messages if (message.offset() or 0) <= last]
        yield from decode_snapshots(topology.epoch.partition_id(partition), wanted)
        if (messages[-1].offset() or 0) >= last:
            receiver.unassign(topic_partition)
            return


def _parts(items: Iterator[Input]) -> Iterator[Part]:
    """Yield each poll when it begins. It is filled in as the partition goes on."""
    opened: dict[str, Part] = {}
    for item in items:
        if isinstance(item, Rows) and (part := opened.get(item.poll_id)):
            part.received, part.last = part.received + len(item.keys), item.offset
        elif isinstance(item, Approved) and (part := opened.get(item.poll_id)):
            part.approved += (item.keys,)
        elif isinstance(item, Marker):
            for part, outcome, _ in closed_by(item, opened):
                del opened[part.begin.poll_id]
                if isinstance(item.message, End) and outcome == item.message.outcome:
                    part.end = item.message
            if begin := opened_by(item, opened):
                opened[begin.poll_id] = Part(begin, item.offset, item.timestamp_ms)
                yield opened[begin.poll_id]


class Reprocessed(msgspec.Struct, frozen=True, kw_only=True):
    feed: str
    polls: int
    first_polled_at: str
    new: int
    changed: int
    deleted: int
    quarantined: int
    conflicts: int
    later_deltas: int
    """Those after each scope's first poll, which gives every row as new."""
    live_later_deltas: int
    """What the live feed gave for the same polls."""


def reprocess(
    live: str, feed: Feed, mode: Mode, stop: threading.Event, *, dry_run: bool
) -> Reprocessed:
    """Run `live`'s retained polls into `feed`. A dry run uses a throwaway embedded one."""
    admin = mode.admin
    with mode.open_database() as database, TemporaryDirectory() as scratch:
        topology = Topology(admin, epochs.required(database, live))
        topology.check()
        held = list(holds.in_force(holds.events(database, live)).values())
        mode.recall_erasures(database, topology.epoch)
        erased = erasures.excluded(database, live)
        if not dry_run:
            _check_target(database, topology, feed, bool(held or erased))
        retained = retained_polls(topology)
        if not retained:
            raise StreamsError(f"{live}.snapshots holds no complete poll: poll once with --rewind")
        every = [poll for of_scope in retained.values() for poll in of_scope]
        if any(poll.begin.cursor != bool(feed.cursor) for poll in every):
            raise SettingsError(f"{feed.path}: both feeds must have a [cursor], or neither")
        target = choose_mode(Connections(home=Path(scratch))) if dry_run else mode
        with open_poller(replace(feed, documents=None), target, stop, NoSource()) as poller:
            decisions.record(poller.database, feed.name, epochs.REPROCESSED, {"from": live})
            theirs = holds.in_force(holds.events(poller.database, feed.name))
            for event in held:
                if event.key_bytes not in theirs:
                    holds.record(poller.database, feed.name, event)
            for exclusion in erased.values() if feed.key == topology.epoch.key_fields else ():
                erasures.exclude(poller.database, feed.name, exclusion)
            repeater = _Repeater(
                poller, topology, retained, feed.documents, erasures_of(database, live)
            )
            target.poll_to_ledger(repeater, list(retained), PollOptions())
            later = [poll for of_scope in retained.values() for poll in of_scope[1:]]
            counts = _summary(poller.database, list(map(repeater.poll_id, every))).counts
            return Reprocessed(
                feed=feed.name,
                polls=len(every),
                first_polled_at=min(poll.begin.polled_at for poll in every),
                new=counts.new,
                changed=counts.changed,
                deleted=counts.deleted,
                quarantined=counts.quarantined,
                conflicts=counts.conflicts,
                later_deltas=_summary(poller.database, list(map(repeater.poll_id, later))).deltas,
                live_later_deltas=_summary(database, [poll.begin.poll_id for poll in later]).deltas,
            )


def _summary(database: Database, poll_ids: list[str]) -> Summary:
    return Summary.of("", polls.of_polls(database, poll_ids))


def _check_target(database: Database, live: Topology, feed: Feed, has_holds: bool) -> None:
    epoch = epochs.latest(database, feed.name)
    used = epoch and any(entries.head_seqs(database, epoch))
    if used or feed.name == live.epoch.feed:
        raise SettingsError(
            f"{feed.path}: there is a feed named {feed.name} already. Pass --into a feed file "
            "with a new name, or --dry-run"
        )
    if has_holds and feed.key != live.epoch.key_fields:
        raise StreamsError(
            f"{live.epoch.feed} has holds or erased keys, which would not match under another "
            "key: release and lift them first, with its stages stopped, and add them to both feeds "
            "afterwards"
        )


class _Repeater(Poller):
    """A poller whose one poll of a scope repeats all the retained ones, each with its own time."""

    def __init__(
        self,
        poller: Poller,
        live: Topology,
        retained: dict[str, list[RetainedPoll]],
        documents: DocumentSettings | None,
        erased: Erasures,
    ) -> None:
        super().__init__(
            poller.feed,
            poller.source,
            poller.epoch,
            poller.database,
            poller.snapshot_log,
            poller.stop,
        )
        self._erased = erased
        self._live = live
        self._retained = retained
        self._document_settings = documents
        self._policy = CompiledPolicy(self.feed.policy).text
        self._same_key = self.feed.key == live.epoch.key_fields

    def poll_id(self, poll: RetainedPoll) -> str:
        return identity("reprocess/1", self.feed.name, self.epoch.began_at, poll.begin.poll_id)[:32]

    def poll(self, scope: str, options: PollOptions) -> Polled:
        last = self._retained[scope][-1]
        # With a record and no sample, the feed's first own poll draws one from the state.
        record = ScopeRecord(self.database, self.epoch, scope)
        record.claim(self.poll_id(last), last.begin.polled_at)
        keyless = None
        with closing(receiver_for(self._live)) as receiver:
            for poll in self._retained[scope]:
                keyless = self._repeat(receiver, poll, keyless, options)
        record.save(Memory(), settled=True)
        return Polled(poll_id=self.poll_id(last), scope=scope)

    def _repeat(
        self, receiver: Receiver, poll: RetainedPoll, keyless: int | None, options: PollOptions
    ) -> int | None:
        """Send one poll again. Returns the count of keyless rows to judge the next one by."""
        begin = replace(
            poll.begin,
            feed=self.feed.name,
            epoch=self.epoch.number,
            key_fields=list(self.feed.key),
            poll_id=self.poll_id(poll),
            time_allowed_ms=round(self.feed.limits.poll_time * 1000),
            policy=self._policy,
            row_bytes=self.feed.limits.row_bytes,
            held=poll.held if self._same_key else [],
            partitions=1,
            window=self._window(poll),
        )
        batcher = RowBatcher(
            self.feed,
            ReadRequest(begin.scope, math.inf),
            begin.poll_id,
            (),
            self.validator,
            hashes=self.snapshot_log.takes_fingerprints,
        )
        count = 0
        with self.snapshot_log.open(begin) as writer:
            for old in rows_of(receiver, self._live, poll):
                if self.stop.is_set():
                    raise StreamsError(f"stopped: `streams epoch new` clears {self.feed.name}")
                for rows in self._batched(batcher, self._unerased(old, poll), poll.begin.policy):
                    count += rows.keys.count(KEYLESS)
                    writer.send(rows)
                    if options.progress:
                        options.progress(len(rows.keys))
            for part in poll.parts.values() if self._same_key else ():
                for keys in part.approved:
                    writer.approve(keys)
            sure = self._same_key or keyless is None or count <= keyless
            allowed = poll.deletes_allowed and sure and (self._same_key or not poll.held)
            if poll.outcome == "finished":
                forecast = poll.forecast if self._same_key else None
                doubt = None if allowed or poll.is_partial else _UNSURE
                writer.end("finished", allowed, doubt, forecast=forecast)
            else:
                writer.end("failed", False, "the original poll did not finish")
        return count if keyless is None or allowed else keyless

    def _window(self, poll: RetainedPoll) -> Window | None:
        """The dates that the poll covered, or else those that the new settings give its time."""
        window = poll.begin.window
        if window is None:
            as_of = datetime.fromisoformat(poll.begin.polled_at)
            return self.feed.window.at(as_of) if self.feed.window else None
        if window.field not in self.feed.key:
            raise SettingsError(f"{self.feed.path}: the key needs {window.field!r}, for [window]")
        return window

    def _unerased(self, rows: Rows, poll: RetainedPoll) -> Rows:
        """Leave out the rows that were erased after they were read."""
        erased = self._erased.since(poll.begin.backfilled_at or poll.begin.polled_at)
        if not erased:
            return rows
        in_scope = [key for key in erased.values() if key.scope == poll.begin.scope]

        def is_erased(key: bytes, row: bytes) -> bool:
            return key in erased if key else any(one.is_named_in(row) for one in in_scope)

        flags = map(is_erased, rows.keys, rows.contents)
        return rows.only([at for at, flag in enumerate(flags) if not flag])

    def _batched(self, batcher: RowBatcher, old: Rows, policy: str) -> Iterator[Rows]:
        """Each row under the new settings, with what the poller learned from the outside world."""
        start = 0
        for rows, _ in batcher.from_storage(old.contents):
            for at in range(len(rows.keys)):
                if stamp := old.stamps.get(start + at):
                    self._carry(rows, at, stamp, old.keys[start + at], policy)
            yield rows
            start += len(rows.keys)

    def _carry(self, rows: Rows, at: int, stamp: Stamp, key: bytes, policy: str) -> None:
        now = rows.stamps.get(at, Stamp())
        settled = self._same_key and policy == self._policy
        # Whatever made a row invalid, its document was not stored, and we fetch none.
        documents = self._document_settings
        unfetched = (
            documents and now.kind == "sound" and points_at_document(documents, rows.contents[at])
        )
        if stamp.kind == "held" or (
            stamp.kind == "invalid" and (settled or unfetched or rows.keys[at] == KEYLESS)
        ):
            rows.stamps[at] = stamp
            if self._same_key:
                rows.keys[at] = key
        elif stamp.document and now.kind == "sound":
            rows.stamps[at] = replace(now, document=stamp.document)
