"""Topics that we did not create, and brokers that differ from ours."""

import time
from concurrent.futures import Future
from contextlib import closing
from unittest.mock import Mock

import pytest
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient
from faults.scenes import ONE_PARTITION, admin, kafka_settings, make_topics, rows
from msgspec.structs import replace

from ops.servers.proxy import Proxy
from streams import Connections, Unavailable
from streams.clients.kafka import groups, topics
from streams.clients.kafka.cluster import Cluster, TokenFunction
from streams.clients.kafka.topics import KINDS, NO_ID
from streams.core.errors import SettingsError
from streams.monitor.watcher import Watcher
from streams.store.topology import Topology


def findings(project):
    return {
        found.code: found.cause for found in Watcher(project.feed, project.mode).look().findings
    }


@pytest.mark.parametrize("policy", ["compact", "compact,delete"])
def test_compacted_topics_are_refused(kafka, policy):
    make_topics(kafka.connections.kafka, kafka.name, {"cleanup.policy": policy})
    with pytest.raises(SettingsError, match=r"cleanup\.policy=delete"):
        kafka.poll(rows(0))
    assert f"cleanup.policy={policy}" in findings(kafka)["wrong_settings"]


def test_topics_with_the_brokers_defaults_work_and_their_risk_is_a_finding(kafka):
    make_topics(kafka.connections.kafka, kafka.name)
    assert kafka.poll([{"id": 1, "text": "x" * 1_500_000}])["new"] == 1
    [(code, cause)] = findings(kafka).items()
    assert code == "topics_at_risk"
    assert cause.startswith(f"{kafka.name}.snapshots: message.timestamp.type should be")


def test_sizes_can_be_lowered_for_a_hosted_broker(kafka):
    kafka_settings(kafka, "message.max.bytes=8388608\n")
    kafka.configure(f"{ONE_PARTITION}message_bytes = 1048576\n")
    with pytest.raises(SettingsError, match="lower `row_bytes` to 327680"):
        kafka.poll(rows(0))
    kafka.configure(f"{ONE_PARTITION}message_bytes = 1048576\n[limits]\nrow_bytes = 327680")
    assert kafka.poll()["new"] == 20
    configs = admin(kafka)._feed_configs(kafka.name)
    assert [configs[kind]["max.message.bytes"] for kind in KINDS] == ["1048576"] * 4
    assert findings(kafka) == {}

    # The same topics, for an epoch that began before the brokers had topic ids.
    Topology(admin(kafka), replace(kafka.epoch(), topic_ids=dict.fromkeys(KINDS, NO_ID))).check()


@pytest.mark.parametrize(
    ("table", "config", "replicas", "risk"),
    [
        ("", {}, 3, None),
        ("", {}, 2, "the replication factor is 2"),
        ("replication = 2", {"min.insync.replicas": "1"}, 2, None),
        ("", {"min.insync.replicas": "1"}, 3, "min.insync.replicas should be 2"),
        ("min_in_sync = 1", {"min.insync.replicas": "1"}, 3, None),
        ("", {"unclean.leader.election.enable": "true"}, 3, "unclean.leader"),
        ("", {"max.message.bytes": "1048588"}, 3, "max.message.bytes"),
        ("", {"retention.ms": "-1"}, 3, None),
        ('deltas_retention = "1d"', {"retention.ms": "-1"}, 3, "retention.ms"),
    ],
)
def test_risks_on_three_brokers(embedded, table, config, replicas, risk):
    embedded.configure(f"[topics]\n{table}")
    config = topics.for_new_topic(embedded.feed, "deltas", replicas) | config
    found = list(topics.risks(embedded.feed, "deltas", config, replicas, 3))
    assert [text.startswith(risk) for text in found] == ([True] if risk else [])


def test_a_question_about_a_group_waits_for_a_new_clusters_coordinator(kafka, monkeypatch):
    def refusal(code):
        future = Future()
        future.set_exception(KafkaException(KafkaError(code, "ConsumerGroupDescribe: ")))
        return {"group": future}

    codes = KafkaError.NOT_COORDINATOR, KafkaError.COORDINATOR_LOAD_IN_PROGRESS
    replies = map(refusal, [*codes, KafkaError.GROUP_ID_NOT_FOUND])
    monkeypatch.setattr(AdminClient, "describe_consumer_groups", Mock(side_effect=replies))
    assert not groups.any_running(admin(kafka), "group")


def test_a_coordinator_that_returns_after_we_gave_up_does_not_abort_the_process(kafka, monkeypatch):
    with Proxy(int(kafka.settings["STREAMS_KAFKA"].rpartition(":")[2])) as proxy:
        proxy.cut()
        client = topics.Admin(Cluster(Connections(kafka=proxy.address)))
        monkeypatch.setattr(groups, "REQUEST_SECONDS", 0.1)
        with pytest.raises(Unavailable):
            groups.members(client, [kafka.name])
        monkeypatch.setattr(groups, "REQUEST_SECONDS", 30)
        proxy.heal()
        assert groups.members(client, [kafka.name]) == {kafka.name: (0, set())}


def test_a_process_that_keeps_asking_about_groups_does_so_from_a_child(kafka, monkeypatch):
    monkeypatch.setattr(groups, "_COMMAND_SECONDS", 0)
    monkeypatch.setattr(groups, "log", Mock(owns_process=True))
    monkeypatch.setattr(groups, "committed", None)
    directory = groups.GroupDirectory(admin(kafka))
    with closing(directory._sandbox):
        assert directory.states({kafka.name: None}) == {kafka.name: (0, set(), {})}


def test_an_admin_client_whose_request_failed_is_replaced(kafka, monkeypatch):
    monkeypatch.setattr(topics, "REQUEST_SECONDS", 0)
    client = topics.Admin(Cluster(kafka.connections))
    first = client.client
    client.failure(KafkaError.TOPIC_AUTHORIZATION_FAILED)
    assert client.client is first
    client.failure(KafkaError._TIMED_OUT)
    assert client.client is not first


def test_a_token_function_may_count_in_milliseconds_and_never_shows_its_error(
    tmp_path, monkeypatch
):
    (tmp_path / "signer.py").write_text(
        "import time\n"
        "def msk(region): return region, int(time.time() + 900) * 1000\n"
        "def lifetime(): return 'hunter2', 900\n"
        "def fails(): raise KeyError('hunter2')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    token, expiry = TokenFunction("signer:msk", "eu-west-1")()
    assert (token, round(expiry - time.time(), -2)) == ("eu-west-1", 900)
    for name, cause in (("lifetime", "a Unix time"), ("fails", "raised KeyError")):
        with pytest.raises(RuntimeError, match=cause) as failure:
            TokenFunction(f"signer:{name}", "")()
        assert "hunter2" not in str(failure.value)
    with pytest.raises(SettingsError, match="module:function"):
        TokenFunction("signer:absent", "")
