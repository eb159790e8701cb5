"""The settings that a feed's topics need, and what is wrong with those that they have. No I/O."""

from collections.abc import Iterator, Mapping
from typing import Literal

from streams.core.errors import SettingsError
from streams.feed.file import Feed, Topics

Kind = Literal["snapshots", "deltas", "polls", "quarantine"]
REPLICAS = 3
_SIZE = "max.message.bytes"


def for_new_topic(feed: Feed, kind: Kind, replicas: int) -> dict[str, str]:
    return {
        "cleanup.policy": "delete",
        "message.timestamp.type": "LogAppendTime",
        "min.insync.replicas": str(feed.topics.min_in_sync or max(1, replicas - 1)),
        "unclean.leader.election.enable": "false",
        "retention.ms": _retention_ms(feed.topics, kind),
        _SIZE: str(_wanted_bytes(feed)),
    }


def changes(feed: Feed, kind: Kind, current: Mapping[str, str]) -> dict[str, str]:
    """What to alter: a size that is too small, and a retention that the feed file changes."""
    found, retention = {}, _retention_ms(feed.topics, kind)
    if _SIZE in current and int(current[_SIZE]) < _wanted_bytes(feed):
        found[_SIZE] = str(_wanted_bytes(feed))
    if retention not in (_retention_ms(Topics(), kind), current.get("retention.ms")):
        found["retention.ms"] = retention
    return found


def refuse_compaction(topic: str, current: Mapping[str, str]) -> None:
    if "compact" in current.get("cleanup.policy", ""):
        raise SettingsError(
            f"{topic} has cleanup.policy={current['cleanup.policy']}, so Kafka removes messages "
            "that are still needed. Run: kafka-configs.sh --bootstrap-server $STREAMS_KAFKA "
            f"--alter --topic {topic} --add-config cleanup.policy=delete"
        )


def risks(
    feed: Feed, kind: Kind, current: Mapping[str, str], replicas: int, brokers: int
) -> Iterator[str]:
    """Say how a topic could lose or refuse messages. What the feed file asks for is no risk."""
    if kind == "snapshots" and current.get("message.timestamp.type") == "CreateTime":
        yield "message.timestamp.type should be LogAppendTime, or a wrong clock can end polls early"
    if current.get("unclean.leader.election.enable") == "true" and replicas > 1:
        yield "unclean.leader.election.enable should be false, or a failover can lose messages"
    if replicas < (wanted := feed.topics.replication or min(REPLICAS, brokers)):
        yield f"the replication factor is {replicas}, and should be {wanted}"
    in_sync = feed.topics.min_in_sync or min(replicas, REPLICAS) - 1
    if int(current.get("min.insync.replicas", in_sync)) < in_sync:
        yield f"min.insync.replicas should be {in_sync}, or one broker's loss can lose messages"
    if int(current.get(_SIZE, least := feed.limits.message_bytes_min)) < least:
        yield f"{_SIZE} should be {least} or more, or a large row stops its partition"
    if retention := changes(feed, kind, current).get("retention.ms"):
        yield f"retention.ms should be {retention}, as the feed file says"


def _retention_ms(topics: Topics, kind: Kind) -> str:
    return str(round(getattr(topics, f"{kind}_retention") * 1000))


def _wanted_bytes(feed: Feed) -> int:
    # A delta holds two rows, one of which may be from before the limit was lowered.
    return feed.topics.message_bytes or 3 * feed.limits.row_bytes + (2 << 20)
