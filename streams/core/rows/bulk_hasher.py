"""Keys, fingerprints and changed fields for a block of rows at once.

A struct with the rows' field names is decoded and encoded about twice as fast as a dict, and is
worked on a column at a time. Whatever is at all unusual is left to `parse` and `CompiledPolicy`,
whose results these must equal.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from itertools import compress, count, repeat
from operator import attrgetter, ne
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET
from msgspec.structs import astuple

from streams.core.errors import BadRow
from streams.core.rows import canonical
from streams.core.rows.keys import KeyReader
from streams.core.rows.paths import locate, project
from streams.core.rows.policy import CHANGED_FIELDS_CHARS_MAX, CompiledPolicy, changed_fields

_NAMES_MAX = 512
_WIDENINGS_MAX = 32
_CACHED_ROWS = 350
"""The columns of this many rows stay in the processor's cache."""
_FEW_ROWS = 32
"""A block with an unusual row is tried again in parts of this size."""
# It sorts the names in nested objects, and leaves a struct's own in the order that we gave them.
_encode = msgspec.json.Encoder(order="deterministic").encode
_decode_dicts = canonical.block_decoder(dict[str, Any])


class Hashed(NamedTuple):
    """Some rows' keys and fingerprints. A row that has none has empty bytes for it."""

    keys: list[bytes]
    fingerprints: list[bytes]


@lru_cache(maxsize=256)
def _struct_for(
    names: tuple[str, ...],
) -> tuple[dict[str, str], Callable[[list[bytes]], list[Any]]]:
    """Each name's attribute in a struct, and the struct's decoder."""
    attributes = {name: f"field_{number}" for number, name in enumerate(names)}
    struct = msgspec.defstruct(
        "Shape",
        [(attribute, Any, UNSET) for attribute in attributes.values()],
        rename={attribute: name for name, attribute in attributes.items()},
        forbid_unknown_fields=True,
        gc=False,
    )
    return attributes, canonical.block_decoder(struct)


class _Shape:
    """A struct for rows that have no other names than these, and the policy on its columns."""

    def __init__(self, names: list[str], comparer: CompiledPolicy) -> None:
        self._comparer = comparer
        self.attributes, self.decode = _struct_for(tuple(names))

    def column(self, views: list[Any], name: str) -> list[Any]:
        if name not in self.attributes:
            return [UNSET] * len(views)
        return list(map(attrgetter(self.attributes[name]), views))

    def as_dict(self, view: Any) -> dict[str, Any]:
        pairs = zip(self.attributes, astuple(view), strict=True)
        return {name: value for name, value in pairs if value is not UNSET}

    def apply_policy(self, views: list[Any]) -> list[Any]:
        """Do to each row what `CompiledPolicy.view` does."""
        policy = self._comparer.policy
        for name in self.attributes:
            if name in policy.ignore:
                self._assign(views, name, repeat(UNSET))
            elif policy.only and name not in policy.only:
                self._assign(views, name, self._projected(views, name))
        for path in policy.ignore:
            self._drop_inside(views, path)
        for path, rewrite in self._comparer.rewrites:
            if path in self.attributes:
                self._assign(views, path, self._rewritten(self.column(views, path), rewrite))
            values, rest = self._inside(views, path)
            for value in values:
                for container, index in locate(value, rest):
                    container[index] = rewrite(container[index])
        return views

    def _rewritten(self, column: list[Any], rewrite: Callable[[Any], Any]) -> Iterable[Any]:
        """Rewrite each distinct text once. A rewrite changes only texts and lists."""
        if (kinds := set(map(type, column))) != {str}:
            return column if kinds.isdisjoint((str, list)) else map(rewrite, column)
        return map(self._comparer.rewritten(set(column), rewrite).__getitem__, column)

    def _assign(self, views: list[Any], name: str, values: Iterable[Any]) -> None:
        deque(map(setattr, views, repeat(self.attributes[name]), values), maxlen=0)

    def _inside(self, views: list[Any], path: str) -> tuple[list[Any], str]:
        """The values that a dotted path leads into, and the rest of the path."""
        name, dot, rest = path.partition(".")
        return self.column(views, name) if dot and name in self.attributes else [], rest

    def _drop_inside(self, views: list[Any], path: str) -> None:
        values, rest = self._inside(views, path)
        if "." not in rest and set(map(type, values)) == {dict}:
            deque(map(dict.pop, values, repeat(rest), repeat(None)), maxlen=0)
            return
        for value in values:
            for container, index in reversed(locate(value, rest)):
                del container[index]

    def _projected(self, views: list[Any], name: str) -> Iterable[Any]:
        """What `only` keeps of a field that it does not name whole."""
        only, lead = self._comparer.policy.only, f"{name}."
        if not (inner := [path.removeprefix(lead) for path in only if path.startswith(lead)]):
            return repeat(UNSET)
        parts = map(project, self.column(views, name), repeat(inner))
        return [UNSET if part == {} else part for part in parts]


class BulkHasher:
    """Learns the field names of one poll's rows as it meets them. No result depends on that."""

    def __init__(self, comparer: CompiledPolicy, scope: str, key_fields: Sequence[str]) -> None:
        self._comparer = comparer
        self._key_fields = key_fields
        self._key_reader = KeyReader(scope, key_fields)
        self._key_is_nested = any("." in name for name in key_fields)
        paths = (*comparer.policy.ignore, *comparer.policy.only, *dict(comparer.rewrites))
        self._dotted = [path for path in paths if "." in path]
        self._shape: _Shape | None = None
        self._widenings_left = _WIDENINGS_MAX

    def hash(self, rows: list[bytes]) -> Hashed:
        return _in_parts(self._hashed, rows, _CACHED_ROWS)

    def _hashed(self, rows: list[bytes]) -> Hashed:
        if self._shape is None:
            self._widen(rows[:1])
        hashed = self._together(rows)
        if hashed is None and self._widen(rows):
            hashed = self._together(rows)
        if hashed is None and not self._widenings_left:
            hashed = self._as_dicts(rows)
        if hashed is None:
            return _in_parts(
                lambda few: self._as_dicts(few) or self._one_by_one(few), rows, _FEW_ROWS
            )
        return hashed

    def changed_fields(self, befores: list[bytes], afters: list[bytes]) -> list[list[str]]:
        """The paths at which each pair of rows differs. Every row must be one that parses."""
        parts = (slice(at, at + _CACHED_ROWS) for at in range(0, len(afters), _CACHED_ROWS))
        return [paths for part in parts for paths in self._changed(befores[part], afters[part])]

    def _changed(self, befores: list[bytes], afters: list[bytes]) -> list[list[str]]:
        if self._shape is None:
            self._widen(afters[:1])
        changed = self._compared(befores, afters)
        if changed is None and self._widen(befores + afters):
            changed = self._compared(befores, afters)
        if changed is None:
            view_of = self._comparer.view_of
            changed = list(map(changed_fields, map(view_of, befores), map(view_of, afters)))
        return changed

    def _together(self, rows: list[bytes]) -> Hashed | None:
        if (shape := self._shape) is None:
            return None
        try:
            views = shape.decode(rows)
            if self._key_is_nested:
                keys = self._key_reader.keys(rows)
            else:
                keys = self._key_reader.join([shape.column(views, n) for n in self._key_fields])
            texts = canonical.encode_all(shape.apply_policy(views), _encode, shape.as_dict)
        except BadRow:
            return None
        return Hashed(keys, [sha256(text).digest() for text in texts])

    def _as_dicts(self, rows: list[bytes]) -> Hashed | None:
        """For rows with more names than a struct should have, or with stranger ones."""
        try:
            fields = _decode_dicts(rows)
            keys = self._key_reader.of_fields(fields)
            texts = canonical.encode_all(list(map(self._comparer.view, fields)))
        except BadRow:
            return None
        return Hashed(keys, [sha256(text).digest() for text in texts])

    def _one_by_one(self, rows: list[bytes]) -> Hashed:
        return Hashed(self._key_reader.keys(rows), list(map(self._fingerprint, rows)))

    def _fingerprint(self, row: bytes) -> bytes:
        try:
            return self._comparer.fingerprint(self._comparer.view(canonical.parse(row)))
        except BadRow:
            return b""

    def _compared(self, befores: list[bytes], afters: list[bytes]) -> list[list[str]] | None:
        if (shape := self._shape) is None:
            return None
        try:
            earlier, later = (shape.apply_policy(shape.decode(rows)) for rows in (befores, afters))
        except BadRow:
            return None
        changed: list[list[str]] = [[] for _ in afters]
        nested = set()
        for name in shape.attributes:
            olds, news = shape.column(earlier, name), shape.column(later, name)
            for index in _differing(olds, news):
                changed[index].append(name)
                if type(news[index]) in (dict, list):
                    nested.add(index)
        for index in nested:
            changed[index] = changed_fields(
                shape.as_dict(earlier[index]), shape.as_dict(later[index])
            )
        return changed

    def _widen(self, rows: list[bytes]) -> bool:
        """Make a shape with these rows' names too, if they have new ones and a struct can."""
        if not self._widenings_left:
            return False
        known = set(self._shape.attributes if self._shape else ())
        names = set(known)
        for row in rows:
            with suppress(BadRow):
                names.update(canonical.parse(row))
        if names == known:
            return False
        # Whether a name that holds dots wins over a path depends on which rows have it.
        ambiguous = any(
            "." in name
            and (path.startswith(f"{name}.") or (path == name and path.split(".")[0] in names))
            for path in self._dotted
            for name in names
        )
        too_many = len(names) > _NAMES_MAX or len(" ".join(names)) >= CHANGED_FIELDS_CHARS_MAX
        if not (too_many or ambiguous):
            with suppress(ValueError):  # a name with a quote, a backslash or a control character
                self._shape = _Shape(sorted(names), self._comparer)
                self._widenings_left -= 1
                return True
        self._widenings_left = 0
        return False


def _in_parts(work: Callable[[list[bytes]], Hashed], rows: list[bytes], size: int) -> Hashed:
    hashed = Hashed([], [])
    for start in range(0, len(rows), size):
        keys, fingerprints = work(rows[start : start + size])
        hashed.keys.extend(keys)
        hashed.fingerprints.extend(fingerprints)
    return hashed


def _differing(olds: list[Any], news: list[Any]) -> Iterable[int]:
    """The indexes at which two columns differ as JSON. `==` would take `true` for 1."""
    if news and type(news[0]) is str and set(map(type, news)) == {str}:  # no copy of a long text
        return compress(count(), map(ne, olds, news)) if olds != news else ()
    try:
        if _encode(olds) == _encode(news):
            return ()
        texts = [canonical.encode_all(column) for column in (olds, news)]
    except TypeError:  # some row lacks the field
        if olds.count(UNSET) == news.count(UNSET) == len(olds):
            return ()
        texts = [list(map(_text, column)) for column in (olds, news)]
    return compress(count(), map(ne, *texts))


def _text(value: Any) -> bytes:
    return b"" if value is UNSET else canonical.encode(value)
