"""The lag of subscribers that follow the ledger."""

import time

from streams.core.health import Group, Lag, moment_text
from streams.core.protocol.groups import subscriber_lease
from streams.core.protocol.position import position_in, replay_of
from streams.store.db.database import Database
from streams.store.ledger import entries
from streams.store.ledger.epochs import Epoch


class LedgerLag:
    def read(self, database: Database | None, epoch: Epoch | None, window: float) -> list[Group]:
        return _subscribers(database, epoch, time.time(), window) if database and epoch else []


def _subscribers(database: Database, epoch: Epoch, now: float, window: float) -> list[Group]:
    """Embedded mode's groups. Whether one is running is asked only if it has lag."""
    sql = "SELECT subscriber, record FROM positions WHERE feed = ? ORDER BY subscriber"
    positions, place, groups = database.query(sql, epoch.feed), epoch.place(0), []
    if not positions:
        return []
    head = entries.head(database, place).seq
    sql = f"""SELECT seq FROM polls WHERE {entries.AT_PLACE} AND finished_at <= ?
        ORDER BY next_offset DESC LIMIT 1"""
    earlier = database.query(sql, *place.columns, moment_text(now - window))
    for name, note in positions:
        position = position_in(note)
        seq = position.seq if position and position.epoch == epoch.number else 0
        lag = Lag(
            topic="ledger",
            partition=0,
            offset=seq,
            done=seq,
            messages=max(head - seq, 0),
            seconds=entries.age(database, place, seq + 1, now) if seq < head else 0,
            arriving=(head - (earlier[0][0] if earlier else 0)) / window,
            replay_to=replay_of(note, epoch.number),
        )
        lease = subscriber_lease(epoch.feed, name)
        members = int(database.is_leased(lease)) if lag.messages else None
        groups.append(Group(name=name, role="subscriber", members=members, partitions=[lag]))
    return groups
