"""What the auditor's stored results say of a feed."""

from collections.abc import Iterator, Mapping

from streams.core.health import Finding, span
from streams.feed.file import Feed
from streams.monitor.verdicts import command
from streams.store.audit.audits import Audit

_GRACE_SECONDS = 60


def stale_head(
    feed: Feed, last: Mapping[str, Audit], began_at: float, now: float
) -> Iterator[Finding]:
    """A head is stale once two are missed. `began_at` is when the feed's epoch began."""
    if not (feed.audit and feed.audit.heads):
        return
    head = last.get("head")
    age = now - ((head.at if head else 0) or began_at)
    if age > 2 * feed.audit.heads_every + _GRACE_SECONDS:
        cause = head and head.result.get("error")
        yield Finding(
            "head_stale",
            f"no head was written for {span(age)}",
            cause or "no auditor is running, or it found the ledger broken",
            command("ledger watch", feed),
        )
