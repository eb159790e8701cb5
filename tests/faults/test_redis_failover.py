"""A differ goes on when Redis's primary changes: behind one address, a Sentinel or a cluster."""

import subprocess
from contextlib import closing

import pytest
import redis
from faults.scenes import await_history, command, publish, rows
from harness import eventually

from ops.servers import Redis
from ops.servers.ports import HOST, remembered_port
from ops.servers.proxy import Proxy
from streams.core.errors import Fenced, SettingsError, Unavailable
from streams.store.state.redis_primaries import Primaries, translated
from streams.store.state.redis_state import RedisServer

QUICK = ["repl-diskless-sync-delay 0"]


@pytest.fixture
def start(tmp_path):
    started = []

    def one(*settings, password=None):
        started.append(Redis(tmp_path / f"redis-{len(started)}", password, [*QUICK, *settings]))
        started[-1].start()
        return started[-1]

    yield one
    for server in started:
        server.kill()


def info(server):
    with redis.Redis.from_url(server.url) as client:
        return client.info()


def in_sync(replica):
    eventually(lambda: info(replica).get("master_link_status") == "up")
    return replica


def outlasts(project, url, fail_over):
    """Poll before and after the failover, through one differ that is never restarted."""
    project.settings["STREAMS_REDIS_URL"] = url
    publish(project, rows(0))
    differ = project.start("diff")
    project.start("ledger write")
    await_history(project, 0)
    fail_over()
    publish(project, rows(1))
    await_history(project, 0, 1)
    assert differ.events("stage.waiting")
    assert differ.stop() == 0


def test_an_address_that_comes_to_lead_to_another_server(kafka, start):
    old = start()
    new = in_sync(start(f"replicaof {HOST} {old.port}"))

    def demote():
        """Connections to the old primary stay open, and it refuses their writes."""
        command(new, "REPLICAOF", "NO", "ONE")
        command(old, "REPLICAOF", HOST, new.port)
        name.target = new.port

    with Proxy(old.port) as name:
        outlasts(kafka, name.url(old.url), demote)


def test_sentinel(kafka, start):
    old = start(password="p@ss")
    new = in_sync(start(f"replicaof {HOST} {old.port}", "masterauth p@ss", password="p@ss"))
    watching = (
        f"sentinel monitor state {HOST} {old.port} 2",
        "sentinel auth-pass state p@ss",
        "sentinel down-after-milliseconds state 1000",
        "sentinel failover-timeout state 3000",
    )
    sentinels = [start(*watching, password="other") for _ in range(3)]

    def knows_all(sentinel):
        with redis.Redis(HOST, sentinel.port, password="other", protocol=2) as client:
            state = client.sentinel_master("state")
        return (state["num-slaves"], state["num-other-sentinels"]) == (1, 2)

    def kill():
        eventually(lambda: all(map(knows_all, sentinels)))
        sentinels[0].kill()
        old.kill()

    hosts = ",".join(f"{HOST}:{sentinel.port}" for sentinel in sentinels)
    url = f"redis+sentinel://:p%40ss@{hosts}/state/0?sentinel_password=other"
    with (
        closing(RedisServer(url.replace("/state", "/typo"))) as wrong,
        pytest.raises(SettingsError, match="no primary named typo"),
    ):
        wrong.check()
    outlasts(kafka, url, kill)
    assert info(new)["role"] == "master"


def test_a_sentinel_that_does_not_know_the_primary_is_passed_over(start):
    primary = start()
    sentinels = [start(f"sentinel monitor {name} {HOST} {primary.port} 2") for name in ("x", "s")]
    hosts = ",".join(f"{HOST}:{sentinel.port}" for sentinel in sentinels)
    with closing(Primaries(f"redis+sentinel://{hosts}/s/0")) as primaries:
        assert primaries.client_for("key").info()["tcp_port"] == primary.port


def test_a_certificate_for_a_name_is_met_with_the_way_out(start, tmp_path):
    made = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=redis.test"
    openssl = ["openssl", *made.split(), "-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run(openssl, cwd=tmp_path, check=True, capture_output=True)
    port, cert = remembered_port(tmp_path, "tls"), tmp_path / "cert.pem"
    files = f"tls-cert-file {cert}", f"tls-key-file {tmp_path / 'key.pem'}"
    start(f"tls-port {port}", "tls-auth-clients no", *files)
    url = f"rediss://{HOST}:{port}/0?ssl_ca_certs={cert}"
    with pytest.raises(Unavailable, match=r"announce-hostnames.*ssl_check_hostname=false"):
        Primaries(url).check()
    with closing(Primaries(f"{url}&ssl_check_hostname=false")) as primaries:
        assert primaries.client_for("key").ping()


def test_cluster(kafka, start, tmp_path):
    buses = [remembered_port(tmp_path, f"bus {number}") for number in range(4)]
    settings = ("cluster-enabled yes", "cluster-node-timeout 1000")
    *primaries, spare = nodes = [start(*settings, f"cluster-port {bus}") for bus in buses]
    for number, node in enumerate(primaries):
        last = min(5462 * (number + 1), 16_384) - 1
        command(node, "CLUSTER", "ADDSLOTSRANGE", 5462 * number, last)
        command(node, "CLUSTER", "MEET", HOST, spare.port, buses[-1])

    def view(node, word):
        with redis.Redis(HOST, node.port, protocol=2, decode_responses=True) as client:
            return client.execute_command("CLUSTER", word)

    eventually(lambda: all("cluster_state:ok" in view(node, "INFO") for node in nodes))

    def kill():
        """Kill the one node whose address the differ was given."""
        assert sum(bool(command(node, "DBSIZE")) for node in primaries) > 1
        victim = primaries[0]
        command(spare, "CLUSTER", "REPLICATE", view(victim, "MYID"))
        in_sync(spare)
        eventually(lambda: all("slave" in view(node, "NODES") for node in primaries))
        victim.kill()

    kafka.configure("[topics]\npartitions = 16")
    outlasts(kafka, primaries[0].url, kill)
    assert info(spare)["role"] == "master"


@pytest.mark.parametrize("lost", [False, True], ids=["moved", "lost"])
def test_a_connection_lost_in_a_write_is_not_called_a_moved_checkpoint(start, lost):
    server = start()
    with closing(Primaries(server.url)) as primaries:
        client = primaries.client_for("checkpoint")
        pipe = client.pipeline()
        pipe.watch("checkpoint")
        if lost:
            server.kill()
        else:
            client.set("checkpoint", "theirs")
        pipe.multi()
        with pytest.raises(Unavailable) as raised, translated(), pipe:
            pipe.set("checkpoint", "ours").execute()
    assert isinstance(raised.value, Fenced) != lost
    assert ("STREAMS_REDIS_URL" in str(raised.value)) == lost
