"""Messages that are not ours, or not what they were."""

import sys

import msgspec
import pytest
from faults.scenes import (
    ONE_PARTITION,
    await_history,
    last_words,
    messages,
    produce,
    publish,
    rows,
)
from harness import counts, eventually

from streams.clients.kafka.topics import KINDS
from streams.clients.kafka.wire import decode_delta, encode_delta

GARBLING_DIFFER = """
from streams.cli import main
from streams.stages.differ import partition_log as differ

encode = differ.encode_batch
differ.encode_batch = lambda batch: [
    value[: 30 if seq == 25 else None] for seq, value in zip(batch.seqs, encode(batch))
]
main()
"""
IMPATIENT_WRITER = """
from streams.cli import main
from streams.core.protocol import follower

follower.GAP_SECONDS = 1
main()
"""


def set_aside(project):
    with project.database() as database:
        found = database.query("SELECT record FROM quarantine WHERE feed = ?", project.name)
    return [msgspec.json.decode(text) for (text,) in found]


def test_each_topic_sets_them_aside_and_goes_on(kafka, own_redis):
    kafka.configure(ONE_PARTITION)
    kafka.poll([*rows(0), {"no": "key"}])
    for kind in KINDS:
        ours = messages(kafka, kind)[0]
        produce(kafka, kind, b"junk \0\xff", b"", None, ours[:-1], ours + b"\0")

    service = kafka.start("diff"), kafka.start("ledger write")
    publish(kafka, rows(1))
    await_history(kafka, 0, 1)
    eventually(lambda: len(set_aside(kafka)) == 17)  # the two empty messages count as one
    strays = [item for item in set_aside(kafka) if "cannot be decoded" in item["reason"]]
    assert sorted(item["topic"] for item in strays) == sorted(KINDS * 4)
    logged = "".join(one.stderr for one in service)
    assert all(f"{kafka.name}.{kind}, partition 0, cannot be decoded" in logged for kind in KINDS)
    assert [one.stop() for one in service] == [0, 0]

    own_redis.kill()  # so that recovery meets them too
    own_redis.start()
    assert counts(kafka.poll(rows(1))) == {"unchanged": 20}
    assert len(set_aside(kafka)) == 17


def test_a_gap_stops_the_writer_until_a_rebuild_fills_it(kafka):
    kafka.configure(ONE_PARTITION)
    kafka.poll(rows(0))
    publish(kafka, rows(1))
    garbling = kafka.spawn([sys.executable, "-c", GARBLING_DIFFER, "diff", kafka.file])
    eventually(lambda: garbling.events("poll.changed"))
    assert garbling.stop() == 0

    writer = kafka.spawn([sys.executable, "-c", IMPATIENT_WRITER, "ledger", "write", kafka.file])
    reason = last_words(writer)
    assert "delta 25 of partition 0" in reason
    assert "--rebuild" in reason
    assert [gap["seq"] for gap in writer.events("ledger.gap")] == [25]
    assert len(kafka.ledger()) == 24
    assert [item["topic"] for item in set_aside(kafka)] == ["deltas"]

    kafka.start("diff", "--rebuild")
    kafka.start("ledger write")
    await_history(kafka, 0, 1)
    assert kafka.results("ledger verify")[0]["ok"]


@pytest.mark.parametrize("id_fits", [True, False])
def test_a_copy_that_differs_stops_the_writer(kafka, id_fits):
    kafka.configure(ONE_PARTITION)
    kafka.poll(rows(0))
    before, original = kafka.ledger(), messages(kafka, "deltas")[2]
    produce(kafka, "deltas", original)
    assert counts(kafka.poll(rows(0, 21)))["new"] == 1

    forged = decode_delta(original)
    forged.after = '{"id":2,"value":"forged"}'
    if id_fits:
        forged.id = forged.expected_id()
    produce(kafka, "deltas", encode_delta(forged))
    assert "a copy of seq 3 on partition 0 differs" in last_words(kafka.start("ledger write"))
    assert kafka.ledger()[:-1] == before
