"""The keys and digests of a block of ordinary rows, with as little work as will prove them.

A row that the last poll had, but for its ignored values, is recalled from the cache unparsed. The
others are hashed in bulk and validated. Any row with something wrong is left to the batcher.
"""

import os
from collections.abc import Sequence
from hashlib import sha256
from itertools import compress, count
from operator import not_
from pathlib import Path

from streams.core.protocol.records import identity
from streams.core.rows.blanking import Blanker, names_to_blank
from streams.core.rows.bulk_hasher import BulkHasher
from streams.core.rows.policy import CompiledPolicy
from streams.stages.poller.row_cache import RowCache
from streams.stages.poller.validator import SchemaValidator


class FastPath:
    """For one poll. Without `cache_file`, every row is parsed."""

    def __init__(
        self,
        comparer: CompiledPolicy,
        scope: str,
        key_fields: Sequence[str],
        validator: SchemaValidator | None = None,
        cache_file: Path | None = None,
    ) -> None:
        self._policy = comparer.policy
        self._settings = scope, key_fields, comparer.text, validator and validator.digest
        schema, cache = (
            os.fsencode(path or "") for path in (validator and validator.path, cache_file)
        )
        self.settings = *self._settings, schema, cache
        """What another process needs, to make the same fast path."""
        self._key_fields = key_fields
        self._hasher = BulkHasher(comparer, scope, key_fields)
        self._validator = validator
        self._cache_file = cache_file
        self._cache: RowCache | None = None
        self._blanker = Blanker([])

    def identify(self, rows: list[bytes]) -> tuple[list[bytes], list[bytes]]:
        """Each row's key and digest. The key is empty for a row that needs a closer look."""
        if self._cache_file and not self._cache and rows:
            self._open_cache(self._cache_file, rows[0])
        if self._cache is None or (hashes := self._blanked_hashes(rows)) is None:
            return self._work_out(rows)[:2]
        keys, digests = self._cache.recall(hashes)
        unknown = list(compress(count(), map(not_, keys)))
        if len(unknown) == len(rows):
            keys, digests, texts = self._work_out(rows)
        else:
            new_keys, new_digests, texts = self._work_out([rows[index] for index in unknown])
            for index, key, digest in zip(unknown, new_keys, new_digests, strict=True):
                keys[index], digests[index] = key, digest
        remembered = keys
        if not self._blanker.is_sound_for(b"".join(texts)):
            remembered = keys.copy()
            for index, text in zip(unknown, texts, strict=True):
                if not self._blanker.is_sound_for(text):
                    remembered[index] = b""
        self._cache.remember(hashes, remembered, digests)
        return keys, digests

    def close(self, *, finished: bool) -> None:
        if self._cache:
            self._cache.close(keep=finished)
        self._cache = self._cache_file = None

    def _open_cache(self, path: Path, example: bytes) -> None:
        names = names_to_blank(self._policy, self._key_fields, example)
        if self._validator:
            names = list(filter(self._validator.can_check_alone, names))
        self._blanker = Blanker(names)
        self._cache = RowCache(path, identity(*self._settings, names).encode())

    def _blanked_hashes(self, rows: list[bytes]) -> list[bytes] | None:
        if (blanking := self._blanker.blank(rows)) is None:
            return None
        blanked, values = blanking
        if self._validator and not all(map(self._validator.allows, self._blanker.names, values)):
            return None
        return [sha256(text).digest() for text in blanked]

    def _work_out(self, rows: list[bytes]) -> tuple[list[bytes], list[bytes], list[bytes]]:
        keys, digests, texts, _ = self._hasher.hash(rows)
        if self._validator:
            for index, row in enumerate(rows):
                if keys[index] and not self._validator.surely_passes(row):
                    keys[index] = b""
        return keys, digests, texts
