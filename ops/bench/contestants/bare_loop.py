"""The limit: consume, and look at each value. BOOTSTRAP TOPIC ROWS FOLDER."""

import sys

from confluent_kafka import Consumer, TopicPartition
from marks import mark

bootstrap, topic, rows = sys.argv[1], sys.argv[2], int(sys.argv[3])
consumer = Consumer(
    {
        "bootstrap.servers": bootstrap,
        "group.id": f"{topic}.bare",
        "enable.auto.commit": False,
        "fetch.queue.backoff.ms": 5,
    }
)
consumer.assign([TopicPartition(topic, 0, 0)])
seen = int(consumer.poll(60).value() is not None)
mark()
for _ in range(2):
    while seen < rows and (messages := consumer.consume(min(10_000, rows - seen), 30)):
        for message in messages:
            seen += message.value() is not None
    mark(rows=seen)
    seen = 0
consumer.close()
