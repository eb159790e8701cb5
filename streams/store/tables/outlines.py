"""The `outlines` table: what a reader needs of a feed's settings, so that its name is enough.

An outline holds nothing of the source, and no address or secret.
"""

from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from streams.core.rows.policy import Policy, compiled_policy
from streams.feed.file import AuditSettings, Feed, Limits
from streams.feed.row_settings import TransformSettings
from streams.feed.sink_settings import SinkTable
from streams.feed.source_settings import Cursor, Scopes
from streams.feed.tables import Duration
from streams.store.db.database import Database, json_text
from streams.store.ledger import epochs, polls
from streams.store.tables import scopes, sink_states

_NOT_KEPT = "(in the feed file)"


class Outline(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    has_file: bool = True
    """False for a feed that `streams.push` made from a name and a key."""
    path: str = ""
    """Where the poller has the file, for the commands that a finding suggests."""
    key: tuple[str, ...]
    policy: Policy = Policy()
    every: float | None = None
    cron: str | None = None
    timezone: str | None = None
    poll_time: float = Limits().poll_time
    heads_every: float | None = None
    scopes_at_once: int | None = None
    cursor_order: str | None = None
    masked: tuple[str, ...] = ()
    sinks: dict[str, Literal["first", "now"]] = {}
    """Each sink's name and its `start`."""
    unlisted: tuple[str, ...] = ()
    """The scopes that were polled once, and that the poller's last listing lacked."""

    @classmethod
    def of(cls, feed: Feed) -> "Outline":
        return cls(
            has_file=feed.has_file,
            path=str(feed.path).encode(errors="replace").decode() if feed.has_file else "",
            key=feed.key,
            policy=feed.policy,
            every=feed.every and float(feed.every),
            cron=feed.cron,
            timezone=feed.timezone,
            poll_time=float(feed.limits.poll_time),
            heads_every=float(feed.audit.heads_every) if feed.audit and feed.audit.heads else None,
            scopes_at_once=feed.scopes.concurrency if feed.scopes else None,
            cursor_order=feed.cursor.order if feed.cursor else None,
            masked=feed.transform.mask if feed.transform else (),
            sinks={sink.name: "now" if sink.sends_findings else sink.start for sink in feed.sink},
        )

    def feed(self, name: str) -> Feed:
        """Make settings that serve every reader. They have no source, and their sinks no target."""
        tables: dict[str, Any] = {
            "sink": tuple(SinkTable(name=sink, start=start) for sink, start in self.sinks.items())
        }
        if self.heads_every:
            tables["audit"] = AuditSettings(heads=_NOT_KEPT, heads_every=Duration(self.heads_every))
        if self.scopes_at_once:
            tables["scopes"] = Scopes(list=(), concurrency=self.scopes_at_once)
        if self.cursor_order:
            tables["cursor"] = Cursor(order=self.cursor_order)
        if self.masked:
            tables["transform"] = TransformSettings(mask=self.masked, mask_key=_NOT_KEPT)
        return Feed(
            name=name,
            key=self.key,
            policy=self.policy,
            every=Duration(self.every) if self.every else None,
            cron=self.cron,
            timezone=self.timezone,
            limits=Limits(poll_time=Duration(self.poll_time)),
            path=Path(self.path or name).absolute(),
            has_file=False,
            **tables,
        )


def save(database: Database, feed: Feed, unlisted: tuple[str, ...] | None = None) -> None:
    """Store the feed's outline, unless it is stored already. Without `unlisted`, those stay."""
    stored = _stored(database, feed.name)
    if unlisted is None:
        unlisted = stored.unlisted if stored else ()
    if (outline := replace(Outline.of(feed), unlisted=unlisted)) != stored:
        sql = """INSERT INTO outlines VALUES (?, ?)
            ON CONFLICT (feed) DO UPDATE SET record = excluded.record"""
        database.execute(sql, feed.name, json_text(outline))


def listed_scopes(database: Database, feed: str) -> list[str]:
    """List the polled scopes that the feed still names, for a reader without its file."""
    stored, epoch = _stored(database, feed), epochs.latest(database, feed)
    polled = scopes.polled(database, epoch) if epoch else {}
    return sorted(polled.keys() - set(stored.unlisted if stored else ()))


def load(database: Database, feed: str) -> Outline | None:
    """Return a feed's outline, or None if the ledger does not know the feed."""
    if (epoch := epochs.latest(database, feed)) is None:
        return None
    if stored := _stored(database, feed):
        return replace(stored, key=epoch.key_fields)
    # No poller of this release has run yet, so the feed's history must tell.
    condition = "feed = ? AND epoch = ? AND outcome = 'finished' ORDER BY finished_at DESC LIMIT 1"
    reports = list(polls.where(database, condition, feed, epoch.number))
    return Outline(
        key=epoch.key_fields,
        policy=compiled_policy(reports[0].policy).policy if reports else Policy(),
        scopes_at_once=1 if any(scopes.polled(database, epoch)) else None,
        sinks=dict.fromkeys(sink_states.names(database, feed), "first"),
    )


def _stored(database: Database, feed: str) -> Outline | None:
    text = database.value("SELECT record FROM outlines WHERE feed = ?", feed)
    return msgspec.json.decode(text, type=Outline) if text else None
