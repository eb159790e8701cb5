"""The scopes to poll: those that the feed file names, or one for each key of another feed."""

import threading

from streams.core.errors import SettingsError
from streams.core.protocol.summary import Summary, is_whole
from streams.feed.file import Feed
from streams.service.deadline import Deadline
from streams.service.log import log
from streams.sources.scopes import SCOPES_MAX, declared_scopes, is_scope_name
from streams.store.db.database import Database
from streams.store.ledger import epochs, polls
from streams.store.ledger.epochs import Epoch
from streams.store.ledger.last_rows import LiveKeys
from streams.store.tables import outlines, scopes

_KEYS_MAX = 10 * SCOPES_MAX


class ScopeList:
    """Keep it from one listing to the next: it then reads only what is new in the other feed.

    A scope ends only on the evidence of a `deleted` entry. One whose key is merely unknown, as in
    a new epoch, is no longer polled, and keeps its rows.
    """

    def __init__(self, feed: Feed, database: Database) -> None:
        self._feed = feed
        self._database = database
        self._keys: LiveKeys | None = None
        self._is_live: dict[str, bool] = {}
        self._last_names: list[str] | None = None
        self._lock = threading.Lock()

    def listed(self, deadline: Deadline | None = None) -> list[str]:
        """The scopes that the source is to be asked for."""
        settings = self._feed.scopes
        if settings and not self._feed.has_file:
            return outlines.listed_scopes(self._database, self._feed.name)
        if settings is None or settings.feed is None:
            return declared_scopes(self._feed, deadline)
        with self._lock:
            self._refresh(settings.feed, settings.field)
        names = sorted(name for name, is_live in self._is_live.items() if is_live)
        if len(names) > SCOPES_MAX:
            raise self._too_many(settings.feed)
        return names

    def to_poll(self, epoch: Epoch, stop: threading.Event) -> list[str]:
        """The listed scopes, then those whose key was deleted and whose rows are still to go."""
        names = self.listed(Deadline(stop=stop))
        if self._feed.scopes and names != self._last_names:
            unlisted = sorted(scopes.polled(self._database, epoch).keys() - set(names))
            outlines.save(self._database, self._feed, tuple(unlisted))
            self._last_names = names
        if all(self._is_live.values()):
            return names
        ended = filter(self.has_ended, scopes.polled(self._database, epoch))
        return names + [scope for scope in ended if not self._forget_if_empty(epoch, scope)]

    def has_ended(self, scope: str) -> bool:
        """Whether its key was deleted in the other feed, as of the last listing."""
        return self._is_live.get(scope) is False

    def _forget_if_empty(self, epoch: Epoch, scope: str) -> bool:
        record = scopes.ScopeRecord(self._database, epoch, scope)
        memory = record.read()
        if memory is None or memory.emptied_by is None:
            return False
        reports = polls.of_polls(self._database, [memory.emptied_by])
        summary = Summary.of("", reports)
        if not is_whole(reports) or not summary.complete or summary.counts.deletes_held:
            return False
        record.forget()
        return True

    def _refresh(self, other: str, field: str | None) -> None:
        epoch = epochs.latest(self._database, other)
        if epoch is None:
            raise SettingsError(
                f"{self._feed.path}: [scopes] follows {other!r}, and the ledger knows no feed of "
                "that name: run that feed first"
            )
        fields = epoch.key_fields
        if field not in fields and (field or len(fields) > 1):
            raise SettingsError(
                f"{self._feed.path}: under [scopes], set `field` to the key field of {other} "
                f"that names a scope: {', '.join(fields)}"
            )
        if self._keys is None or self._keys.epoch != epoch:
            self._keys, self._is_live = LiveKeys(self._database, epoch), {}
        moved = self._keys.refresh(self._database, _KEYS_MAX)
        if len(self._keys) > _KEYS_MAX:
            raise self._too_many(other)
        if moved:
            values = self._keys.values_of(field or fields[0])
            self._is_live = {name: live for name, live in values.items() if is_scope_name(name)}
            if unfit := sum(live for name, live in values.items() if name not in self._is_live):
                reason = f"{unfit} keys of {other} are empty, too long or hold a control character"
                log.warning("scopes.skipped", feed=self._feed.name, reason=reason)

    def _too_many(self, other: str) -> SettingsError:
        return SettingsError(
            f"{self._feed.path}: {other} has too many keys for {SCOPES_MAX:,} scopes"
        )
