"""The retained snapshots, run again into another feed. The live feed is only read."""

import math
import threading
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from msgspec.structs import replace

from streams.admin import snapshot_history
from streams.admin.snapshot_history import RetainedPoll
from streams.clients.kafka.consumer import Receiver
from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.erasure import Erasures
from streams.core.protocol.messages import Rows, Stamp, Window
from streams.core.protocol.records import identity
from streams.core.protocol.summary import Summary
from streams.core.rows.keys import KEYLESS
from streams.core.rows.policy import CompiledPolicy
from streams.feed.connections import Connections
from streams.feed.file import Feed
from streams.feed.source_settings import DocumentSettings
from streams.modes import choose_mode
from streams.modes.mode import Mode
from streams.runtime.pipeline import open_poller
from streams.sources.formats.items import NoSource, ReadRequest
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
        retained = snapshot_history.retained_polls(topology)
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
        with closing(snapshot_history.receiver_for(self._live)) as receiver:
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
            for old in snapshot_history.rows_of(receiver, self._live, poll):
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
