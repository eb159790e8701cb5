"""A feed's deltas, each once, for a reader that keeps no position."""

import threading
import time
from collections.abc import Iterator
from functools import partial

from streams.connections import Connections
from streams.core.errors import StreamsError
from streams.core.records import DeltaRecord
from streams.core.sequence import Sequencer
from streams.ledger import entries, epochs, open_database
from streams.ledger.database import Database
from streams.ledger.epochs import Epoch

GAP_SECONDS = 30
_PAUSE_SECONDS = 0.1


def tail(
    feed: str, connections: Connections, stop: threading.Event, *, from_start: bool, follow: bool
) -> Iterator[list[DeltaRecord]]:
    with open_database(connections) as database:
        epoch = epochs.required(database, feed)
        seqs = [0 if from_start else entries.head(database, place).seq for place in epoch.places]
        if connections.embedded:
            batches = _from_ledger(database, epoch, seqs[0], follow)
        else:
            batches = _from_topic(connections, database, epoch, seqs, follow)
        for deltas in batches:
            if stop.is_set():
                return
            yield deltas


def _from_ledger(
    database: Database, epoch: Epoch, seq: int, follow: bool
) -> Iterator[list[DeltaRecord]]:
    while True:
        for deltas in entries.deltas_after(database, epoch.place(0), seq):
            seq = deltas[-1].seq
            yield deltas
        if not follow:
            return
        time.sleep(_PAUSE_SECONDS)
        yield []


def _from_topic(
    connections: Connections, database: Database, epoch: Epoch, seqs: list[int], follow: bool
) -> Iterator[list[DeltaRecord]]:
    from streams.kafka.cluster import Cluster
    from streams.kafka.consumer import Receiver, Slot
    from streams.kafka.topics import Admin
    from streams.kafka.wire import decode_all
    from streams.stages.topology import Topology

    topology = Topology(Admin(Cluster(connections)), epoch)
    topology.check()
    sequencers, starts = list(map(Sequencer, seqs)), {}
    ledger = [partial(entries.deltas_after, database, place) for place in epoch.places]
    for partition, sequencer in enumerate(sequencers):
        slot = Slot(topology.topic("deltas"), partition)
        first, end = topology.admin.bounds(*slot)
        starts[slot] = end if sequencer.seq else first
        if first:
            yield from map(sequencer.take, ledger[partition](sequencer.seq))
    with Receiver(topology.cluster, f"{epoch.feed}.tail") as receiver:
        receiver.assign(starts)
        whole_at = time.monotonic()
        while follow or receiver.at_end != starts.keys() or any(s.has_gap for s in sequencers):
            batch = receiver.fetch()
            for slot in starts:
                place = epoch.place(slot.partition)
                deltas, _ = decode_all(DeltaRecord, place, batch.get(slot, []))
                yield from sequencers[slot.partition].follow(deltas, ledger[slot.partition])
            if not any(sequencer.has_gap for sequencer in sequencers):
                whole_at = time.monotonic()
            elif time.monotonic() - whole_at > GAP_SECONDS:
                raise StreamsError(f"{epoch.feed}: a delta is in neither the topic nor the ledger")
