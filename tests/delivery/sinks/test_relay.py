"""`streams relay`, and other people's readers of our topics."""

import io
import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import avro.io
import avro.schema
from delivery.subscribers.reading import ONE_PARTITION, admin, ids, messages, rows
from harness import ROOT, eventually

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


def test_a_relay_goes_on_from_an_earlier_releases_group_and_outlives_a_kill(kafka):
    kafka.poll(rows(10))
    topic = f"{kafka.name}-out"
    earlier = kafka.results("tail", "--group", f"{topic}.relay", "--no-follow")
    kafka.poll(rows(40))
    running = kafka.start("relay", "--format", "debezium", "--topic", topic)
    eventually(lambda: admin(kafka).topic(topic) and len(messages(kafka, topic)) == 30)
    kafka.poll(rows(40, value=1))
    running.stop(signal.SIGKILL)
    relayed = [json.loads(value)["source"]["id"] for _, value in relay(kafka)]
    assert sorted(relayed + [delta["id"] for delta in earlier]) == ids(kafka.ledger())
    [listed] = kafka.results("subscriber list")
    assert (listed["role"], listed["lag_messages"]) == ("sink", 0)


def test_what_a_relay_refuses(kafka):
    kafka.poll([{"id": 2**63}])
    assert "own topic" in relay(kafka, topic="x.deltas", status=2)
    assert "pass --epoch 1" in relay(kafka, "--epoch", 2, status=2)
    assert len(relay(kafka, "--epoch", 1, topic="named")) == 1
    assert "JSON Schema" in relay(kafka, "--with-schema", status=2)
    assert "STREAMS_REGISTRY_URL" in relay(kafka, form="confluent-avro", status=2)
    declare(kafka, id="integer")
    assert "does not fit" in relay(kafka, "--with-schema", status=1)


class StandInRegistry(BaseHTTPRequestHandler):
    """The one request that a serializer makes. It is no real registry."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        allowed = self.headers["Authorization"] == "Basic dXNlcjpzMyxjcmV0"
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
        kafka.settings["STREAMS_REGISTRY_URL"] = f"http://user:s3,cret@{address}"
        found = relay(kafka, form="confluent-avro")
        server.shutdown()
    assert ("401" in refusal, "mistyped" in refusal) == (True, False)
    schema = server.schemas[f"/subjects/{kafka.name}-out-value/versions"]
    assert {value[:5] for _, value in found} == {b"\0\0\0\1\2"}
    assert sorted(apache_avro(value[5:], schema)["id"] for _, value in found) == ids(kafka.ledger())
