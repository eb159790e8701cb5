"""What a removed feed gives up in Kafka and Redis."""

from streams.clients.kafka import groups
from streams.clients.kafka.topics import KINDS, Admin, may_be_same, topic_name
from streams.core.errors import StreamsError
from streams.core.protocol.groups import differ_group, ledger_group
from streams.service.deadline import Deadline
from streams.store.ledger.epochs import Epoch
from streams.store.state.redis_state import RedisServer

_LOOK_SECONDS = 0.25


def holdings(feed: str) -> list[str]:
    return [
        *(f"the topic {topic_name(feed, kind)}" for kind in KINDS),
        *(f"the consumer group {group}" for group in _groups(feed)),
        "the differ's state in Redis",
    ]


def drop(epoch: Epoch, admin: Admin, redis: RedisServer, deadline: Deadline) -> None:
    if not deadline.until(lambda: not any(map(admin.members, _groups(epoch.feed))), _LOOK_SECONDS):
        raise StreamsError(
            f"a differ or ledger writer of {epoch.feed} still runs: stop it, and run this again"
        )
    for kind, topic in admin.describe(epoch.feed).items():
        if not may_be_same(topic.id, epoch.topic_id(kind)):
            raise StreamsError(
                f"{topic_name(epoch.feed, kind)} is not the topic that this feed made, so nothing "
                "was dropped: check STREAMS_KAFKA"
            )
    groups.delete(admin, _groups(epoch.feed))
    admin.delete(epoch.feed)
    for place in epoch.places:
        redis.state(place, epoch.topic_id("deltas")).erase()


def _groups(feed: str) -> list[str]:
    return [differ_group(feed), ledger_group(feed)]
