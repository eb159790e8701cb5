"""The chaos run's short form, and proof that its oracle can fail."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from ops.chaos import oracle
from ops.chaos.campaign import conduct
from ops.chaos.embedded_run import EmbeddedRun
from ops.chaos.kafka_run import KafkaRun


@pytest.mark.long
@pytest.mark.timeout(600)
def test_each_fault_once_on_three_brokers(tmp_path):
    with closing(KafkaRun(tmp_path, 1, "at-least-once")) as run:
        outcome = conduct(run, None, 1)
    assert outcome.ok, "\n".join(outcome.lines())
    assert len(outcome.recoveries) == sum(not fault.slow for fault in run.faults())


def test_embedded_faults_and_an_oracle_that_can_fail(tmp_path):
    with closing(EmbeddedRun(tmp_path, 1)) as run:
        outcome = conduct(run, 8, 1)
    assert outcome.ok, "\n".join(outcome.lines())

    sound = outcome.evidence
    deltas, lives = sound.published, sound.subscribers
    finished = {poll.id for poll in sound.polls if poll.deletes_allowed}
    edit = next(d for d in reversed(deltas) if d.op == "changed" and d.poll_id in finished)
    others = [delta for delta in deltas if delta != edit]
    invented = json.dumps(json.loads(edit.after) | {"value": 99})
    forgeries = [
        (oracle.LOST, {"published": others, "ledger": others}),
        (oracle.LOST, {"polls": []}),
        (oracle.FALSE, {"published": [*others, edit._replace(after=invented)]}),
        (oracle.FALSE, {"published": [*others, edit._replace(op="deleted", after=None)]}),
        (oracle.FALSE, {"published": [*deltas, edit._replace(seq=10**6)]}),
        (oracle.EXTRA, {"ledger": [*deltas, edit]}),
        (oracle.MISSING, {"ledger": others}),
        (oracle.DIFFERS, {"published": [*deltas, edit._replace(raw=b"other bytes")]}),
        (oracle.COPIED, {"published": [*deltas, edit], "exactly_once": True}),
        (oracle.MISREAD, {"subscribers": [life[::-1] for life in lives]}),
        (oracle.MISREAD, {"subscribers": [[i for i in life if i[1] > 1] for life in lives]}),
        (oracle.MISREPORTED, {"reported": {}}),
        (oracle.UNHOOKED, {"webhook": sound.webhook[::-1]}),
        (oracle.UNHOOKED, {"webhook": [found for found in sound.webhook if found != edit.id]}),
        (oracle.UNMIRRORED, {"table": sound.table | {edit.key: 99}}),
        (oracle.UNMIRRORED, {"history": [*sound.history, sound.history[0]]}),
        (oracle.NOT_ONCE, {"filed": sound.filed[1:]}),
        (oracle.NOT_ONCE, {"relayed": [*sound.filed, edit.id]}),
        (oracle.UNCOMPACTED, {"compacted": sound.table | {edit.key: 99}}),
        (oracle.MISTOLD, {"announced": [(name, "finding.opened", "x") for name in "ab"]}),
    ]
    for flaw, changes in forgeries:
        assert oracle.judge(replace(sound, **changes)).flaws[flaw], (flaw, list(changes))
    assert oracle.judge(replace(sound, published=[*deltas, edit])).ok
