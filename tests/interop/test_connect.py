"""The Debezium format, read by Debezium's own JDBC sink in a Kafka Connect worker."""

import json
import uuid
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest
from delivery.sinks.driving import run, sink
from harness import eventually
from psycopg.conninfo import conninfo_to_dict

from ops.servers import JAVA, classpath, find_or_install
from ops.servers.ports import HOST, remembered_port

CONNECT = [
    "org.apache.kafka:connect-runtime:4.1.1",
    "org.apache.kafka:connect-json:4.1.1",
    "org.apache.logging.log4j:log4j-slf4j-impl:2.24.3",
    "org.apache.logging.log4j:log4j-core:2.24.3",
]
JDBC_SINK = ["io.debezium:debezium-connector-jdbc:3.3.1.Final"]


def start_worker(project, topic, table):
    folder, database = project.folder, conninfo_to_dict(project.connections.database_url)
    (folder / "plugins/jdbc").mkdir(parents=True)
    for jar in Path(classpath(JDBC_SINK)).parent.iterdir():
        if "jackson" not in jar.name:  # a second copy would clash with the worker's own
            (folder / "plugins/jdbc" / jar.name).symlink_to(jar)
    worker = {
        "bootstrap.servers": project.connections.kafka,
        "listeners": f"http://{HOST}:{remembered_port(folder, 'connect')}",
        "plugin.path": folder / "plugins",
        "plugin.discovery": "service_load",
        "offset.storage.file.filename": folder / "offsets",
        "key.converter": "org.apache.kafka.connect.json.JsonConverter",
        "value.converter": "org.apache.kafka.connect.json.JsonConverter",
        "consumer.isolation.level": "read_committed",
    }
    connector = {
        "name": table,
        "connector.class": "io.debezium.connector.jdbc.JdbcSinkConnector",
        "topics": topic,
        "connection.url": "jdbc:postgresql://{host}:{port}/{dbname}".format(**database),
        "connection.username": database["user"],
        "connection.password": database.get("password", "unused"),
        "collection.name.format": table,
        "insert.mode": "upsert",
        "primary.key.mode": "record_key",
        "delete.enabled": "true",
        "schema.evolution": "basic",
    }
    for name, settings in (("worker", worker), ("connector", connector)):
        lines = (f"{key}={value}\n" for key, value in settings.items())
        (folder / f"{name}.properties").write_text("".join(lines))
    java = [find_or_install(JAVA), "-XX:TieredStopAtLevel=1", "-cp", classpath(CONNECT)]
    main = "org.apache.kafka.connect.cli.ConnectStandalone"
    return project.spawn([*java, main, "worker.properties", "connector.properties"])


@pytest.mark.timeout(900)  # on a new machine, Maven runs first
def test_the_jdbc_sink_keeps_a_table_equal_to_the_source(kafka):
    topic, table = f"{kafka.name}-out", f"connect_{uuid.uuid4().hex[:10]}"
    types = {"id": "integer", "rate": ["number", "null"], "note": "string", "open": "boolean"}
    schema = {"properties": {name: {"type": kind} for name, kind in types.items()}}
    (kafka.folder / "schema.json").write_text(json.dumps(schema))
    declared = sink(type="kafka", topic=topic, format="debezium", with_schema=True)
    kafka.configure(declared, top='schema = "schema.json"')
    rows = [{"id": number, "rate": 1.5, "note": "é'", "open": True} for number in range(3)]
    assert run(kafka, rows) == {}
    worker = start_worker(kafka, topic, table)

    def mirrored():
        assert "Task is being killed" not in worker.stdout, worker.stdout
        assert worker.process.poll() is None, worker.stderr
        with suppress(psycopg.errors.UndefinedTable):
            sql = f"SELECT id::int, rate, note, open FROM {table} ORDER BY 1"
            return [dict(zip(types, row, strict=True)) for row in database.execute(sql)]

    with psycopg.connect(kafka.connections.database_url, autocommit=True) as database:
        eventually(lambda: mirrored() == rows, 240)
        rows = [rows[0] | {"rate": None}, rows[2]]
        assert run(kafka, rows) == {}
        eventually(lambda: mirrored() == rows)
