"""One differ alone, beside other stateful consumers.

Each contestant finds both snapshots waiting on one partition. It prints its clock and CPU time at
its first message and at the end of each snapshot, so that its start-up does not count.
"""

import json
import sys
from itertools import pairwise
from typing import Any

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from ops.bench import workload
from ops.bench.environment import CONTESTANTS, FOLDER, Inventory, peers_python
from ops.bench.measure import Figures, Usage, check, run
from ops.bench.results import Result, Target
from ops.servers import JAVA, classpath, find_or_install

OURS, QUIX, JAVA_STREAMS = "Our differ", "Quix Streams", "Kafka Streams"
_JARS = (
    "org.apache.kafka:kafka-streams:4.1.1",
    "com.fasterxml.jackson.core:jackson-databind:2.19.0",
)


def race(settings: dict[str, str], count: int, repeats: int) -> Result:
    figures, kafka = Figures(), settings["STREAMS_KAFKA"]
    java = [find_or_install(JAVA), "-cp", classpath(_JARS), CONTESTANTS / "Dedup.java"]
    quix = [peers_python(), CONTESTANTS / "quix_dedup.py"]
    for _ in range(repeats):
        feed = Inventory(settings, count, tables="[topics]\npartitions = 1")
        for snapshot in (1, 2):
            feed.serve(snapshot)
            feed.call("poll", "--once", "--allow-deletes")
        ours = [sys.executable, CONTESTANTS / "our_differ.py", feed.file, 2]
        _record(figures, OURS, count, *run(ours, feed.environment))
        topic = _plain_topic(kafka, feed.name, count)
        for who, command in ((QUIX, quix), (JAVA_STREAMS, java)):
            _record(figures, who, count, *run([*command, kafka, topic, count, feed.folder]))
        feed.discard()

    targets = [
        Target(
            f"One differ, {name}: speed beside {peer}{', by CPU' if figure == 'cpu' else ''}",
            getattr(figures.median(peer, snapshot), figure)
            / getattr(figures.median(OURS, snapshot), figure),
            least=least,
        )
        for peer, figure, name, snapshot, least in (
            (QUIX, "wall", "first load", 1, 2),
            (QUIX, "wall", "second snapshot", 2, 4),
            (JAVA_STREAMS, "cpu", "first load", 1, 1.5),
            (JAVA_STREAMS, "cpu", "second snapshot", 2, 1.5),
        )
    ]
    return Result(figures.table(), targets)


def _record(figures: Figures, who: str, count: int, whole: Usage, marks: list[Any]) -> None:
    check(who, {"marks": len(marks)}, {"marks": 3})
    for snapshot, (start, end) in enumerate(pairwise(marks), 1):
        expected = workload.expected(count, snapshot)
        if who != OURS:
            del expected["deleted"]  # a dedup cannot see that a row is gone
        check(who, end, expected)
        spent = (end[name] - start[name] for name in ("wall", "cpu"))
        figures.add(who, snapshot, Usage(*spent, whole.mebibytes))


def _plain_topic(kafka: str, name: str, count: int) -> str:
    """Both snapshots as keyed JSON. An empty `.out` topic beside it takes the peers' output."""
    admin, topic = AdminClient({"bootstrap.servers": kafka}), f"{name}.plain"
    for made in admin.create_topics(
        [NewTopic(topic, 1, 1), NewTopic(f"{topic}.out", 1, 1)]
    ).values():
        made.result()
    producer = Producer(
        {
            "bootstrap.servers": kafka,
            "enable.idempotence": True,
            "compression.type": "lz4",
            "linger.ms": 20,
        }
    )
    for snapshot in (1, 2):
        with workload.written(FOLDER, count, snapshot).open("rb") as file:
            for number, line in enumerate(file):
                row = json.loads(line)
                producer.produce(topic, line.strip(), json.dumps([row[k] for k in workload.KEY]))
                if number % 20_000 == 0:
                    producer.flush()
    producer.flush()
    return topic
