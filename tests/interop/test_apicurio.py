"""The `confluent-avro` format against Apicurio Registry's Confluent-compatible API."""

import subprocess
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from delivery.sinks.driving import run, sink
from delivery.subscribers.reading import messages, rows
from harness import eventually

from ops.servers import JAVA, Program, find_or_install
from ops.servers.files import cache_folder
from ops.servers.ports import HOST, remembered_port

VERSION = "2.3.1.Final"


def runner_jar():
    """From the whole distribution, since some of the jar's dependencies are not on Central."""
    home = cache_folder() / f"apicurio-{VERSION}"
    if not home.exists():
        maven = find_or_install(Program("mvn", debian="maven", conda="maven"))
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy"
        artifact = f"-Dartifact=io.apicurio:apicurio-registry-app:{VERSION}:tar.gz:all"
        with tempfile.TemporaryDirectory(dir=cache_folder()) as draft:
            command = [
                maven,
                "--batch-mode",
                "--quiet",
                goal,
                artifact,
                f"-DoutputDirectory={draft}",
            ]
            subprocess.run(command, cwd=draft, check=True)
            with tarfile.open(next(Path(draft).glob("*.tar.gz"))) as archive:
                archive.extractall(Path(draft, "all"), filter="data")
            Path(draft, "all").rename(home)
    return next(home.rglob("*-runner.jar"))


@pytest.mark.timeout(900)  # on a new machine, Maven runs first
def test_a_consumer_decodes_the_topic_through_the_registry(kafka, monkeypatch):
    port, topic = remembered_port(kafka.folder, "registry"), f"{kafka.name}-out"
    listening = f"-Dquarkus.http.host={HOST}", f"-Dquarkus.http.port={port}"
    java = find_or_install(JAVA), "-XX:TieredStopAtLevel=1", *listening
    registry = kafka.spawn([*java, "-jar", runner_jar()])
    url = f"http://{HOST}:{port}/apis/ccompat/v6"

    def answers():
        assert registry.process.poll() is None, registry.stdout + registry.stderr
        with suppress(OSError), urlopen(f"{url}/subjects", timeout=10):
            return True

    eventually(answers, 240)
    monkeypatch.setenv("STREAMS_REGISTRY_URL", url)
    kafka.configure(sink(type="kafka", topic=topic, format="confluent-avro"))
    assert run(kafka, rows(3)) == run(kafka, rows(2, value=1)) == {}

    client = SchemaRegistryClient({"url": url})
    assert client.get_versions(f"{topic}-value") == [1]
    decode = AvroDeserializer(client, conf={"subject.name.strategy": topic_subject_name_strategy})
    context = SerializationContext(topic, MessageField.VALUE)
    found = [decode(value, context) for _, value in messages(kafka, topic)]
    assert {d["id"]: d["after"] for d in found} == {d.id: d.after for d in kafka.ledger()}
