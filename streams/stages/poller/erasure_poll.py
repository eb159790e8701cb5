"""A poll that reads no source, and has the differ delete one key without repeating its row."""

import uuid
from datetime import UTC, datetime

from streams.core.protocol.messages import Begin
from streams.core.protocol.records import ERASURE_POLL
from streams.core.rows.instants import time_text
from streams.core.rows.policy import CompiledPolicy
from streams.feed.file import Feed
from streams.stages.poller.snapshot_log import SnapshotLog


def send_erasure(feed: Feed, epoch: int, log: SnapshotLog, scope: str, keys: list[bytes]) -> str:
    """Write its two markers, and return its id. The caller holds the scope's lease."""
    begin = Begin(
        feed=feed.name,
        epoch=epoch,
        key_fields=list(feed.key),
        poll_id=ERASURE_POLL + uuid.uuid4().hex,
        scope=scope,
        polled_at=time_text(datetime.now(UTC)),
        time_allowed_ms=round(feed.limits.poll_time * 1000),
        policy=CompiledPolicy(feed.policy).text,
        row_bytes=feed.limits.row_bytes,
        cursor=True,  # it is no snapshot, so no other key counts as missing
        erase=keys,
    )
    with log.open(begin) as writer:
        writer.end("finished", False, None)
    return begin.poll_id
