"""The keys whose rows a poll must not deliver: those under a legal hold, and erased ones."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import msgspec

from streams.core.errors import BadRow, PollFailed, SettingsError
from streams.core.protocol.erasure import key_hash
from streams.core.protocol.records import identity
from streams.core.rows.canonical import parse
from streams.core.rows.keys import decode_key, encode_key, part_text
from streams.core.rows.policy import Policy
from streams.core.source_memory import SourceMemory
from streams.feed.file import Feed
from streams.feed.row_settings import TransformSettings
from streams.feed.source_settings import FileSource, SourceSettings, SqlSource
from streams.sources.formats.items import Contradiction, ReadRequest
from streams.sources.registry import open_source
from streams.stages.poller.batcher import Batch, RowBatcher
from streams.store import erasing
from streams.store.db.database import Database
from streams.store.ledger import decisions, erasures, holds
from streams.store.ledger.epochs import Epoch
from streams.store.ledger.gates import last_read

HOLDS_MAX = 50_000
_KIND = "registry.changed"
_KEYS_CHAINED_MAX = 1000
_EVERY_SCOPE = ""


def registered_holds(feed: Feed, database: Database, reading: ReadRequest) -> set[bytes]:
    """The keys that the registry holds in this scope. Each change of the registry is chained.

    Raises `PollFailed` unless every row of it can be read.
    """
    if feed.holds is None:
        return set()
    try:
        listed = sorted(
            set(
                _read(
                    _as_feed(feed), replace(reading, scope="", spellings=[], memory=SourceMemory())
                )
            )
        )
    except (PollFailed, BadRow) as error:
        raise PollFailed(f"the holds cannot be read, so nothing is polled: {error}") from None
    _chain(database, feed.name, listed)
    ours = (parts for scope, *parts in listed if scope in (reading.scope, _EVERY_SCOPE))
    return {encode_key(reading.scope, parts) for parts in ours}


def _as_feed(feed: Feed) -> Feed:
    """The registry as a feed of its own, whose keys are masked as this feed's are."""
    assert feed.holds is not None
    source: SourceSettings
    url = feed.holds.url or (feed.source.url if isinstance(feed.source, SqlSource) else None)
    if feed.holds.file:
        source = FileSource(path=feed.holds.file)
        path = feed.folder / feed.holds.file
        if path.is_file() and not path.stat().st_size:
            raise PollFailed(f"{path} is empty. For no holds, leave its header or a blank line")
    elif url and feed.holds.query:
        source = SqlSource(url=url, query=feed.holds.query)
    else:
        raise SettingsError(f"{feed.path}: under [holds], `query` needs its database's `url`")
    masks = None
    if feed.transform and (masked := tuple(filter(feed.transform.masks, feed.key))):
        masks = TransformSettings(mask=masked, mask_key=feed.transform.mask_key)
    # Naming `scope` in the policy makes a header `Scope` match it.
    policy = Policy(ignore=("scope",))
    return Feed(
        name=feed.name, key=feed.key, path=feed.path, source=source, transform=masks, policy=policy
    )


def _read(registry: Feed, reading: ReadRequest) -> Iterator[tuple[str, ...]]:
    """Each row's scope and key parts."""
    count = 0
    with closing(open_source(registry)) as source:
        for event in RowBatcher(registry, reading, "0" * 32).from_source(source.read(reading)):
            if isinstance(event, Contradiction):
                raise PollFailed(event.reason)
            if not isinstance(event, Batch):
                continue
            rows = event.rows
            for stamp in (stamp for stamp in rows.stamps.values() if stamp.kind == "invalid"):
                raise PollFailed(f"line {stamp.line}: " * bool(stamp.line) + (stamp.reason or ""))
            if (count := count + len(rows.keys)) > HOLDS_MAX:
                raise PollFailed(f"a registry lists at most {HOLDS_MAX:,} keys")
            for index, key in enumerate(rows.keys):
                scope = (
                    None if "scope" in registry.key else parse(rows.contents[index]).get("scope")
                )
                yield "" if scope is None else part_text(scope, "scope"), *decode_key(key)[1]


def _chain(database: Database, feed: str, listed: list[tuple[str, ...]]) -> None:
    digest = identity(msgspec.to_builtins(listed))
    last = decisions.latest(database, feed, _KIND)
    if not last or last.statement.detail["sha256"] != digest:
        detail = {"count": len(listed), "sha256": digest, "keys": listed[:_KEYS_CHAINED_MAX]}
        decisions.record(database, feed, _KIND, detail)


class KeptOut:
    """One scope's keys that are under a legal hold or erased. It is empty until it is read."""

    def __init__(self, database: Database, epoch: Epoch, scope: str) -> None:
        self.keys: set[bytes] = set()
        self.erased: set[bytes] = set()
        """Those of them whose rows must not even wait for a release."""
        self.hashes: set[str] = set()
        """Erased keys that a restored ledger knows only by their hashes."""
        self._database = database
        self._epoch = epoch
        self._scope = scope

    def read_erased(self) -> None:
        """Add the keys that are erased by now."""
        self.erased.update(erasures.excluded(self._database, self._epoch.feed, self._scope))
        self.keys |= self.erased
        self.hashes = last_read(self._database, self._epoch.feed).hashes.copy()

    def __bool__(self) -> bool:
        return bool(self.keys or self.hashes)

    def __contains__(self, key: object) -> bool:
        if self.hashes and isinstance(key, bytes) and key_hash(key) in self.hashes:
            erasing.recall_key(self._database, self._epoch, key)
            self.erased.add(key)
            self.keys.add(key)
        return key in self.keys


def legal_holds(feed: Feed, database: Database, reading: ReadRequest) -> dict[bytes, str]:
    """Each held key of one scope, with the reason."""
    added = holds.in_force(holds.events(database, feed.name, reading.scope))
    listed = dict.fromkeys(registered_holds(feed, database, reading), "it is listed under [holds]")
    return listed | {key: event.reason for key, event in added.items()}
