"""Each sink's lag, its failure and its dead letters, from the ledger."""

from collections import Counter

from streams.core.health import Finding, Group, Lag, Status
from streams.feed.file import Feed
from streams.monitor.verdicts import command
from streams.store.db.database import Database
from streams.store.ledger import entries
from streams.store.ledger.epochs import Epoch
from streams.store.tables import dead_letters, sink_states
from streams.store.tables.sink_states import SinkState


def add_sinks(status: Status, feed: Feed, database: Database, epoch: Epoch) -> None:
    """Add a group for each sink, and the findings that only the ledger's tables show."""
    heads = [entries.head(database, place).seq for place in epoch.places] if feed.sink else []
    for settings in feed.sink:
        name, state = settings.name, sink_states.load(database, feed.name, settings.name)
        if state is None:
            start = heads if settings.start == "now" else None
            state = SinkState(sink_states.first_position(epoch, start), None)
        lags = [_lag(database, epoch, state, n, head, status.at) for n, head in enumerate(heads)]
        group = Group(name=name, role="sink", members=None, partitions=lags)
        if group.messages:
            group.members = int(database.is_leased(sink_states.lease_name(feed.name, name)))
        status.groups.append(group)
        if failure := state.failure:
            message, step = f"the sink {name} cannot deliver", command("sink", feed, "--once")
            if failure.delta:
                message += " seq {1} of partition {0}".format(*failure.delta)
            if failure.refusals:
                step = command("subscriber skip", feed, "--group", name) + "  # or fix the cause"
            status.findings.append(Finding("sink_failing", message, failure.reason, step, name))
    letters = dead_letters.listed(database, feed.name)
    reasons = {letter.subscriber: letter.reason for letter in letters}
    counts = Counter(letter.subscriber for letter in letters)
    for name in (settings.name for settings in feed.sink if counts[settings.name]):
        message = f"the sink {name} has {counts[name]:,} dead letter{'s' * (counts[name] > 1)}"
        step = command("dead-letters list", feed)
        status.findings.append(Finding("dead_letters", message, reasons[name], step, name))


def _lag(
    database: Database, epoch: Epoch, state: SinkState, partition: int, head: int, now: float
) -> Lag:
    position, seq, goal = state.position, 0, 0
    if position.began_at == epoch.began_at:
        seq = position.seqs[partition]
        goal = position.replay_to[partition] if position.replay_to else 0
    return Lag(
        topic="ledger",
        partition=partition,
        offset=seq,
        done=seq,
        messages=max(head - seq, 0),
        seconds=entries.age(database, epoch.place(partition), seq + 1, now) if seq < head else 0,
        replay_to=goal if seq < goal else None,
    )
