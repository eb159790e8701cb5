"""Sets or deletes a stopped subscriber's committed offsets."""

from collections.abc import Callable

from streams.clients.kafka import groups
from streams.clients.kafka.consumer import CommittedOffset, Slot
from streams.clients.kafka.topics import Admin, topic_name
from streams.core.protocol.position import ReaderPosition, safe_offset
from streams.core.protocol.reader_errors import group_running
from streams.modes.mode import Positions
from streams.store.db.database import Database
from streams.store.ledger import entries
from streams.store.ledger.epochs import Epoch
from streams.store.tables import group_positions
from streams.store.topology import Topology


def move_group(
    admin: Admin,
    database: Database,
    epoch: Epoch,
    group: str,
    plan: Callable[[Epoch, Positions], Positions | None],
) -> None:
    topology = Topology(admin, epoch)
    topology.check()
    if admin.members(group):
        raise group_running(group)
    slots = [Slot(topology.topic("deltas"), number) for number in range(epoch.partitions)]
    copies = group_positions.load(database, epoch.feed, group)
    stored = {number: at for number, at in copies.items() if at.epoch == epoch.number}
    for (_, number), at in groups.committed(admin, {group: slots}, strict=True)[group].items():
        if at.note:
            stored[number] = ReaderPosition.parse(at.note, group)
        else:  # Kafka's own tool has reset the group, and dropped our note
            last = entries.head(database, epoch.place(number)).seq
            stored[number] = ReaderPosition.first(epoch.number, last)
    if moved := plan(epoch, stored):
        offsets = {
            slots[n]: CommittedOffset(safe_offset(at.seq), at.text) for n, at in moved.items()
        }
        groups.commit(admin, group, offsets)
        group_positions.save(database, epoch.feed, group, moved)


def remove_group(admin: Admin, database: Database, epoch: Epoch, group: str) -> bool:
    if admin.members(group):
        raise group_running(group)
    had_offsets = groups.forget(admin, group, topic_name(epoch.feed, "deltas"))
    return group_positions.remove(database, epoch.feed, group) or had_offsets
