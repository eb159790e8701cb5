"""Republishing a feed for tools that do not read `seq`, and so must never see a copy."""

from contextlib import closing
from dataclasses import replace

from streams.clients.kafka.producer import Sender
from streams.clients.kafka.snapshot_wire import partition_of
from streams.core.errors import StreamsError
from streams.delivery.sinks.topic_formats import Encoder, ensure_topic
from streams.feed.file import Feed
from streams.modes.mode import Mode
from streams.modes.reader import Request
from streams.service.backoff import Backoff
from streams.service.deadline import Deadline
from streams.store.tables.positions import check_group

TAKEOVER_SECONDS = 50
"""Longer than a session's timeout, after which a member that was cut off has left its group."""
_TRANSACTION_DELTAS = 1000


class Relay:
    """Each transaction holds some messages, and the group's move past their deltas."""

    def __init__(
        self, feed: Feed, mode: Mode, request: Request, topic: str, encode: Encoder
    ) -> None:
        check_group(request.group or "")
        self.count = 0
        self._has_failed = False
        self._feed = feed
        self._request = request
        self._topic = topic
        self._encode = encode
        self._mode = mode
        self._admin = mode.admin
        self._backoff = Backoff(feed.name, "relay", request.stop)

    def run(self) -> None:
        if self._request.follow:
            self._backoff.retry(self._session)
        else:
            self._session()

    def _session(self) -> None:
        if self._has_failed:
            self._yield_to_rival()
        partitions = ensure_topic(self._admin, self._feed, self._topic)
        reader = self._mode.reader(replace(self._request, commits=False))
        identity = f"{self._feed.name}.{self._request.group}"
        self._has_failed = True  # if we are ever called again
        with (
            closing(Sender(self._admin.cluster, identity)) as sender,
            closing(reader.runs(_TRANSACTION_DELTAS)) as runs,
        ):
            for run in runs:
                pairs = [pair for delta in run for pair in self._encode(delta)]
                with sender.atomically() as transaction:
                    outgoing = ((partition_of(k, partitions), k, v) for k, v in pairs)
                    sender.send(self._topic, outgoing)
                    reader.commit_in(transaction, run[-1])
                self.count += len(run)
                self._backoff.end()

    def _yield_to_rival(self) -> None:
        """Stop if the group still has a member, now that we have left it.

        Kafka fences a producer alike when its transaction times out and when another takes over.
        """
        group, deadline = (
            self._request.group or "",
            Deadline.after(TAKEOVER_SECONDS, self._request.stop),
        )
        if not (deadline.until(lambda: not self._admin.members(group), 0.5) or deadline.stopped):
            raise StreamsError(f"another relay has taken over the group {group}: run only one")
