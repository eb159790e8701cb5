"""Pages of entries: bounded by their bytes, and the same deltas as the view gives."""

import random
import tracemalloc
from collections import Counter

from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.records import Counts
from streams.core.protocol.storm import explain
from streams.core.rows.policy import Policy
from streams.monitor.watcher import Watcher
from streams.queries.net_changes import key_spans
from streams.store.ledger import entries, pages, timeline

ONE_PARTITION = "[topics]\npartitions = 1"


def test_long_rows_after_many_short_ones_come_a_few_at_a_time(project, monkeypatch):
    project.configure(ONE_PARTITION)
    for letter in "ab":
        project.poll({"id": n, "text": letter * (10_000 if n >= 600 else 1)} for n in range(620))
    monkeypatch.setattr(pages, "PAGE_BYTES", 50_000)
    with project.database() as database:
        place = project.epoch().partition_id(0)
        every = list(entries.deltas_after(database, place, 0))
        conditions = pages.holding(database, place, range(1, 1241, 2))
        odd = [pages.deltas_in(database, place, page) for page in conditions]
    assert [delta.seq for page in every for delta in page] == list(range(1, 1241))
    assert [delta.seq for page in odd for delta in page] == list(range(1, 1241, 2))
    sizes = [sum(len(d.after) + len(d.before or "") for d in page) for page in every + odd]
    assert 20_000 < max(sizes) <= 50_000


def test_deltas_and_each_keys_ends_are_those_of_the_view(project, monkeypatch):
    monkeypatch.setattr(timeline, "_PAGE_KEYS", 7)
    names = ["a", 'q"', "é", "d", "fifth"]
    project.configure(ONE_PARTITION, key=names)
    chosen = random.Random(1)
    for _ in range(5):
        keys = (dict.fromkeys(names, f'{n}":\n') for n in chosen.sample(range(30), 12))
        project.poll([key | {"v": chosen.randrange(2)} for key in keys], allow_deletes=True)
    with project.database() as database:
        place = project.epoch().partition_id(0)
        rows = [row for page in entries.rows_after(database, place) for row in page]
        deltas = [entries.from_row(row).delta for row in rows]
        assert project.ledger() == deltas
        assert min(Counter(delta.op for delta in deltas).values()) > 2
        last = {delta.key_bytes: delta for delta in deltas}
        live = sorted(delta.seq for delta in last.values() if delta.after)
        assert list(timeline.last_seqs(database, place, len(deltas))) == live
        later = [delta for delta in deltas if delta.polled_at >= deltas[30].polled_at]
        first = {delta.key_bytes: delta.seq for delta in reversed(later)}
        spans = key_spans(database, project.epoch(), DeltaFilter(since=deltas[30].polled_at))
    assert spans == sorted((s, last[k].seq) for k, s in first.items())


def test_a_storm_of_long_rows_is_explained_from_a_few(embedded):
    for letter in "ab":
        embedded.poll([{"id": 1, "text": letter * 1_500_000}])
    sample = iter([embedded.ledger()[1]] * 100)
    storm = explain(Counts(changed=100), ["id"], Policy(), sample)
    assert (storm.fields, len(list(sample))) == (["text"], 97)


def test_explaining_a_storm_of_long_rows_takes_less_memory_than_their_first_load(embedded):
    def peak_of(work):
        tracemalloc.start()
        result, peak = work(), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result, peak

    embedded.configure("[limits]\nrow_bytes = 5_000_000")
    embedded.poll([{"id": 0}])  # so that imports do not count
    embedded.write({"id": n, "text": "a" * 4_500_000} for n in range(5))
    _, first_load = peak_of(embedded.poll)
    embedded.poll({"id": n, "text": "b" * 4_500_000} for n in range(5))
    status, explaining = peak_of(Watcher(embedded.feed, embedded.mode).look)
    assert "all only in `text`" in status.findings[0].cause
    assert explaining < first_load
