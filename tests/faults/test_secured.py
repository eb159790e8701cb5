"""Servers that ask who is there, with each stage given no more than docs/security.md lists."""

import copy
import re
import secrets
import socket
from contextlib import closing, suppress
from urllib.parse import quote

import psycopg
import pytest
import trustme
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
)
from delivery.sinks.driving import run, sink
from faults.scenes import (
    await_history,
    command,
    complaint,
    expire,
    kafka_settings,
    make_topics,
    rows,
)
from harness import ROOT, eventually, json_lines
from psycopg.errors import DuplicateObject

from ops.servers import Kafka, ScramOverTls
from streams import subscribe
from streams.core.errors import SettingsError, StreamsError
from streams.store.ledger import findings

STAGES = ("poller", "differ", "ledger_writer", "reader")
PASSWORD = f"p@ss/{secrets.token_hex(8)}"
REDIS_RULES = {
    "poller": "+get +hlen +hmget +hscan +multi +exec",
    "differ": "+info +get +set +hlen +hmget +hscan +hset +hdel +hvals +expire +del +scan +unlink "
    "+watch +unwatch +multi +exec",
}


def kafka_rules(feed):
    """Each stage's operations, with the prefix of the names that they apply to."""
    topic, group = ResourceType.TOPIC, ResourceType.GROUP
    outputs = [f"{feed}.{kind}" for kind in ("deltas", "polls", "quarantine")]
    return {
        "poller": [
            ("DESCRIBE DESCRIBE_CONFIGS", topic, feed),
            ("WRITE", topic, f"{feed}.snapshots"),
        ],
        "differ": [
            *(("READ", topic, f"{feed}.{kind}") for kind in ("snapshots", "deltas", "polls")),
            *(("WRITE", topic, name) for name in outputs),
            ("READ", group, f"{feed}.differ"),
            ("WRITE", ResourceType.TRANSACTIONAL_ID, f"{feed}.differ."),
        ],
        "ledger_writer": [
            ("DESCRIBE", topic, feed),
            *(("READ", topic, name) for name in outputs),
            ("READ", group, f"{feed}.ledger"),
        ],
        "reader": [("READ", topic, f"{feed}.deltas"), ("READ", group, "billing")],
    }


@pytest.fixture
def broker(tmp_path):
    """Its plain listener is the administrator's."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "broker.pem")
    issued.private_key_pem.write_to_path(tmp_path / "broker.key")
    users = dict.fromkeys(STAGES, PASSWORD)
    server = Kafka(
        tmp_path / "kafka",
        secure=ScramOverTls(tmp_path / "broker.pem", tmp_path / "broker.key", users),
        settings={
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
        },
    )
    try:
        server.start()
        yield server
    finally:
        server.kill()


def grant_on_kafka(broker, feed):
    client = AdminClient({"bootstrap.servers": broker.bootstrap})
    bindings = [
        AclBinding(
            *(kind, name, ResourcePatternType.PREFIXED, f"User:{stage}", "*"),
            *(AclOperation[operation], AclPermissionType.ALLOW),
        )
        for stage, rules in kafka_rules(feed).items()
        for operations, kind, name in rules
        for operation in operations.split()
    ]
    for future in client.create_acls(bindings).values():
        future.result()


def grant_on_postgres(server):
    with psycopg.connect(server.url, autocommit=True) as connection:
        for _ in range(2):
            connection.execute((ROOT / "ops/grants.sql").read_text())
        for stage in STAGES:
            login = f"CREATE ROLE {stage} LOGIN PASSWORD '{PASSWORD}' IN ROLE streams_{stage}"
            connection.execute(login)


def address(scheme, user, server, path, password=PASSWORD):
    return f"{scheme}://{user}:{quote(password, safe='')}@127.0.0.1:{server.port}/{path}"


def log_in_as(project, server, role):
    """Give the project a login that is in the role `streams_ROLE`, and in no other."""
    with psycopg.connect(server.url, autocommit=True) as owner, suppress(DuplicateObject):
        owner.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}' IN ROLE streams_{role}")
    project.settings["STREAMS_DATABASE_URL"] = address("postgresql", role, server, "streams")


def test_each_stage_works_with_its_least_privileges(kafka, broker, own_redis, own_postgres):
    def forget_the_sample():
        """The poller then needs Redis."""
        with psycopg.connect(own_postgres.url, autocommit=True) as connection:
            connection.execute("UPDATE streams.scopes SET settled = 0")

    kafka.settings["STREAMS_KAFKA"] = broker.bootstrap
    kafka.configure(top='delivery = "exactly-once"')
    kafka.poll(rows(0))
    grant_on_kafka(broker, kafka.name)
    grant_on_postgres(own_postgres)
    for stage, rules in REDIS_RULES.items():
        command(
            own_redis, "ACL", "SETUSER", stage, "on", f">{PASSWORD}", "~streams:*", *rules.split()
        )
    expire(kafka, "snapshots", "deltas")
    administrator, said = dict(kafka.settings), []

    def log_in(stage, password=PASSWORD):
        config = kafka.folder / f"{stage}-{len(password)}.properties"
        config.write_text(
            "security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\n"
            f"sasl.username={stage}\nsasl.password={password}\n"
            f"ssl.ca.location={kafka.folder / 'ca.pem'}\n"
        )
        kafka.settings |= {
            "STREAMS_KAFKA": broker.secure_bootstrap,
            "STREAMS_KAFKA_CONFIG": str(config),
            "STREAMS_REDIS_URL": address("redis", stage, own_redis, "0"),
            "STREAMS_DATABASE_URL": address("postgresql", stage, own_postgres, "streams"),
        }

    log_in("differ")
    differ = kafka.start("diff", "--rebuild")
    log_in("ledger_writer")
    writer = kafka.start("ledger write")
    log_in("poller")
    kafka.write([*rows(1)[1:], "not JSON"])
    said.append(kafka.call("poll", "--once", "--allow-deletes", status=3).stderr)
    eventually(lambda: differ.events("poll.changed"))
    forget_the_sample()
    kafka.write(rows(2))
    assert kafka.call("poll", "--once").stderr == ""

    log_in("reader")
    eventually(lambda: len(kafka.ledger()) == 60)
    assert kafka.results("ledger verify")[0]["entries"] == 60
    given = subscribe(kafka.name, group="billing", follow=False, connections=kafka.connections)
    assert len(list(given)) == 60
    assert len(kafka.results("tail", "--from-start", "--no-follow")) == 60
    assert (differ.stop(), writer.stop()) == (0, 0)
    assert not differ.events("stage.waiting") + writer.events("stage.waiting")

    # Topics that were made beforehand, with the broker's settings, need neither Create nor Alter.
    log_in("poller")
    guest = copy.copy(kafka)
    guest.name, guest.file = f"{kafka.name}.snapshots-guest", kafka.folder / "guest.toml"
    guest.configure()
    make_topics(broker.bootstrap, guest.name)
    assert "max.message.bytes should be" in guest.call("poll", "--once").stderr

    log_in("reader")
    kafka.settings["STREAMS_DATABASE_URL"] = administrator["STREAMS_DATABASE_URL"]
    said.append(kafka.call("poll", "--once", status=2).stderr)
    assert "authorization failed" in complaint(said[-1]).lower()
    log_in("poller", PASSWORD + "-wrong")
    said.append(kafka.call("poll", "--once", status=1).stderr)
    assert "Authentication failed" in complaint(said[-1])
    assert PASSWORD[5:] not in "".join([*said, differ.stderr, writer.stderr])


def test_the_writer_can_only_add_and_the_reader_only_read(kafka, own_postgres):
    kafka.database().close()
    grant_on_postgres(own_postgres)
    refused = {
        "ledger_writer": [
            *(
                "UPDATE stored_entries SET after = NULL",
                "DELETE FROM stored_entries",
                "TRUNCATE stored_entries",
            ),
            *(
                "ALTER TABLE stored_entries DISABLE TRIGGER append_only",
                "DROP TABLE stored_entries",
            ),
        ],
        "differ": ["INSERT INTO stored_entries SELECT * FROM stored_entries"],
        "poller": ["SELECT * FROM entries", "INSERT INTO holds SELECT * FROM holds"],
        "reader": ["INSERT INTO epochs SELECT * FROM epochs", "SELECT * FROM parked"],
    }
    for stage, statements in refused.items():
        log_in_as(kafka, own_postgres, stage)
        with kafka.database() as database:
            for statement in statements:
                with pytest.raises(SettingsError, match=r"docs/security\.md"):
                    database.execute(statement)


def test_erasing_needs_its_own_role_and_decisions_name_theirs(kafka, own_postgres):
    kafka.poll(rows(2))
    grant_on_postgres(own_postgres)
    log_in_as(kafka, own_postgres, "poller")
    assert "streams_eraser" in kafka.call("ledger erase", 1, status=2).stderr
    with kafka.database() as database:
        for kind, role in [("erasure.made", "poller"), ("hold.added", "poller"), ("a.b", "eraser")]:
            sql = "INSERT INTO decisions VALUES ('f', 1, ?, '', ?, '{}', '')"
            with pytest.raises(SettingsError):
                database.execute(sql, kind, role)
    log_in_as(kafka, own_postgres, "eraser")
    assert kafka.results("ledger erase", 1)[0]["entries"] == 1
    assert kafka.results("ledger events", "--kind", "erasure")[0]["role"] == "eraser"
    with kafka.database() as database, pytest.raises(StreamsError, match="append-only"):
        database.execute("UPDATE stored_entries SET after = '{}'")


def test_an_operator_approves_and_removes_and_a_reader_only_lists(kafka, own_postgres):
    kafka.poll(rows(0))
    kafka.poll([])
    grant_on_postgres(own_postgres)
    log_in_as(kafka, own_postgres, "reader")
    listing = kafka.call("deletes list", "--json")
    assert (len(listing.stdout.splitlines()), "pass --id" in listing.stderr) == (20, True)
    kafka.call("deletes approve", status=2)
    log_in_as(kafka, own_postgres, "operator")
    assert kafka.results("deletes approve")[0]["approved"] == 20
    assert kafka.results("feed remove", "--yes")[0]["removed"]


def test_a_sink_and_the_auditor_work_in_their_roles(kafka, own_postgres):
    table = sink(type="sql", url="sqlite:///mirror.db", table="t", types={"id": "integer"})
    audit = '[audit]\nheads = "heads"\nreconcile_every = "1h"\n'
    kafka.configure(f"{audit}{table}dead_letter_after = 1")
    kafka.poll([{"id": 1}, {"id": "no number"}])
    grant_on_postgres(own_postgres)

    log_in_as(kafka, own_postgres, "sink")
    run(kafka)
    log_in_as(kafka, own_postgres, "operator")
    assert kafka.results("dead-letters resend", "--sink", "out", status=3)[0]["refused"] == 1
    kafka.call("dead-letters drop", "--sink", "out")

    log_in_as(kafka, own_postgres, "auditor")
    auditor = kafka.start("ledger watch")
    with kafka.database() as database:
        eventually(
            lambda: len(findings.last_audits(database, kafka.name)) == 4 or auditor.process.poll()
        )
    assert (auditor.stop(), len(list(kafka.folder.glob("heads/*/*.json")))) == (0, 1)

    log_in_as(kafka, own_postgres, "eraser")
    assert kafka.results("ledger erase", 1)[0]["finished"]


def test_the_manual_names_each_role():
    made = re.findall(r"\bstreams_\w+", (ROOT / "ops/grants.sql").read_text())
    listed = re.findall(r"^\| `(streams_\w+)`", (ROOT / "docs/security.md").read_text(), re.M)
    assert set(listed) == set(made)


def test_redis_with_a_password(kafka, own_redis):
    kafka.poll(rows(0))
    await_history(kafka, 0)
    for password in (PASSWORD, ""):
        kafka.settings["STREAMS_REDIS_URL"] = address("redis", "", own_redis, "0", password)
        with pytest.raises(SettingsError, match=r"STREAMS_REDIS_URL\) refused us") as refusal:
            kafka.poll()
        assert PASSWORD[5:] not in str(refusal.value)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("STREAMS_KAFKA", "user:{secret}@{nowhere}"),
        ("STREAMS_REDIS_URL", "redis://:{secret}@{nowhere}/0"),
        ("STREAMS_REDIS_URL", "redis://:a/{secret}@{nowhere}/0"),
        ("STREAMS_REDIS_URL", "redis://:{secret}@{nowhere}/0?pasword={secret}"),
        ("STREAMS_REDIS_URL", "http://:{secret}@{nowhere}"),
        ("STREAMS_DATABASE_URL", "postgresql://user:{secret}@{nowhere}/name"),
        ("STREAMS_DATABASE_URL", "postgresql://user:a@{secret}@{nowhere}/name"),
        ("STREAMS_DATABASE_URL", "postgresql://user:{secret}%zz@{nowhere}/name"),
        ("STREAMS_DATABASE_URL", "postgress://user:{secret}@{nowhere}/name"),
    ],
)
def test_a_wrong_address_is_named_without_its_secret(kafka, setting, value):
    with closing(socket.socket()) as deaf:
        deaf.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{deaf.getsockname()[1]}"
        kafka.settings[setting] = value.format(secret="hunter2", nowhere=nowhere)
        with pytest.raises(StreamsError, match=setting) as refusal:
            kafka.poll(rows(0))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("acks=1", "line 2: acks is refused: deltas could be lost"),
        ("topic.request.required.acks = 0", "is refused: deltas could be lost"),
        ("enable.idempotence=false", "is refused: deltas could be lost"),
        ("enable.auto.commit=true", "is refused: offsets must be committed only after"),
        ("auto.offset.reset=earliest", "is refused: messages that retention removed"),
        ("isolation.level=read_uncommitted", "is refused: deltas of aborted transactions"),
        ("transactional.id=mine", "is refused: each stage sets it"),
        ("logger=mine", "is refused: it takes a Python object"),
        ("sasl.password hunter2", "line 2: write each setting as name=value"),
        ("sasl.pasword=hunter2", 'No such configuration property: "sasl.pasword"'),
        ("max.in.flight=9", "max.in.flight"),
        ("retries=0", "retries"),
        ("ssl.key.pem=hunter2\nsecurity.protocol=ssl", "ssl.key.pem"),
    ],
)
def test_a_setting_that_cannot_be_used_is_refused_with_the_reason(kafka, line, reason):
    kafka_settings(kafka, f"# ours\n{line}\n")
    with pytest.raises(SettingsError) as refusal:
        kafka.poll(rows(0))
    assert reason in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_other_settings_reach_librdkafka(kafka):
    kafka_settings(kafka, "acks=all\nclient.id=from-the-file\ncompression.type=zstd\n")
    differ = kafka.start("diff")
    kafka.poll(rows(0))
    client = AdminClient({"bootstrap.servers": kafka.settings["STREAMS_KAFKA"]})
    group = f"{kafka.name}.differ"
    members = eventually(lambda: client.describe_consumer_groups([group])[group].result().members)
    assert {member.client_id for member in members} == {"from-the-file"}
    assert differ.stop() == 0
    assert all(line["level"] == "info" for line in json_lines(differ.stderr))
