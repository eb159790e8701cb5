"""`streams relay`, and other people's readers of our topics."""

import io
import json
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import avro.io
import avro.schema
import pytest
from delivery.subscribers.reading import ONE_PARTITION, admin, ids, messages, rows
from harness import ROOT, eventually

from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.consumer import Member
from streams.clients.kafka.producer import Sender
from streams.core.errors import Unavailable
from streams.delivery.sinks.relay import Relay
from streams.delivery.sinks.topic_formats import Debezium
from streams.modes.reader import Request

DELTA_SCHEMA = ROOT / "schemas/delta.avsc"


def relay(project, *flags, topic="out", form="debezium", status=0):
    topic = f"{project.name}-{topic}"
    done = project.call(
        "relay", "--format", form, "--topic", topic, "--no-follow", *flags, status=status
    )
    return done.stderr if status else messages(project, topic)


def declare(project, **types):
    properties = {name: {"type": kind} for name, kind in types.items()}
    (project.folder / "schema.json").write_text(json.dumps({"properties": properties}))
    project.configure(ONE_PARTITION, top='schema = "schema.json"')


def apache_avro(body, schema):
    reader = avro.io.DatumReader(avro.schema.parse(schema))
    return reader.read(avro.io.BinaryDecoder(io.BytesIO(body)))


def test_apache_avro_reads_the_topic_from_the_schema_file_alone(kafka):
    kafka.poll([{"id": "é", "value": 1}])
    [(key, value)], [delta] = messages(kafka, f"{kafka.name}.deltas"), kafka.ledger()
    schema = DELTA_SCHEMA.read_text()
    assert value[:2] == b"\xc3\x01"  # the Java example checks the fingerprint that follows
    record = apache_avro(value[10:], schema)
    assert (record["id"], record["after"], json.loads(key)) == (delta.id, delta.after, ["", "é"])


def test_a_relay_that_dies_in_a_transaction_repeats_nothing(kafka, monkeypatch):
    kafka.poll(rows(40))
    topic, flushes, flush = f"{kafka.name}-out", iter([True, False]), Sender.flush

    def die_once_sent(sender):
        flush(sender)
        if not next(flushes):
            raise KeyboardInterrupt

    request = Request(feed=kafka.name, group=f"{topic}.relay")
    with monkeypatch.context() as patch:
        patch.setattr(Sender, "flush", die_once_sent)
        with pytest.raises(KeyboardInterrupt):
            Relay(
                kafka.feed, kafka.mode, request, topic, Debezium(kafka.feed, with_schema=False)
            ).run()
    assert 0 < len(messages(kafka, topic)) < 40

    config = kafka.folder / "kafka.properties"
    config.write_text("session.timeout.ms=6000\n")
    kafka.settings["STREAMS_KAFKA_CONFIG"] = str(config)
    running = kafka.start("relay", "--format", "debezium", "--topic", topic)
    eventually(lambda: len(messages(kafka, topic)) == 40)
    kafka.poll(rows(40, value=1))
    running.stop(signal.SIGKILL)
    relayed = [json.loads(value)["source"]["id"] for _, value in relay(kafka)]
    assert sorted(relayed) == ids(kafka.ledger())
    assert admin(kafka).members(f"{topic}.relay") == 0


def test_a_fenced_relay_goes_on_unless_another_has_its_group(kafka):
    kafka.poll(rows(1))
    topic = f"{kafka.name}-out"
    group = f"{topic}.relay"
    impatient = "from streams.delivery.sinks import relay\nrelay.TAKEOVER_SECONDS = 3\n"
    program = impatient + "from streams.cli import main\nmain()"
    flags = "relay", kafka.file, "--format", "debezium", "--topic", topic
    running = kafka.spawn([sys.executable, "-c", program, *flags])
    eventually(lambda: admin(kafka).members(group) and messages(kafka, topic))
    Sender(Cluster(kafka.connections), f"{kafka.name}.{group}").close()  # as a timeout fences it
    kafka.poll(rows(2))
    eventually(lambda: len(messages(kafka, topic)) == 2)

    cluster = Cluster(kafka.connections)
    with Member(cluster, group, [topic], lambda *_: 0, lambda _: None) as rival:
        eventually(lambda: rival.fetch() or rival.joined)
        Sender(cluster, f"{kafka.name}.{group}").close()
        kafka.poll(rows(3))
        eventually(lambda: (rival.fetch(), running.process.poll())[1] is not None)
    assert (running.process.returncode, "another relay" in running.stderr) == (1, True)


def test_an_outage_is_not_taken_for_a_rival_by_its_words(kafka, monkeypatch):
    kafka.poll(rows(1))
    topic, stop, flush = f"{kafka.name}-out", threading.Event(), Sender.flush

    def stop_once_sent(sender):
        flush(sender)
        stop.set()

    def fail_once(_):
        monkeypatch.setattr(Sender, "flush", stop_once_sent)
        raise Unavailable("geofenced.deltas: the broker does not answer")

    monkeypatch.setattr(Sender, "flush", fail_once)
    request = Request(feed=kafka.name, group=f"{topic}.relay", follow=True, stop=stop)
    Relay(kafka.feed, kafka.mode, request, topic, Debezium(kafka.feed, with_schema=False)).run()
    assert len(messages(kafka, topic)) == 1


def test_what_a_relay_refuses(kafka):
    kafka.poll([{"id": 2**63}])
    assert "own topic" in relay(kafka, topic="x.deltas", status=2)
    assert "JSON Schema" in relay(kafka, "--with-schema", status=2)
    assert "STREAMS_REGISTRY_URL" in relay(kafka, form="confluent-avro", status=2)
    declare(kafka, id="integer")
    assert "does not fit" in relay(kafka, "--with-schema", status=1)


class StandInRegistry(BaseHTTPRequestHandler):
    """The one request that a serializer makes. It is no real registry."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        allowed = self.headers["Authorization"] == "Basic dXNlcjpzM2NyZXQ="
        self.server.schemas[self.path.partition("?")[0]] = body["schema"]
        reply = {"id": 258} if allowed else {"error_code": 401, "message": "Unauthorized"}
        self.send_response(200 if allowed else 401)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


def test_confluent_avro(kafka):
    kafka.poll(rows(3))
    with HTTPServer(("127.0.0.1", 0), StandInRegistry) as server:
        server.schemas = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        kafka.settings["STREAMS_REGISTRY_URL"] = f"http://user:mistyped@{address}"
        refusal = relay(kafka, form="confluent-avro", status=2)
        kafka.settings["STREAMS_REGISTRY_URL"] = f"http://user:s3cret@{address}"
        found = relay(kafka, form="confluent-avro")
        server.shutdown()
    assert ("401" in refusal, "mistyped" in refusal) == (True, False)
    schema = server.schemas[f"/subjects/{kafka.name}-out-value/versions"]
    assert {value[:5] for _, value in found} == {b"\0\0\0\1\2"}
    assert sorted(apache_avro(value[5:], schema)["id"] for _, value in found) == ids(kafka.ledger())
