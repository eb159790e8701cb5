"""What the readers' tests share."""

from confluent_kafka import TopicPartition

import streams
from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.consumer import KafkaPartition, Receiver
from streams.clients.kafka.producer import KafkaProducer
from streams.clients.kafka.topics import Admin

ONE_PARTITION = "[topics]\npartitions = 1\n"


def rows(count, value=0):
    return [{"id": number, "value": value} for number in range(count)]


def subscribe(project, **options):
    usual = {"follow": False, "connections": project.connections}
    return streams.subscribe(project.name, **usual | options)


def ids(deltas):
    return sorted(delta.id for delta in deltas)


def admin(project):
    return Admin(Cluster(project.connections))


def expire(project, kind="deltas", before=None):
    """As retention would: by default, all that the topic holds."""
    topic, client = f"{project.name}.{kind}", admin(project)
    places = [
        TopicPartition(topic, n, before or client.bounds(topic, n)[1])
        for n in range(project.epoch().partitions)
    ]
    for future in client.client.delete_records(places).values():
        future.result()


def publish(project, values, partition=0):
    sender = KafkaProducer(Cluster(project.connections))
    sender.send(f"{project.name}.deltas", [(partition, b"key", value) for value in values])
    sender.flush()
    sender.close()


def messages(project, topic):
    """The committed keys and values of a topic, partition after partition."""
    with Receiver(Cluster(project.connections), "test") as receiver:
        return [
            (message.key(), message.value())
            for partition in range(project.epoch().partitions)
            for batch in receiver.scan(KafkaPartition(topic, partition), 0)
            for message in batch
        ]
