"""The `streams` command, with faults at moments that a random signal would seldom hit.

Write `MOMENT SIGNAL` into the file that TRIPWIRE names. The differ removes the file, and sends
itself the signal, when it next has deltas at that moment:

    produce  the state was read, and nothing is produced yet
    commit   the deltas are acknowledged, and any transaction is still open
    write    everything is produced and committed, and the state is not written yet
"""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from streams.cli import main
from streams.clients.kafka.producer import KafkaProducer, Outgoing
from streams.core.protocol.checkpoint import Step
from streams.store.state.redis_state import RedisState

_send, _write = KafkaProducer.send, RedisState.write


def _trip(moment: str) -> None:
    path = Path(os.environ["TRIPWIRE"])
    with suppress(FileNotFoundError):
        wanted, _, name = path.read_text().partition(" ")
        if wanted == moment:
            path.unlink()
            signal.raise_signal(signal.Signals[name])


def _tripped_send(sender: KafkaProducer, topic: str, messages: Iterable[Outgoing]) -> None:
    listed = list(messages)
    has_deltas = listed and topic.endswith(".deltas")
    if has_deltas:
        _trip("produce")
    _send(sender, topic, listed)
    if has_deltas:
        sender.flush()
        _trip("commit")


def _tripped_write(state: RedisState, step: Step) -> None:
    if step.deltas:
        _trip("write")
    _write(state, step)


if __name__ == "__main__":
    KafkaProducer.send = _tripped_send  # type: ignore[method-assign, assignment]
    RedisState.write = _tripped_write  # type: ignore[method-assign, assignment]
    main()
