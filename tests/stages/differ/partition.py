"""One partition in memory: snapshots are written as the poller would, and run through a differ."""

import json
from dataclasses import replace
from pathlib import Path

import msgspec

from streams.core.protocol.checkpoint import Checkpoint, Entry
from streams.core.protocol.messages import Approved, Begin, End, Marker
from streams.core.protocol.records import PartitionId
from streams.core.rows.keys import decode_key
from streams.core.rows.policy import CompiledPolicy, Policy
from streams.feed.file import Feed
from streams.feed.source_settings import Cursor, PythonSource
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.items import ReadRequest
from streams.stages.differ.differ import Differ
from streams.stages.poller.batcher import RowBatcher

PLACE = PartitionId("stock", 1, 0)
FEED = Feed(name="stock", key=("id",), source=PythonSource(function="a:b"), path=Path("feed.toml"))
TIME_ALLOWED_MS = 1000


class Partition:
    def __init__(self, *, cursor=False):
        self.inputs = []
        self.now_ms = 0
        self._cursor = Cursor(order="at", deleted="gone") if cursor else None
        self._offset = 0
        self._polls = {}

    def begin(self, policy=None, scope="", held=()):
        poll_id, policy = f"{len(self._polls):032x}", policy or Policy()
        feed = msgspec.structs.replace(FEED, policy=policy, cursor=self._cursor)
        self._polls[poll_id] = [RowBatcher(feed, ReadRequest(scope, 0), poll_id, held), 0]
        self._mark(
            Begin(
                feed="stock",
                epoch=1,
                key_fields=["id"],
                poll_id=poll_id,
                scope=scope,
                polled_at="2026-01-02T03:04:05.000006Z",
                time_allowed_ms=TIME_ALLOWED_MS,
                policy=CompiledPolicy(policy).text,
                row_bytes=1000,
                cursor=bool(self._cursor),
                held=list(held),
            )
        )
        return poll_id

    def send(self, poll_id, rows):
        """Gives the run of rows, for a test to spoil."""
        batcher = self._polls[poll_id][0]
        texts = [row if isinstance(row, bytes) else json.dumps(row).encode() for row in rows]
        *_, (run, _) = batcher.from_source(block for block in [RowBlock(texts)])
        run.offsets = range(self._offset, self._offset + len(rows))
        self._offset += len(rows)
        self._polls[poll_id][1] += len(rows)
        self.inputs += [run] if rows else []
        return run

    def approve(self, poll_id, keys):
        self.inputs.append(Approved(poll_id, keys, self._offset))
        self._offset += 1

    def end(self, poll_id, **fields):
        usual = {"rows": self._polls[poll_id][1], "deletes_allowed": True}
        self._mark(End(poll_id=poll_id, **usual | fields))

    def poll(self, rows, /, policy=None, scope="", held=(), **ending):
        poll_id = self.begin(policy, scope, held)
        run = self.send(poll_id, rows)
        self.end(poll_id, **ending)
        return run

    def one_by_one(self):
        """The same inputs, with each row in a run of its own."""
        for item in self.inputs:
            if not hasattr(item, "digests"):
                yield item
                continue
            for index in range(len(item.keys)):
                one = slice(index, index + 1)
                columns = ("keys", "digests", "contents", "offsets")
                stamps = {0: item.stamps[index]} if index in item.stamps else {}
                yield replace(item, stamps=stamps, **{c: getattr(item, c)[one] for c in columns})

    def run(self):
        return Output().take([self.inputs])

    def _mark(self, message):
        self.inputs.append(Marker(message, self._offset, self.now_ms))
        self._offset += 1


class Output:
    """A differ's effects, and the state that they add up to."""

    def __init__(self, *, cache=True):
        self.steps, self.deltas, self.reports, self.quarantine = [], [], [], []
        self.entries_read = 0
        self.checkpoint = Checkpoint()
        self._cache, self._digests, self._entries = cache, {}, {}

    def take(self, batches):
        """With a new differ, as after a recovery."""
        differ = Differ(PLACE, self, self.checkpoint)
        for batch in batches:
            for step in differ.steps(batch):
                self._write(step)
        return self

    @property
    def history(self):
        return [f"{delta.op} {delta.key['id']}" for delta in self.deltas]

    @property
    def counts(self):
        """Those of the last report that are not zero."""
        return {k: v for k, v in msgspec.structs.asdict(self.reports[-1].counts).items() if v}

    def digests(self, scope, keys):
        return [self._digests.get((scope, key)) if self._cache else None for key in keys]

    def entries(self, scope, keys):
        self.entries_read += len(keys)
        return [self._entries.get((scope, key)) for key in keys]

    def live_keys(self, scope):
        live = [key for (_, key), entry in self._entries.items() if entry.row]
        yield [key for key in reversed(live) if decode_key(key)[0] == scope]

    def live_digests(self, scope):
        yield [
            (key, digest) for (its, key), digest in self._digests.items() if digest and its == scope
        ]

    def holds_more_than(self, scope, keys):
        return not self._cache or len(self._digests) > keys

    def _write(self, step):
        self.steps.append(step)
        self.deltas += step.deltas
        self.quarantine += step.quarantine
        self.reports += [step.report] if step.report else []
        self.checkpoint = step.checkpoint
        self._digests |= {(scope, key): digest for scope, key, digest in step.refreshed}
        for delta in step.deltas:
            self._digests[delta.scope, delta.key_bytes] = delta.digest
            self._entries[delta.scope, delta.key_bytes] = Entry.after(delta)
