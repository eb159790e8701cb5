"""What the fault tests do to a project from outside."""

from pathlib import Path

import redis
from confluent_kafka import OFFSET_END, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from harness import eventually, json_lines

from ops.chaos.evidence import raw_messages
from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.topics import KINDS, Admin

ONE_PARTITION = "[topics]\npartitions = 1\n"


def rows(value, count=20):
    return [{"id": number, "value": value} for number in range(count)]


def history(project):
    """Each key's values in the ledger, in order. None is a delete."""
    found = {}
    for delta in project.ledger():
        value = delta.after and json_lines(delta.after)[0]["value"]
        found.setdefault(delta.key["id"], []).append(value)
    return found


def await_history(project, *values):
    """Every key of `rows` must come to have just these values."""
    eventually(lambda: len(project.ledger()) >= 20 * len(values))
    assert history(project) == {str(number): list(values) for number in range(20)}


def publish(project, content):
    """One poll, as far as the snapshots topic."""
    project.write(content)
    project.call("poll", "--once")


def admin(project):
    return Admin(Cluster(project.connections))


def make_topics(bootstrap, feed, config=None):
    """Create a feed's topics as an administrator would, before it has run."""
    client = AdminClient({"bootstrap.servers": bootstrap})
    topics = [NewTopic(f"{feed}.{kind}", 1, 1, config=config or {}) for kind in KINDS]
    for future in client.create_topics(topics).values():
        future.result()
    eventually(lambda: {topic.topic for topic in topics} <= client.list_topics().topics.keys())


def expire(project, *kinds):
    """Remove all that some topics hold, as retention would."""
    client = admin(project).client
    places = [
        TopicPartition(f"{project.name}.{kind}", partition, OFFSET_END)
        for kind in kinds
        for partition in range(project.epoch().partitions)
    ]
    for future in client.delete_records(places).values():
        future.result()


def produce(project, kind, *values):
    producer = Producer({"bootstrap.servers": project.settings["STREAMS_KAFKA"]})
    for value in values:
        producer.produce(f"{project.name}.{kind}", value, partition=0)
    assert producer.flush(60) == 0


def messages(project, kind, isolation="read_committed"):
    found = raw_messages(project.settings["STREAMS_KAFKA"], f"{project.name}.{kind}", isolation)
    return [value for _, value in found]


def command(server, *words):
    with redis.Redis.from_url(server.url) as client:
        return client.execute_command(*words)


def kafka_settings(project, text):
    path = Path(project.folder, "client.properties")
    path.write_text(text)
    project.settings["STREAMS_KAFKA_CONFIG"] = str(path)


def complaint(stderr):
    """The reason in the only line of a command that failed."""
    (line,) = json_lines(stderr)
    assert line["event"] == "command.failed"
    return line["reason"]


def last_words(service, status=1):
    """The reason that a service gives when it ends by itself."""
    assert service.process.wait(90) == status, service.stderr
    (line,) = service.events("command.failed")
    return line["reason"]
