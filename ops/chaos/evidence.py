"""Reads the topics and the ledger as an outsider would: with plain clients and schemas/."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from io import BytesIO
from pathlib import Path
from typing import Any

import fastavro
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition
from fastavro.schema import fingerprint, to_parsing_canonical_form

from ops.chaos.oracle import Delta, Poll

Query = Callable[[str], list[Any]]
_SCHEMAS = Path(__file__).resolve().parents[2] / "schemas"
_COUNTS = ("new", "changed", "unchanged", "deleted", "duplicates", "quarantined", "held")
_READ_SECONDS = 300
_HEADER_BYTES = 10


def raw_messages(
    bootstrap: str, topic: str, isolation: str = "read_committed"
) -> Iterator[tuple[int, bytes]]:
    """Each message's partition and value, to the end of the topic."""
    return ((one.partition(), one.value()) for one in _messages(bootstrap, topic, isolation))


def compacted(bootstrap: str, topic: str) -> dict[str, int]:
    """Each key's value on a topic of rows, as compaction would leave it."""
    last = {one.key(): one.value() for one in _messages(bootstrap, topic, "read_committed")}
    return {row["id"]: row["value"] for row in map(json.loads, filter(None, last.values()))}


def _messages(bootstrap: str, topic: str, isolation: str) -> Iterator[Any]:
    consumer = Consumer(
        {
            "bootstrap.servers": bootstrap,
            "group.id": "outsider",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "isolation.level": isolation,
            "fetch.wait.max.ms": 20,
            "log_level": 0,
        }
    )
    try:
        unread = set(consumer.list_topics(topic, 60).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in unread])
        deadline = time.monotonic() + _READ_SECONDS
        while unread:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{topic} was not read in {_READ_SECONDS} s")
            message: Any
            for message in consumer.consume(10_000, 0.05):
                if message.error() is None:
                    yield message
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unread.discard(message.partition())
    finally:
        consumer.close()


def _decoder(*names: str) -> Callable[[bytes], Any]:
    """It gives None for a message of any other schema."""
    by_header = {}
    for name in names:
        schema = json.loads((_SCHEMAS / f"{name}.avsc").read_text())
        mark = fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO")
        by_header[b"\xc3\x01" + bytes.fromhex(mark)] = fastavro.parse_schema(schema)

    def decode(value: bytes) -> Any:
        schema = by_header.get(value[:_HEADER_BYTES])
        return schema and fastavro.schemaless_reader(BytesIO(value[_HEADER_BYTES:]), schema, None)

    return decode


def seconds(moment: datetime | str) -> float:
    return (datetime.fromisoformat(moment) if isinstance(moment, str) else moment).timestamp()


def published(bootstrap: str, feed: str) -> list[Delta]:
    decode, deltas = _decoder("delta"), []
    for _, raw in raw_messages(bootstrap, f"{feed}.deltas"):
        record = decode(raw)
        record |= {"key": record["key"]["id"], "polled_at": seconds(record["polled_at"])}
        deltas.append(Delta._make([*(record[name] for name in Delta._fields[:-1]), raw]))
    return deltas


def marked_polls(bootstrap: str, feed: str, partitions: int) -> list[Poll]:
    """Those that were ended on every partition before the next began."""
    begin_of, end_of = _decoder("begin", "begin_v2", "begin_v3"), _decoder("end", "end_v2")
    latest: dict[int, Any] = {}
    ends: Counter[Poll] = Counter()
    for partition, raw in raw_messages(bootstrap, f"{feed}.snapshots"):
        latest[partition] = begin = begin_of(raw) or latest[partition]
        end = end_of(raw)
        if end and (end["poll_id"], end["outcome"]) == (begin["poll_id"], "finished"):
            ends[Poll(end["poll_id"], seconds(begin["polled_at"]), end["deletes_allowed"])] += 1
    return [poll for poll, count in ends.items() if count == partitions]


def reported_polls(query: Query) -> list[Poll]:
    """For embedded mode, which keeps no markers."""
    return [
        Poll(report["poll_id"], seconds(report["polled_at"]), not report["counts"]["missing"])
        for report in _reports(query)
    ]


def reported_counts(query: Query) -> dict[str, Counter[str]]:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for report in _reports(query):
        counts[report["poll_id"]].update({name: report["counts"][name] for name in _COUNTS})
    return counts


def _reports(query: Query) -> list[Any]:
    rows = query("SELECT record FROM polls WHERE outcome = 'finished'")
    return [json.loads(text) for (text,) in rows]


def ledger(query: Query) -> list[Delta]:
    rows = query(f"SELECT {', '.join(Delta._fields[:-1])} FROM entries")
    return [
        delta._replace(key=json.loads(delta.key)["id"], polled_at=seconds(row[-1]))
        for row in rows
        for delta in [Delta(*row)]
    ]
