"""The keys whose rows a poll must not deliver: those under a legal hold, and the erased."""

from dataclasses import dataclass, field

from streams.feed.file import Feed
from streams.sources.formats.items import ReadRequest
from streams.stages.poller.hold_registry import registered_holds
from streams.store.db.database import Database
from streams.store.ledger import erasures, holds


@dataclass
class KeptOut:
    reasons: dict[bytes, str] = field(default_factory=dict)
    erased: set[bytes] = field(default_factory=set)
    """Those of them whose rows must not even wait for a release."""


def kept_out(feed: Feed, database: Database, reading: ReadRequest) -> KeptOut:
    """One scope's keys. Raises `PollFailed` if a registry of holds cannot be read."""
    erased = set(erasures.excluded(database, feed.name, reading.scope))
    reasons = dict.fromkeys(erased, "it was erased")
    return KeptOut(reasons | legal_holds(feed, database, reading), erased)


def legal_holds(feed: Feed, database: Database, reading: ReadRequest) -> dict[bytes, str]:
    """Each held key of one scope, with the reason."""
    added = holds.in_force(holds.events(database, feed.name, reading.scope))
    listed = dict.fromkeys(registered_holds(feed, database, reading), "it is listed under [holds]")
    return listed | {key: event.reason for key, event in added.items()}
