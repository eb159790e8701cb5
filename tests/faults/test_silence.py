"""A server that says nothing, and a poller that does nothing."""

import signal
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx2
import pytest
from confluent_kafka import Consumer, ConsumerGroupState
from faults.scenes import ONE_PARTITION, await_history, rows
from harness import eventually

from ops.servers import Kafka
from ops.servers.proxy import Proxy
from streams import Connections, Unavailable
from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.consumer import Member
from streams.clients.kafka.topics import Admin

FREEZES_ONCE = """
import os, pathlib, signal
def rows():
    if not (mark := pathlib.Path(__file__).with_name("frozen")).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGSTOP)
        return [{"id": number, "value": "stale"} for number in range(15)]
    return [{"id": number, "value": 0} for number in range(20)]
"""


def test_a_silent_ledger_shows_in_the_log_and_on_ready_and_is_connected_to_again(kafka):
    def ready():
        return httpx2.get(f"http://127.0.0.1:{port}/ready", trust_env=False).status_code

    url = kafka.settings["STREAMS_DATABASE_URL"]
    kafka.configure(ONE_PARTITION, top='every = "2s"')
    kafka.write(rows(0))
    with Proxy(urlsplit(url).port) as proxy:
        kafka.settings["STREAMS_DATABASE_URL"] = proxy.url(url)
        run = kafka.start("run", "--metrics-port", 0)
        kafka.settings["STREAMS_DATABASE_URL"] = url
        port = eventually(lambda: run.events("metrics.listening"))[0]["port"]
        await_history(kafka, 0)
        eventually(lambda: ready() == 200)
        proxy.silence()
        kafka.write(rows(1))
        assert (
            "STREAMS_DATABASE_URL" in eventually(lambda: run.events("stage.waiting"))[0]["reason"]
        )
        assert ready() == 503
        proxy.heal()
        await_history(kafka, 0, 1)
        eventually(lambda: ready() == 200)
        assert run.stop() == 0


def test_a_frozen_pollers_standby_takes_over_and_its_late_rows_count_for_nothing(kafka):
    (kafka.folder / "portal.py").write_text(FREEZES_ONCE)
    source = '[source]\ntype = "python"\nfunction = "portal:rows"\n'
    kafka.configure(ONE_PARTITION, top='every = "1h"', source=source)
    frozen = kafka.start("poll")
    eventually((kafka.folder / "frozen").exists)
    kafka.start("run")
    await_history(kafka, 0)
    frozen.process.send_signal(signal.SIGCONT)
    assert frozen.stop() == 0
    assert kafka.poll()["unchanged"] == 20
    await_history(kafka, 0)


@pytest.mark.long
def test_a_member_gives_up_on_a_connection_that_fell_silent_in_a_rebalance(tmp_path, monkeypatch):
    def join_without_polling():
        settings = {"group.id": "g", "bootstrap.servers": broker.bootstrap, "log_level": 0}
        settings["partition.assignment.strategy"] = "cooperative-sticky"
        stack.callback((other := Consumer(settings)).close)
        other.subscribe(["t"], on_assign=lambda *_: None)

    def is_at(state, members):
        member.fetch()
        group = admin.client.describe_consumer_groups(["g"])["g"].result()
        return (group.state, len(group.members)) == (state, members)

    with ExitStack() as stack:
        stack.callback((broker := Kafka(tmp_path / "kafka", 1, proxied=True)).kill)
        broker.start()
        proxy = stack.enter_context(Proxy(*broker.brokers[0].proxied_ports))
        admin = Admin(Cluster(Connections(kafka=broker.bootstrap)))
        admin.create_topic("t", 1, 1, {})
        cluster = Cluster(Connections(kafka=proxy.address))
        member = Member(cluster, "g", ["t"], lambda *_: 0, lambda _: None)
        stack.callback(member.close)
        eventually(lambda: member.fetch() or member.joined)
        join_without_polling()  # it never takes its assignment, which holds up the next rebalance
        eventually(lambda: is_at(ConsumerGroupState.STABLE, 2))
        join_without_polling()
        eventually(lambda: is_at(ConsumerGroupState.PREPARING_REBALANCING, 3))
        for _ in range(30):  # so that a heartbeat tells it, and it asks to join
            member.fetch()
        proxy.silence(new_ones=False)
        monkeypatch.setattr("streams.clients.kafka.consumer._PROBE_SECONDS", 0)
        monkeypatch.setattr("streams.clients.kafka.consumer._JOIN_SECONDS", 0)
        with pytest.raises(Unavailable, match="Timed out"):
            eventually(member.fetch, 40)
