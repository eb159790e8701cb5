"""Paged answers, held against a plain filter over the whole ledger."""

from functools import partial

import pytest

from streams.core.errors import SettingsError
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.rows.policy import CompiledPolicy, Policy
from streams.queries import changes as changes_module
from streams.queries import lookup
from streams.queries.changes import FieldCount, busiest_fields, changes
from streams.queries.history import history
from streams.queries.lookup import near_keys
from streams.queries.net_changes import net_changes
from streams.queries.page import every_item
from streams.queries.polls import polls
from streams.queries.quarantine import quarantine
from streams.store.ledger import blocks


def rooms(turn):
    rows = [
        {"id": f"r_{n}", "wing": n % 2, "rate": turn * (n % 3), "meta": {"Note": ""}}
        for n in range(30 - turn)
    ]
    rows[7]["meta"]["Note"] = "wet" if turn == 1 else ""
    return rows


def paged(query, limit):
    return list(every_item(lambda cursor: query(cursor=cursor, limit=limit)))


def test_pages_of_changes_polls_and_history(project, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ENTRIES", 4)
    monkeypatch.setattr(blocks, "_BLOCKS_A_QUERY", 3)
    monkeypatch.setattr(changes_module, "BLOCKS_A_PAGE", 2)
    project.configure("[topics]\npartitions = 3", key=("id", "wing"))
    for turn in range(4):
        project.poll(rooms(turn))
    ledger, epoch = project.ledger(), project.epoch()
    times = sorted({delta.polled_at for delta in ledger})
    room = {"id": "r_7", "wing": "1"}
    expected = [
        (DeltaFilter(), 88),
        (DeltaFilter(ops=("deleted",)), 3),
        (DeltaFilter(fields=("meta",), ops=("changed",)), 2),
        (DeltaFilter(fields=("meta.note", "rat")), 33),
        (DeltaFilter(fields=("rate.net",), ops=("changed",)), 55),
        (DeltaFilter(when='op == "deleted" || "meta.Note" in changed_fields'), 5),
        (DeltaFilter(since=times[1], until=times[1], ops=("changed", "new")), 19),
        (DeltaFilter(key=room), 4),
        (DeltaFilter(key=room, fields=("meta.Note",)), 3),
        (DeltaFilter(key={"id": "r_1"}), 4),
        (DeltaFilter(key={"id": "r%"}), 0),
        (DeltaFilter(scope="elsewhere"), 0),
    ]
    with project.database() as database:
        for only, count in expected:
            found = paged(partial(changes, database, epoch, only), 3)
            assert len(found) == len([delta for delta in ledger if only.passes(delta)]) == count
            assert len({delta.id for delta in found if only.passes(delta)}) == count
            assert [d.polled_at for d in found] == sorted(d.polled_at for d in found)[::-1]

        # The summaries let a rare change be found at once, though few blocks may be searched.
        page = changes(database, epoch, DeltaFilter(fields=("meta",), ops=("changed",)), limit=1)
        assert [delta.version for delta in page.items] == [3]
        # Part of a key has no summary, so its search gives up in time and can be continued.
        page = changes(database, epoch, DeltaFilter(key={"id": "none"}))
        assert (page.items, bool(page.next)) == ([], True)
        assert busiest_fields(database, epoch) == [
            FieldCount("rate", 55),
            FieldCount("meta.Note", 2),
        ]

        past = paged(partial(polls, database, epoch), 1)
        assert [(poll.polled_at, poll.rows, poll.whole) for poll in past] == [
            (times[turn], 30 - turn, True) for turn in (3, 2, 1, 0)
        ]
        assert polls(database, epoch, scope="elsewhere").items == []

        life = paged(partial(history, database, epoch, "", room, newest_first=True), 3)
        assert [(one.delta.version, one.last_seen_at) for one in life] == [
            (4, times[3]),
            *((version, None) for version in (3, 2, 1)),
        ]
        for cursor in ("", "?", "W10", polls(database, epoch, limit=1).next):
            with pytest.raises(SettingsError, match="first page"):
                changes(database, epoch, cursor=cursor)


def test_entries_without_summaries_are_found_and_then_summarised(embedded, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ENTRIES", 4)
    embedded.poll(rooms(0))
    with embedded.database() as database:
        database.execute("DELETE FROM entry_blocks")
        assert len(paged(partial(changes, database, embedded.epoch()), 7)) == 30
        embedded.poll([*rooms(0), {"id": "more"}])
        assert database.query("SELECT count(*) FROM entry_blocks") == [(7,)]


def test_pages_of_quarantine(embedded):
    embedded.poll([{"name": name} for name in "abcde"])
    embedded.poll([{"name": name} for name in "abc"])
    with embedded.database() as database:
        query = partial(quarantine, database, embedded.feed, embedded.epoch())
        assert [row.times for row in paged(query, 2)] == [2, 2, 2]
        assert sum(row.fixed for row in paged(partial(query, with_fixed=True), 2)) == 2


def test_net_changes_are_the_difference_of_two_snapshots_across_blocks(project, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ENTRIES", 4)
    project.configure("[topics]\npartitions = 3", key=("id", "wing"))
    turns = [0, 1, 2, 1, 3]
    for turn in turns:
        project.poll(rooms(turn))
    times = sorted({delta.polled_at for delta in project.ledger()})
    with project.database() as database:
        for first, last, key in [(1, 3, {}), (2, 3, {}), (2, 4, {"wing": "1"}), (4, 4, {})]:
            only = DeltaFilter(since=times[first], until=times[last], key=key)
            net = net_changes(database, project.epoch(), CompiledPolicy(Policy()), only)
            old, new = ({row["id"]: row for row in rooms(turns[n])} for n in (first - 1, last))
            assert sorted(change.key["id"] for change in net) == sorted(
                name
                for name, row in (old | new).items()
                if old.get(name) != new.get(name) and (row["wing"] or not key)
            )


def test_the_search_for_a_near_key_passes_over_blocks_without_a_new_row(embedded, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ENTRIES", 4)
    monkeypatch.setattr(lookup, "BLOCKS_SEARCHED", 2)
    for turn in range(6):
        embedded.poll([{"id": f"A-{n}", "rate": turn} for n in range(4 + 4 * (turn == 5))])
    with embedded.database() as database:
        near = near_keys(database, embedded.epoch(), "", {"id": "a.7"})
        assert ([one.key for one in near.items], near.whole) == ([{"id": "A-7"}], True)
        monkeypatch.setattr(lookup, "BLOCKS_SEARCHED", 1)
        near = near_keys(database, embedded.epoch(), "", {"id": "a.7"})
        assert (near.items, near.whole) == ([], False)
