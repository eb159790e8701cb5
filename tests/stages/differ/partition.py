"""One partition in memory: snapshots are written as the poller would, and run through a differ."""

import json
from collections import defaultdict
from pathlib import Path

import msgspec

from streams.core.protocol.checkpoint import Checkpoint, Entry
from streams.core.protocol.digests import DICT_KEYS_MAX, growth_of
from streams.core.protocol.messages import Approved, Begin, End, Marker
from streams.core.protocol.records import PartitionId
from streams.core.rows.policy import CompiledPolicy, Policy
from streams.feed.file import Feed, Limits
from streams.feed.source_settings import Cursor, PythonSource
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.items import ReadRequest
from streams.stages.differ.differ import Differ
from streams.stages.poller.batcher import RowBatcher

PLACE = PartitionId("stock", 1, 0)
FEED = Feed(name="stock", key=("id",), source=PythonSource(function="a:b"), path=Path("feed.toml"))
TIME_ALLOWED_MS = 1000


class Partition:
    def __init__(self, *, cursor=False, hashes=False, row_bytes=1000):
        """With `hashes` the poller fingerprints the rows, as it does in embedded mode."""
        self._hashes, self._row_bytes = hashes, row_bytes
        self.inputs = []
        self.now_ms = 0
        self._cursor = Cursor(order="at", deleted="gone") if cursor else None
        self._offset = 0
        self._polls = {}

    def begin(self, policy=None, scope="", held=()):
        poll_id, policy = f"{len(self._polls):032x}", policy or Policy()
        feed = msgspec.structs.replace(
            FEED, policy=policy, cursor=self._cursor, limits=Limits(row_bytes=self._row_bytes)
        )
        self._polls[poll_id] = [
            RowBatcher(feed, ReadRequest(scope, 0), poll_id, held, hashes=self._hashes),
            0,
        ]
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
                row_bytes=self._row_bytes,
                cursor=bool(self._cursor),
                held=list(held),
            )
        )
        return poll_id

    def send(self, poll_id, rows):
        """Gives the block, for a test to spoil."""
        batcher = self._polls[poll_id][0]
        texts = [row if isinstance(row, bytes) else json.dumps(row).encode() for row in rows]
        run, _ = next(batcher.from_source(block for block in [RowBlock(texts)]))
        run.offset = self._offset
        self._offset += bool(rows)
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

    def run(self):
        return Output().take([self.inputs])

    def _mark(self, message):
        self.inputs.append(Marker(message, self._offset, self.now_ms))
        self._offset += 1


class Output:
    """A differ's effects, and the state that they add up to."""

    def __init__(self, *, cache=True, dict_keys_max=DICT_KEYS_MAX):
        self.steps, self.deltas, self.reports, self.quarantine = [], [], [], []
        self.entries_read = 0
        self.checkpoint = Checkpoint()
        self._cache, self._dict_keys_max = cache, dict_keys_max
        self._segments, self._entries = defaultdict(list), {}

    def take(self, batches):
        """With a new differ, as after a recovery."""
        differ = Differ(PLACE, self, self.checkpoint, self._dict_keys_max)
        for batch in batches:
            for step in differ.steps(batch):
                self.write(step)
        return self

    @property
    def history(self):
        return [f"{delta.op} {delta.key['id']}" for delta in self.deltas]

    @property
    def counts(self):
        """Those of the last report that are not zero."""
        return nonzero(self.reports[-1].counts)

    def entries(self, scope, keys):
        self.entries_read += len(keys)
        return [self._entries.get((scope, key)) for key in keys]

    def segments(self, scope):
        """Without `cache`, each is of a policy that no poll has."""
        return iter(s if self._cache else bytes(8) + s[8:] for s in self._segments[scope])

    def write(self, step):
        self.steps.append(step)
        self.deltas += step.deltas
        self.quarantine += step.quarantine
        self.reports += [step.report] if step.report else []
        self.checkpoint = step.checkpoint
        for scope, growth in growth_of(step).items():
            self._segments[scope] += growth.segments
        for delta in step.deltas:
            self._entries[delta.scope, delta.key_bytes] = Entry.after(delta)


def nonzero(counts):
    return {name: count for name, count in msgspec.structs.asdict(counts).items() if count}
