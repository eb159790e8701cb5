"""The `kafka` sink: deltas or current rows on a topic, each once, in Kafka transactions."""

from contextlib import ExitStack, closing
from itertools import islice

from streams.clients.kafka import groups
from streams.clients.kafka.consumer import CommittedOffset, Receiver, Slot
from streams.clients.kafka.producer import Sender
from streams.clients.kafka.snapshot_wire import partition_of
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import DeltaRecord
from streams.delivery.sinks.sink import Sink, SinkContext
from streams.delivery.sinks.topic_formats import Messages, encoder, ensure_topic, message_key
from streams.feed.sink_settings import KafkaSettings
from streams.store.db.database import Database
from streams.store.ledger import epochs, timeline
from streams.store.ledger.epochs import Epoch
from streams.store.tables.sink_states import first_of_lineage


class KafkaSink(Sink):
    """Each transaction holds some messages, and the position as the note of a committed offset.

    That offset is on the target topic, so a topic that is deleted takes the position with it.
    """

    _sender: Sender
    _receiver: Receiver
    _partitions: int

    def __init__(self, settings: KafkaSettings, context: SinkContext) -> None:
        self.keeps_rows = settings.format == "rows"
        self.needs_every_delta = not self.keeps_rows
        self._feed = context.feed
        self._admin = context.mode.admin
        self._slot = Slot(settings.topic, 0)
        self._group = f"{context.feed.name}.{settings.name}.sink"
        self._encode = encoder(
            context.feed, settings.topic, settings.format, with_schema=settings.with_schema
        )
        self._clients = ExitStack()

    def open(self, ledger: Database, epoch: Epoch, noted: SinkPosition) -> SinkPosition:
        admin, topic, group = self._admin, self._slot.topic, self._group
        is_new = admin.topic(topic) is None
        self._partitions = ensure_topic(admin, self._feed, topic, compacted=self.keeps_rows)
        # First, since it settles the transaction that an earlier run may have left open.
        self._sender = self._clients.enter_context(closing(Sender(admin.cluster, group)))
        self._receiver = self._clients.enter_context(Receiver(admin.cluster, group))
        found = groups.committed(admin, {group: [self._slot]}, strict=True, stable=True)[group]
        stored = SinkPosition.parse(found[self._slot].note) if found else None
        position = (stored and noted.corrected_by(stored)) or noted
        if self.keeps_rows and is_new:
            return (
                first_of_lineage(ledger, epoch)
                if any(epoch.inherited or [])
                else position.restarted()
            )
        if self.keeps_rows and not epoch.continues and not any(position.seqs):
            self._delete_earlier_keys(ledger, epoch, position)
        return position

    def deliver(self, deltas: list[DeltaRecord], position: SinkPosition) -> None:
        self._commit([pair for delta in deltas for pair in self._encode(delta)], position)

    def close(self) -> None:
        self._clients.close()

    def _commit(self, messages: Messages, position: SinkPosition) -> None:
        with self._sender.atomically() as transaction:
            outgoing = ((partition_of(k, self._partitions), k, v) for k, v in messages)
            self._sender.send(self._slot.topic, outgoing)
            self._receiver.commit_in(transaction, self._slot, CommittedOffset(0, position.text))

    def _delete_earlier_keys(self, ledger: Database, epoch: Epoch, position: SinkPosition) -> None:
        """Send a tombstone for each key of the earlier epochs, which get no deletes."""
        for earlier in epochs.listed(ledger, epoch.feed)[: epoch.number - 1]:
            for place in earlier.places:
                head = timeline.seqs_before(ledger, earlier, None)[place.partition]
                seqs = timeline.last_seqs(ledger, place, head, deleted=True)
                found = timeline.at_seqs(ledger, place, seqs)
                while chunk := list(islice(found, self.batch_deltas)):
                    self._commit([(message_key(entry.delta), None) for entry in chunk], position)
