"""A feed that has moved has one past, though it lies in two epochs."""

import threading

import streams
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.rows.policy import CompiledPolicy, Policy
from streams.queries.changes import changes
from streams.queries.net_changes import net_changes
from streams.queries.page import every_item
from streams.store.ledger.last_rows import LiveKeys


def test_queries_reach_back_across_a_move(kafka):
    servers, kafka.settings = kafka.settings, {"STREAMS_HOME": kafka.settings["STREAMS_HOME"]}
    kafka.poll([{"id": n, "rate": 1} for n in "abc"], at="2026-03-01T00:00:00.000000Z")
    kafka.poll([{"id": n, "rate": 1 + (n == "a")} for n in "abc"])
    kafka.settings = servers
    kafka.mode.move_feed(kafka.feed, "it has grown", threading.Event())
    kafka.poll([{"id": "a", "rate": 3}, {"id": "b", "rate": 1}])
    life = streams.history(kafka.file, "a", connections=kafka.connections)
    assert [(delta.epoch, delta.version) for delta in life] == [(1, 1), (1, 2), (2, 3)]
    epoch, since = kafka.epoch(), DeltaFilter(since="2026-03-02")
    with kafka.database() as database:
        found = every_item(lambda cursor: changes(database, epoch, cursor=cursor, limit=3))
        assert [delta.epoch for delta in found] == [2, 2, 1, 1, 1, 1]
        net = net_changes(database, epoch, CompiledPolicy(Policy()), since)
        assert [(one.key["id"], one.op, one.deltas) for one in net] == [
            ("a", "changed", 2),
            ("c", "deleted", 1),
        ]
        keys = LiveKeys(database, epoch)
        keys.refresh(database, 10)
        assert keys.values_of("id") == {"a": True, "b": True, "c": False}
