"""Brokers that take long to start: three with one down, and one that wants OAuth tokens."""

import pytest
from faults.scenes import admin, await_history, complaint, kafka_settings, rows
from harness import eventually

from ops.servers import Kafka
from ops.servers.ports import HOST, remembered_port

# An unsecured JWT, which Kafka's own default validator takes.
SIGNER = """
import base64, json, pathlib, time
def part(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")
def token(user):
    if pathlib.Path("signer is down").exists():
        raise OSError("hunter2")
    now = time.time()
    claims = {"sub": user, "iat": now - 1, "exp": now + 4}
    return f"{part({'alg': 'none'})}.{part(claims)}.", int(claims["exp"] * 1000)
"""


def test_topics_made_while_one_of_three_brokers_is_down_get_three_replicas(kafka, tmp_path):
    cluster = Kafka(tmp_path / "kafka", 3, settings={"broker.session.timeout.ms": "3000"})
    try:
        cluster.start()
        cluster.brokers[2].stop()
        kafka.settings["STREAMS_KAFKA"] = cluster.bootstrap
        client = admin(kafka)
        eventually(lambda: len(client.asking(client._describe_cluster).nodes) == 2)
        topics = client.create(kafka.feed, 2)
        configs = client._feed_configs(kafka.name)
        assert {(topics[k].replicas, configs[k]["min.insync.replicas"]) for k in topics} == {
            (3, "2")
        }
        assert client.risks(kafka.feed) == []
    finally:
        cluster.kill()


@pytest.fixture
def oauth_port(tmp_path):
    cluster, port = Kafka(tmp_path / "kafka"), remembered_port(tmp_path, "oauth")
    broker = cluster.brokers[0]
    listeners = f"PLAINTEXT://{HOST}:{broker.port},OAUTH://{HOST}:{port}"
    cluster.settings |= {
        "listeners": f"{listeners},CONTROLLER://{HOST}:{broker.controller_port}",
        "advertised.listeners": listeners,
        "listener.security.protocol.map": (
            "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,OAUTH:SASL_PLAINTEXT"
        ),
        "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.oauth.oauthbearer.connections.max.reauth.ms": "60000",
        "listener.name.oauth.oauthbearer.sasl.jaas.config": (
            "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker";'
        ),
    }
    try:
        cluster.start()
        yield port
    finally:
        cluster.kill()


def test_services_outlive_their_tokens_and_an_outage_of_the_signer(kafka, oauth_port):
    (kafka.folder / "signer.py").write_text(SIGNER)
    kafka.settings |= {"STREAMS_KAFKA": f"{HOST}:{oauth_port}", "PYTHONPATH": str(kafka.folder)}
    kafka_settings(
        kafka,
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER\n"
        "oauth_cb=signer:token\nsasl.oauthbearer.config=streams\n",
    )
    kafka.configure(top='every = "6s"')  # so that each poll needs a new token
    kafka.write(rows(0))
    run = kafka.start("run")
    for value in range(3):
        kafka.write(rows(value))
        await_history(kafka, *range(value + 1))
    assert not run.events("stage.waiting")

    (down := kafka.folder / "signer is down").touch()
    assert "signer:token failed" in eventually(lambda: run.events("stage.waiting"))[0]["reason"]
    assert "signer:token failed" in complaint(kafka.call("run", "--once", status=1).stderr)
    down.unlink()
    kafka.write(rows(3))
    await_history(kafka, *range(4))
    assert not run.events("service.failed")
    assert run.stop() == 0
    assert "hunter2" not in run.stderr
