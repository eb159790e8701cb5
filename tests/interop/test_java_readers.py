"""Flink, Kafka Connect and the Java example read our topics."""

import subprocess

import pytest
from delivery.sinks.test_relay import DELTA_SCHEMA, declare, relay
from delivery.subscribers.reading import publish, rows
from harness import ROOT, json_lines

from ops.servers import JAVA, classpath, find_or_install
from streams.clients.kafka.wire import encode_delta

AVRO = ["org.apache.avro:avro:1.12.2", "org.apache.kafka:kafka-clients:4.1.1"]
FLINK_AND_CONNECT = [
    *(f"org.apache.flink:flink-{name}:2.3.0" for name in ("json", "table-runtime", "core")),
    "org.apache.kafka:connect-json:4.1.1",
]


def java(libraries, program, *arguments):
    command = [find_or_install(JAVA), "-XX:TieredStopAtLevel=1", "-cp", classpath(libraries)]
    done = subprocess.run([*command, ROOT / program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.timeout(900)  # on a new machine, Maven runs first
def test_flink_and_connect_read_the_envelope(kafka):
    declare(kafka, id="integer", rate=["number", "null"], tags="array")
    kafka.poll(['{"id": 1.0, "rate": 1.5, "tags": ["a"]}', {"id": 2, "rate": None}])
    kafka.poll([{"id": 1, "rate": 2}])
    publish(kafka, map(encode_delta, kafka.ledger()))
    files = [kafka.folder / "plain", kafka.folder / "wrapped"]
    for file, flags in zip(files, ([], ["--with-schema"]), strict=True):
        found = relay(kafka, *flags, topic=file.name)
        file.write_bytes(b"".join(key + b"\t" + (value or b"") + b"\n" for key, value in found))
    output = java(FLINK_AND_CONNECT, "tests/interop/ReadDebezium.java", *files).splitlines()

    def lines(start):
        return [line.removeprefix(start) for line in output if line.startswith(start)]

    changes = ["+I(1,1.5)", "+I(2,null)", "-U(1,1.5)", "+U(1,2.0)", "-D(2,null)"]
    assert lines("flink false ") == lines("flink true ") == changes
    assert lines("connect false ")[-1] == "{id=2} null"
    new, _, changed, deleted, tombstone = lines("connect true ")
    assert new.startswith('Struct{id=1} Struct{after=Struct{id=1,rate=1.5,tags=["a"]},source=')
    assert "after=Struct{id=1,rate=2.0}" in changed
    assert ("before=Struct{id=2}" in deleted, "op=d" in deleted) == (True, True)
    assert tombstone == "Struct{id=2} null"


@pytest.mark.timeout(900)
def test_the_java_example_reads_each_delta_once(kafka):
    kafka.poll(rows(9))
    kafka.poll(rows(8, value=1))
    ledger = kafka.ledger()
    publish(kafka, [encode_delta(ledger[0])], ledger[0].partition)
    arguments = kafka.connections.kafka, kafka.name, DELTA_SCHEMA
    found = json_lines(java(AVRO, "examples/java_reader/ReadDeltas.java", *arguments))
    assert sorted((d["id"], d["op"], d["key"], d["after"]) for d in found) == sorted(
        (d.id, d.op, d.key, d.after) for d in ledger
    )
