"""What earlier releases wrote on the topics is still read."""

import json

import msgspec
import pytest
from confluent_kafka import Message
from stages.differ.partition import PLACE, Output, Partition

from streams.clients.kafka.snapshot_wire import (
    BEGIN,
    END,
    ROW,
    STAMPED_ROW,
    decode_snapshots,
    row_count,
)
from streams.clients.kafka.wire import QUARANTINE, REPORT
from streams.core.protocol.messages import Begin, End, Marker
from streams.core.protocol.records import Quarantined, Report


def as_released(inputs):
    """Each marker in its first schema, and each row as a message of its own."""
    for item in inputs:
        if isinstance(item, Marker):
            versions = BEGIN if isinstance(item.message, Begin) else END
            yield b"", versions.schemas[0].encode(msgspec.to_builtins(item.message))
            continue
        for index, (key, content) in enumerate(zip(item.keys, item.contents, strict=True)):
            fields = {"poll_id": item.poll_id, "digest": bytes(40), "content": content}
            if stamp := item.stamps.get(index):
                yield key, STAMPED_ROW.encode(fields | msgspec.to_builtins(stamp))
            else:
                yield key, ROW.encode(fields | {"poll_id": bytes.fromhex(item.poll_id)})


@pytest.mark.parametrize("cursor", [False, True])
def test_one_row_messages_are_blocks_of_one(cursor):
    partition = Partition(cursor=cursor)
    partition.poll([{"id": "a", "at": 1}, {"id": "b", "at": 1}])
    partition.poll([{"id": "a", "at": 2}, {"at": 2}, {"id": "a", "at": 2}])
    messages = [
        Message("topic", 0, offset, key, value, timestamp=(0, 0))
        for offset, (key, value) in enumerate(as_released(partition.inputs))
    ]
    output, expected = Output().take([decode_snapshots(PLACE, messages)]), partition.run()
    assert (output.history, output.counts) == (expected.history, expected.counts)
    assert [delta.source_offset for delta in output.deltas][:3] == [1, 2, 5]
    assert sum(row_count(message.value()) for message in messages) == 5


@pytest.mark.parametrize(
    ("versions", "kind"), [(BEGIN, Begin), (END, End), (REPORT, Report), (QUARANTINE, Quarantined)]
)
def test_each_version_adds_to_the_one_before_and_the_last_has_every_field(versions, kind):
    names = [[f["name"] for f in json.loads(one.text)["fields"]] for one in versions.schemas]
    assert all(earlier == names[-1][: len(earlier)] for earlier in names)
    assert set(names[-1]) == set(kind.__struct_fields__)
