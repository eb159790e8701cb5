"""Starting at a time, filters, several feeds, asyncio, `tail --group`, and a person's moves."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest
from delivery.subscribers.reading import ONE_PARTITION, admin, rows, subscribe
from harness import Project

import streams
from streams.store.ledger import decisions


def keys(deltas):
    return [int(delta.key["id"]) for delta in deltas]


def test_start_now_or_at_a_time(project):
    project.configure(ONE_PARTITION)
    project.poll(rows(1))
    between = datetime.now(UTC)
    project.poll(rows(2))
    assert keys(subscribe(project, start="now", group=project.name)) == []
    project.poll(rows(3))
    assert keys(subscribe(project, start="now", group=project.name)) == [2]
    assert keys(subscribe(project, start=between)) == [1, 2]
    assert keys(subscribe(project, start=between.isoformat())) == [1, 2]
    with pytest.raises(streams.SettingsError, match='"now"'):
        subscribe(project, start="soon")

    with project.database() as database:
        project.mode.begin_epoch(project.feed, project.epoch(), database, force=True)
    with pytest.raises(streams.NewEpoch):
        list(subscribe(project, start="now", group=project.name))


def test_filters_move_the_position_past_what_they_leave_out(embedded):
    embedded.poll([{"id": n, "rate": {"net": 1}, "note": 1} for n in range(3)])
    embedded.poll([{"id": 0, "rate": None, "note": 1}, {"id": 1, "rate": {"net": 1}, "note": 2}])
    found = subscribe(embedded, ops=["changed", "deleted"], fields=["rate.net"])
    assert [(delta.op, delta.key["id"]) for delta in found] == [("changed", "0"), ("deleted", "2")]
    assert keys(only_new := subscribe(embedded, ops=["new"])) == [0, 1, 2]
    assert keys(subscribe(embedded, start=only_new.position)) == []
    with pytest.raises(streams.SettingsError):
        subscribe(embedded, fields="rate")


def test_to_json_is_what_tail_prints_and_a_group_lets_tail_resume(embedded):
    embedded.poll(['{"id":"é","rate":0.12345678901234567890123}'])
    flags = "--group", "shell", "--no-follow", "--json"
    [delta] = subscribe(embedded)
    assert embedded.call("tail", *flags).stdout == delta.to_json() + "\n"
    embedded.poll([{"id": "é", "rate": 1}])
    assert json.loads(embedded.call("tail", *flags, "--since", "1ms").stdout)["op"] == "changed"


def test_several_feeds_in_one_loop(project):
    (project.folder / "other").mkdir()
    with closing(Project(project.folder / "other", project.settings)) as other:
        for each in (project, other):
            each.configure(ONE_PARTITION)
            each.poll(rows(2))
        names = [project.name, other.name]
        options = {"group": "both", "connections": project.connections}
        found = []
        for delta in (subscription := streams.subscribe(names, **options)):
            found.append((delta.feed, delta.key["id"]))
            if len(found) == 4:
                subscription.stop()
        assert sorted(found) == sorted((name, key) for name in names for key in "01")
        other.poll(rows(3))
        later = streams.subscribe(names, follow=False, **options)
        assert [(delta.feed, delta.key["id"]) for delta in later] == [(other.name, "2")]


def test_a_delta_is_finished_though_the_request_for_the_next_is_cancelled(embedded, monkeypatch):
    class Late(ThreadPoolExecutor):
        def submit(self, *job):
            super().submit(time.sleep, 0.1)
            return super().submit(*job)

    async def main():
        async with subscribe(embedded, group="g", follow=True) as subscription:
            await anext(deltas := aiter(subscription))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(deltas), 0.01)

    embedded.poll(rows(3))
    monkeypatch.setattr("streams.delivery.subscribers.subscription.ThreadPoolExecutor", Late)
    asyncio.run(main())
    assert keys(subscribe(embedded, group="g")) == [1, 2]


def test_async_for_leaves_the_event_loop_free_and_can_be_cancelled(embedded):
    embedded.poll(rows(3))
    found = []

    async def read(until=None):
        async with subscribe(embedded, group="g", follow=True) as subscription:
            async for delta in subscription:
                found.append(delta)
                if len(found) == until:
                    break

    async def main():
        await read(until=2)
        task = asyncio.create_task(read())
        while len(found) < 4 and not task.done():
            await asyncio.sleep(0.01)
        await asyncio.to_thread(embedded.poll, rows(4))
        while len(found) < 5 and not task.done():
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return [len(batch) async for batch in subscribe(embedded).async_batches(3)]

    assert asyncio.run(main()) == [3, 1]
    assert keys(found) == [0, 1, 1, 2, 3]
    assert keys(subscribe(embedded, group="g")) == []


def test_a_group_that_kafka_has_forgotten_goes_on_or_says_so(kafka, caplog):
    def forget():
        client = admin(kafka).client
        client.delete_consumer_groups([kafka.name])[kafka.name].result()

    kafka.configure(ONE_PARTITION)
    kafka.poll(rows(2))
    assert keys(subscribe(kafka, group=kafka.name)) == [0, 1]
    forget()
    kafka.poll(rows(3))
    assert keys(subscribe(kafka, group=kafka.name)) == [2]
    forget()
    del kafka.settings["STREAMS_DATABASE_URL"]
    assert keys(subscribe(kafka, group=kafka.name)) == [0, 1, 2]
    events = [record.event for record in caplog.records if record.event.startswith("subscriber")]
    assert events == ["subscriber.position_restored", "subscriber.no_position"]


def test_a_poison_delta_is_skipped_and_a_group_removed(project):
    project.configure(ONE_PARTITION)
    project.poll(rows(3))
    group = project.name
    for delta in subscribe(project, group=group):
        if delta.key["id"] == "1":
            break
    [listed] = project.results("subscriber list")
    assert (listed["group"], [item["id"] for item in listed["next"]]) == (group, [delta.id])
    project.call("subscriber skip", "--group", group, "--delta", delta.id[:12], "--reason", "bad")
    assert keys(subscribe(project, group=group)) == [2]

    project.call("subscriber remove", "--group", group)
    assert keys(subscribe(project, group=group)) == [0, 1, 2]
    with project.database() as database:
        kinds = "subscriber.skipped", "subscriber.removed"
        assert tuple(d.kind for d in decisions.listed(database, project.name, *kinds)) == kinds
