"""A differ's own copy of its digests, for the scopes that fit.

It is right for as long as the differ is: any failure to write a step ends them both.
"""

from collections.abc import Iterable, Iterator, Sequence

from streams.core.protocol.checkpoint import Entry, State

CACHED_KEYS_MAX = 500_000
"""For one feed in one process: about 100 MiB."""


class DigestCache:
    """A `State` that reads each scope's digests once, and is then told of the changes."""

    def __init__(self, state: State, keys_max: int) -> None:
        self._state = state
        self._room = keys_max
        self._scopes: dict[str, dict[bytes, bytes] | None] = {}
        """None for one that did not fit."""

    def digests(self, scope: str, keys: Sequence[bytes]) -> list[bytes | None]:
        if scope not in self._scopes:
            self._scopes[scope] = self._load(scope)
        known = self._scopes[scope]
        return self._state.digests(scope, keys) if known is None else list(map(known.get, keys))

    def entries(self, scope: str, keys: Sequence[bytes]) -> list[Entry | None]:
        return self._state.entries(scope, keys)

    def live_keys(self, scope: str) -> Iterator[Iterable[bytes]]:
        known = self._scopes.get(scope)
        return self._state.live_keys(scope) if known is None else iter([known])

    def apply(self, scope: str, changes: dict[bytes, bytes | None]) -> None:
        """A digest of None is a delete."""
        if (known := self._scopes.get(scope)) is None:
            return
        self._room += len(known)
        for key, digest in changes.items():
            if digest is None:
                known.pop(key, None)
            else:
                known[key] = digest
        if len(known) > self._room:
            self._scopes[scope] = None
        else:
            self._room -= len(known)

    def _load(self, scope: str) -> dict[bytes, bytes] | None:
        if self._state.holds_more_than(scope, self._room):
            return None
        known: dict[bytes, bytes] = {}
        for pairs in self._state.live_digests(scope):
            known.update(pairs)
        self._room -= len(known)
        return known
