"""Idle, dead or failing: what `status` says of a feed's polls."""

import signal
from contextlib import closing

from confluent_kafka import TopicPartition
from harness import Project, eventually

from ops.servers import Redis
from ops.servers.ports import remembered_port
from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.producer import KafkaProducer
from streams.clients.kafka.topics import Admin
from streams.monitor.watcher import Watcher
from streams.runtime.context import FeedContext

ROWS = [{"id": number, "price": 10} for number in range(40)]


def codes(result):
    return [finding["code"] for finding in result["findings"]]


def test_an_idle_feed_is_healthy_and_a_dead_poller_is_not_though_no_lag_shows(project, outside):
    project.configure(top='every = "1s"')
    project.write(ROWS)
    run, seen = project.start("run"), outside(project)
    eventually(lambda: len(run.events("poll.no_change")) >= 3)
    seen.until()
    assert run.stop() == 0
    project.poll()  # so that no poll is left half done
    seen.until(("poller_dead", None))
    [result] = project.results("status", status=3)
    assert (result["healthy"], codes(result)) == (False, ["poller_dead"])
    assert result["last_poll"]["unchanged"] == 40
    assert sum(group["lag_messages"] for group in result["groups"]) == 0
    start = "run" if project.connections.embedded else "poll"
    assert result["findings"][0]["next"] == f"streams {start} feed.toml"


def test_a_dead_differ_or_ledger_writer_is_not_blamed_on_the_poller(kafka, outside):
    kafka.configure(top='every = "1s"')
    kafka.poll(ROWS)
    kafka.start("poll")
    seen = outside(kafka)

    def reports_are_overdue_because_of(group):
        found = seen.look()
        overdue = seen.status.at - seen.status.polls.finished_at > 5
        return overdue and found == {("consumer_stopped", f"{kafka.name}.{group}")}

    eventually(lambda: reports_are_overdue_because_of("differ"))
    assert seen.status.findings[0].next.startswith("streams diff ")
    kafka.start("diff")
    eventually(lambda: reports_are_overdue_because_of("ledger"))
    kafka.start("ledger write")
    seen.until()


def test_a_feed_that_has_not_run_is_said_so_and_nothing_is_created(project):
    [result] = project.results("status", status=3)
    assert codes(result) == ["never_run"]
    assert not project.connections.home.exists()


def test_failures_withheld_deletes_and_quarantine_stand_until_a_good_poll(project, outside):
    project.poll(ROWS)
    seen = outside(project)
    project.poll([*ROWS[:5], {"price": 1}])
    seen.until(("deletes_withheld", None), ("rows_quarantined", None))
    project.poll(ROWS)
    seen.until()
    (project.folder / "rows.jsonl").unlink()
    project.poll()
    seen.until(("poll_failed", None))
    assert "no such file" in seen.status.findings[0].cause
    project.configure(key=["price"])
    assert ("wrong_settings", None) in outside(project).look()


def test_one_stale_scope_is_named_and_a_retired_one_is_only_a_note(embedded, outside):
    def configure(scopes):
        source = '[source]\ntype = "file"\npath = "{scope}.jsonl"\n'
        embedded.configure(f"[scopes]\nlist = {scopes}", top='every = "1s"', source=source)

    configure(["north", "south"])
    for scope in ("north", "south"):
        embedded.write(ROWS, f"{scope}.jsonl")
    embedded.poll()
    both = outside(embedded)
    configure(["north"])
    embedded.start("run")
    eventually(lambda: both.look() and "scope south has" in both.status.findings[0].message)
    assert both.status.polls.stalest[0].name == "south"
    north = outside(embedded)
    north.until(("scope_unlisted", None))
    assert north.status.healthy
    assert north.status.findings[0].next.endswith("feed.toml south")
    with FeedContext(embedded.name, embedded.mode) as by_name:
        watcher = Watcher(by_name.feed, embedded.mode)
    eventually(lambda: [one.code for one in watcher.look().findings] == ["scope_unlisted"])


def test_lost_snapshots_and_undecodable_messages_are_findings(kafka, outside):
    kafka.poll(ROWS)
    kafka.call("poll", "--once")
    cluster, topic = Cluster(kafka.connections), f"{kafka.name}.snapshots"
    admin = Admin(cluster)
    admin.result(*admin.client.delete_records([TopicPartition(topic, 0, -1)]).values())
    seen, differ = outside(kafka), f"{kafka.name}.differ"
    assert seen.look() == {("consumer_stopped", differ), ("retention_near", differ)}
    with closing(KafkaProducer(cluster)) as sender:
        sender.send(topic, [(1, b"key", b"not ours")])
        sender.flush()
    kafka.start("diff")
    kafka.start("ledger write")
    seen.until(("snapshots_lost", None), ("undecodable_messages", None))


def test_servers_that_are_down_are_findings(tmp_path):
    redis, port = Redis(tmp_path), remembered_port(tmp_path, "nothing listens")
    down = {
        "STREAMS_KAFKA": f"127.0.0.1:{port}",
        "STREAMS_REDIS_URL": redis.url,
        "STREAMS_DATABASE_URL": f"postgresql://streams:hunter2@127.0.0.1:{port}/streams",
    }
    [result] = Project(tmp_path, down).results("status", status=3)
    assert codes(result) == ["server_down"] * 3
    causes = [finding["cause"].split()[0] for finding in result["findings"]]
    assert causes == ["PostgreSQL", "Kafka", "Redis"]
    assert "hunter2" not in str(result)


def test_watch_plots_lag_and_change_rate_until_it_is_stopped(embedded):
    embedded.poll(ROWS)
    watch = embedded.start("status", "--watch", "--interval", "0.1")
    eventually(lambda: "changes    ▁" in watch.stdout)
    embedded.poll([*ROWS, {"id": "more"}])
    eventually(lambda: "▁█" in watch.stdout)
    assert watch.stop(signal.SIGINT) == 0
