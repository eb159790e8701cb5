"""The `kafka` sink: deltas or current rows on a topic, each once, in Kafka transactions."""

from contextlib import ExitStack, closing
from itertools import islice

import msgspec
from msgspec.structs import replace

from streams.clients.kafka.consumer import CommittedOffset, KafkaPartition, Receiver
from streams.clients.kafka.producer import KafkaProducer
from streams.clients.kafka.snapshot_wire import partition_of
from streams.clients.kafka.topics import FIRST
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import DeltaRecord, identity
from streams.delivery.sinks.sink import Sink, SinkContext, require_every_row
from streams.delivery.sinks.topic_formats import Messages, encoder, ensure_topic, message_key
from streams.feed.sink_settings import KafkaSettings
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs, lineage
from streams.store.ledger.epochs import Epoch
from streams.store.tables.sink_states import first_of_lineage

NOTE_BYTES_MAX = 4096
"""What a broker keeps of an offset's note, by default."""


class _Note(SinkPosition, frozen=True, kw_only=True):
    """A position as the topic keeps it."""

    only_last: bool = False
    """If so, `seqs` has only the `last` delta's: the ledger is never more than a batch behind."""
    topic: str | None = None
    """For a topic of rows, what `_fingerprint` was when the rows were loaded."""
    swept: bool = True
    """Whether the keys that only earlier epochs had were given their tombstones."""

    def position(self, noted: SinkPosition) -> SinkPosition | None:
        """Return the true position, given the ledger's; None if this is of another epoch."""
        seqs = self.seqs
        if self.only_last:
            stepped = self.last[0] if self.last else None
            seqs = tuple(seqs[0] if n == stepped else seq for n, seq in enumerate(noted.seqs))
        ours = {"epoch": self.epoch, "began_at": self.began_at, "moves": self.moves}
        return noted.corrected_by(replace(noted, **ours, seqs=seqs, last=self.last))


class KafkaSink(Sink):
    """Each transaction holds some messages, and the position as the note of a committed offset.

    That offset is on the target topic, so a topic that is deleted takes the position with it.
    """

    _producer: KafkaProducer
    _receiver: Receiver
    _partitions: int
    _ledger: Database
    _epoch: Epoch

    def __init__(self, settings: KafkaSettings, context: SinkContext) -> None:
        self._keeps_rows = settings.keeps_rows
        self.needs_every_delta = not self._keeps_rows
        self._context = context
        self._admin = context.mode.admin
        self._first_partition = KafkaPartition(settings.topic, 0)
        self._group = f"{context.feed.name}.{settings.name}.sink"
        self._encode = encoder(
            context.feed, settings.topic, settings.format, with_schema=settings.with_schema
        )
        self._clients = ExitStack()
        self._loaded_into: str | None = None
        self._swept = True

    def open(self, ledger: Database, epoch: Epoch, noted: SinkPosition) -> SinkPosition:
        admin, topic, group = self._admin, self._first_partition.topic, self._group
        self._ledger, self._epoch = ledger, epoch
        self._partitions = ensure_topic(
            admin, self._context.feed, topic, compacted=self._keeps_rows
        )
        # First, since it settles the transaction that an earlier run may have left open.
        self._producer = self._clients.enter_context(closing(KafkaProducer(admin.cluster, group)))
        self._receiver = self._clients.enter_context(Receiver(admin.cluster, group))
        (committed,) = self._receiver.committed([self._first_partition]).values()
        note = msgspec.json.decode(committed.note, type=_Note) if committed else None
        position = (note and note.position(noted)) or noted
        if not self._keeps_rows:
            return position
        start = lineage.of(ledger, epoch)[0].number
        self._loaded_into = self._fingerprint()
        self._swept = start == 1 or bool(note and note.epoch >= start and note.swept)
        if note and note.topic in (None, self._loaded_into):
            return position
        return first_of_lineage(ledger, epoch, noted.moves)

    def deliver(self, deltas: list[DeltaRecord], position: SinkPosition) -> None:
        self._commit([pair for delta in deltas for pair in self._encode(delta)], position)

    def caught_up(self, position: SinkPosition) -> None:
        """Once a new epoch's rows are all there, delete the keys that only earlier ones had."""
        ledger, epoch = self._ledger, self._epoch
        if self._swept or not require_every_row(self._context, ledger, epoch, position):
            return
        current = lineage.last_deltas(ledger, epoch, position.seqs, deleted=True)
        known = {message_key(delta) for delta in current}
        for earlier in epochs.listed(ledger, epoch.feed)[: lineage.of(ledger, epoch)[0].number - 1]:
            rows = lineage.last_deltas(ledger, earlier, entries.head_seqs(ledger, earlier))
            stale = (key for key in map(message_key, rows) if key not in known)
            while keys := list(islice(stale, self.batch_deltas)):
                self._commit([(key, None) for key in keys], position)
        self._swept = True
        self._commit([], position)

    def looks_whole(self) -> bool:
        return not self._keeps_rows or self._fingerprint() == self._loaded_into

    def close(self) -> None:
        self._clients.close()

    def _fingerprint(self) -> str:
        """Return what changes when the topic is made anew, or loses its oldest messages."""
        topic = self._admin.topic(self._first_partition.topic)
        if topic is None:
            return ""
        firsts = self._admin.offsets(self._first_partition.topic, range(topic.partitions), FIRST)
        return identity(topic.id, sorted(firsts.items()))[:16]

    def _commit(self, messages: Messages, position: SinkPosition) -> None:
        fields = msgspec.structs.asdict(replace(position, replay_to=None))
        note = _Note(**fields, topic=self._loaded_into, swept=self._swept)
        if len(note.text) > NOTE_BYTES_MAX:
            seqs = (position.seqs[position.last[0]],) if position.last else ()
            note = replace(note, seqs=seqs, only_last=True)
        with self._producer.atomically():
            outgoing = ((partition_of(k, self._partitions), k, v) for k, v in messages)
            self._producer.send(self._first_partition.topic, outgoing)
            self._receiver.commit_in(
                self._producer, self._first_partition, CommittedOffset(0, note.text)
            )
