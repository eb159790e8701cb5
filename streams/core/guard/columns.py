"""Which fields a scope's rows have, with what type, and how that changes from poll to poll."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal

import msgspec

from streams.core.errors import BadRow
from streams.core.rows.amounts import read_amount
from streams.core.rows.instants import read_instant
from streams.core.rows.paths import EACH, listed
from streams.core.rows.policy import Policy

COLUMNS_MAX = 4096
ROWS_MIN = 10
"""A column is lost or retyped only if more rows than this had a value."""
EMPTY, NULL_TEXT = "empty", "NULL as text"
_NULL_TEXTS = {
    *("NULL", "null", "Null", "(null)", "\\N", "None", "nil", "undefined", "NaN", "nan", "NaT"),
    *("<NA>", "NA", "N/A", "n/a", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!"),
}
"""What databases, languages and spreadsheets write where they have no value."""
_COMMON = 0.25
"""A column that a sample shows in this share of the rows may be in more than half of them."""
_NOTICEABLE = 8
"""An earlier sample would not have missed a column that so many sampled rows have."""
_TYPES = {bool: "boolean", dict: "object", list: "list"}
_NO_VALUES: tuple[object, ...] = (None, [], {})
_Choice = Literal["accept", "hold"]


class ColumnSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[columns]` table of a feed file."""

    added: _Choice = "accept"
    lost: _Choice = "hold"
    retyped: _Choice = "hold"


class Column(msgspec.Struct, array_like=True):
    """What a scope remembers of one field."""

    type: str
    """The commonest among its values."""
    share: float
    """Of the rows that had a value when it was last seen."""
    first_seen: str
    last_seen: str
    """Empty if a person has approved the field, and no published poll has had it yet."""
    gone: bool = False


class ColumnChanges(msgspec.Struct, kw_only=True):
    """How one poll's columns differ from the known ones. It names fields, and holds no value."""

    added: list[str] = []
    lost: list[str] = []
    retyped: dict[str, tuple[str, str]] = {}
    """The old type and the new."""

    def __bool__(self) -> bool:
        return bool(self.added or self.lost or self.retyped)

    def without(self, ignored: Collection[str]) -> "ColumnChanges":
        return self._only(lambda path: not is_under(path, ignored))

    def outermost(self) -> "ColumnChanges":
        """Tell of a field, and not also of all that it holds."""
        return self._only(set(outermost([*self.added, *self.lost, *self.retyped])).__contains__)

    def _only(self, is_kept: Callable[[str], bool]) -> "ColumnChanges":
        return ColumnChanges(
            added=list(filter(is_kept, self.added)),
            lost=list(filter(is_kept, self.lost)),
            retyped={path: types for path, types in self.retyped.items() if is_kept(path)},
        )

    def __str__(self) -> str:
        events = [f"`{name}` was added" for name in self.added]
        events += [f"`{name}` was lost" for name in self.lost]
        events += [f"`{name}` went from {a} to {b}" for name, (a, b) in self.retyped.items()]
        return listed(events)


def _type_of(value: object) -> str:
    if type(value) is str:
        return NULL_TEXT if value in _NULL_TEXTS else "text" if value.strip() else EMPTY
    return EMPTY if not value and value in _NO_VALUES else _TYPES.get(type(value), "number")


class Profile:
    """Counts, for each field's path, the rows that have a value of each type there."""

    def __init__(self, policy: Policy) -> None:
        self.rows = 0.0
        self.parsed = 0
        self.types: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.is_exact = True
        self._policy = policy
        self._declared = {*policy.numbers, *policy.timestamps}

    def add(self, rows: list[dict[str, Any]], weight: float = 1) -> None:
        """Count parsed rows, each of which stands for `weight` rows."""
        self.rows += len(rows) * weight
        self.parsed += len(rows)
        self.is_exact = self.is_exact and weight == 1
        self._add_objects("", dict(enumerate(rows)).items(), weight, repeats=False)

    def filled(self, path: str) -> float:
        """Count the rows that have a value at `path`."""
        types = self.types.get(path)
        return min(types.total() - types.get(EMPTY, 0), self.rows) if types else 0

    def usual_type(self, path: str) -> str:
        ranked = self.types[path].most_common() if path in self.types else []
        return next((name for name, _ in ranked if name != EMPTY), EMPTY)

    def is_cleared(self, path: str) -> bool:
        """Say whether rows have this field, and none has a value there."""
        return path in self.types and self.types[path].keys() <= {EMPTY, NULL_TEXT}

    def has(self, path: str, type_name: str | None) -> bool:
        """Say whether some row has a value of this type. Any value will do for no real type."""
        if type_name in (None, EMPTY, NULL_TEXT):
            return bool(self.filled(path))
        return type_name in self.types.get(path, ())

    def _add_objects(
        self, prefix: str, objects: Iterable[tuple[int, Any]], weight: float, *, repeats: bool
    ) -> None:
        """Each object comes with its row's number. With `repeats`, a row may have several."""
        by_name: defaultdict[str, list[tuple[int, Any]]] = defaultdict(list)
        for row, fields in objects:
            for name, value in fields.items():
                by_name[name].append((row, value))
        for name, values in by_name.items():
            self._add_values(prefix + name, values, weight, repeats=repeats)

    def _add_values(
        self, path: str, values: list[tuple[int, Any]], weight: float, *, repeats: bool
    ) -> None:
        if len(self.types) >= COLUMNS_MAX and path not in self.types:
            return
        names = [_type_of(value) for _, value in values]
        if path in self._declared:
            pairs, texts = zip(names, values, strict=True), ("text", NULL_TEXT)
            names = [self._read(path, v) if name in texts else name for name, (_, v) in pairs]
        if repeats:
            names = [name for _, name in set(zip((row for row, _ in values), names, strict=True))]
        counts, met = self.types[path], dict.fromkeys(names)
        for name in met:
            counts[name] = counts.get(name, 0) + round(names.count(name) * weight)
        if "object" in met:
            objects = (pair for pair in values if type(pair[1]) is dict)
            self._add_objects(f"{path}.", objects, weight, repeats=repeats)
        if "list" in met:
            items = [(row, item) for row, value in values if type(value) is list for item in value]
            self._add_values(f"{path}.{EACH}", items, weight, repeats=True)

    def _read(self, path: str, text: str) -> str:
        """Give the type of a text that the policy declares to be a number or a time."""
        policy = self._policy
        try:
            if path in policy.numbers:
                return "number" if read_amount(text, policy.decimal) else "text"
            return "time" if read_instant(text, policy.date_order) else "text"
        except BadRow:
            return "text"


def is_under(path: str, parents: Iterable[str]) -> bool:
    return any(f"{path}.".startswith(f"{parent}.") for parent in parents)


def is_compared(path: str, policy: Policy) -> bool:
    return is_under(path, policy.only) if policy.only else not is_under(path, policy.ignore)


def outermost(paths: Iterable[str]) -> list[str]:
    """Leave out each path that lies within another."""
    given = dict.fromkeys(paths)
    return [
        path
        for path in given
        if not any(path[:at] in given for at, mark in enumerate(path) if mark == ".")
    ]


def expected_types(
    known: Mapping[str, Column], settings: ColumnSettings, policy: Policy
) -> dict[str, str | None]:
    """Give the columns that some row of a sound snapshot shows: with this type, or with any."""
    if settings.lost == settings.retyped == "accept":
        return {}
    return {
        path: column.type if settings.retyped == "hold" else None
        for path, column in known.items()
        if column.share > _COMMON and not column.gone and is_compared(path, policy)
    }


def exact_changes(
    suspects: Iterable[str], known: Profile, rows: int, now: Profile
) -> ColumnChanges:
    """Find the suspects that are lost or retyped, among so many known `rows`."""
    least, lost, retyped = max(rows / 2, ROWS_MIN), [], {}
    for path in suspects:
        was = known.usual_type(path)
        if not now.filled(path):
            lost += [path] if known.filled(path) > least else []
        elif not now.has(path, was) and known.types[path][was] > least:
            retyped[path] = was, now.usual_type(path)
    return ColumnChanges(lost=lost, retyped=retyped).outermost()


def remember(
    known: dict[str, Column], now: Profile, at: str, *, is_whole: bool, was_exact: bool
) -> ColumnChanges:
    """Take an accepted poll's columns into `known`, and say how they changed.

    Only a poll that `is_whole`, with all the scope's rows, shows that a column is lost. Unless the
    earlier polls were counted exactly, a rare column may have been there unseen.
    """
    added, lost, retyped = [], [], {}
    for path, column in known.items() if is_whole and now.rows else ():
        is_absent = path not in now.types and (now.is_exact or column.share > _COMMON)
        was_usual = column.share > 0.5 and not column.gone
        if was_usual and not now.filled(path) and (is_absent or now.rows > ROWS_MIN):
            lost.append(path)
        elif was_usual and now.filled(path) and not now.has(path, column.type):
            retyped[path] = column.type, now.usual_type(path)
        column.gone = column.gone or is_absent
    for path, types in now.types.items():
        share, usual, last = now.filled(path) / now.rows, now.usual_type(path), known.get(path)
        is_back = last is not None and last.gone and last.share > 0.5
        is_new = last is None or not last.last_seen
        if is_back or (
            is_new and (was_exact or types.total() * now.parsed >= _NOTICEABLE * now.rows)
        ):
            added.append(path)
        if last and (usual == EMPTY or not is_whole):
            usual = usual if last.type == EMPTY else last.type
            share = share if is_whole else max(share, last.share)
        known[path] = Column(usual, round(share, 3), last.first_seen if last else at, at)
    for path in sorted(known, key=lambda path: known[path].last_seen)[:-COLUMNS_MAX]:
        del known[path]
    return ColumnChanges(added=added, lost=lost, retyped=retyped).outermost()
