"""Which deltas a reader asks for. Sinks, subscribers, commands and the API all use this filter.

Its `when` is a condition in CEL, the Common Expression Language. Null fields are left out of the
rows that CEL sees. So whatever depends on one fails as an absent field does, and CEL's `&&` and
`||` treat that failure as SQL treats null.
"""

import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, get_args

import msgspec

from streams.core.errors import SettingsError, StreamsError, needing_extra
from streams.core.protocol.records import DeltaRecord, Op
from streams.core.rows.paths import lookup

_ROWS = ("before", "after", "key")
_VARIABLES = ("op", "scope", "changed_fields", *_ROWS)
_CHARS_MAX = 4000
_TEXT = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_STEP = r"""\.([A-Za-z_]\w*)\b(?!\s*\()|\["([^"\\]*)"\]|\['([^'\\]*)'\]"""
_PATH = rf"(?<![\w.])(?P<row>{'|'.join(_ROWS)})\b(?P<steps>(?:{_STEP})*)"
_PATHS = re.compile(rf"{_TEXT}|{_PATH}")
_NULL_TESTS = re.compile(
    rf"{_TEXT}|(?:\bnull\s*(?P<left>[=!])=\s*)?{_PATH}(?:\s*(?P<right>[=!])=\s*null\b)?"
)
_UNKNOWN = re.compile(r"Key not found in map|No matching overloads.*null_type")
_decode = msgspec.json.Decoder(float_hook=float).decode


class Change(Protocol):
    """What a filter judges: a delta, or the sum of several."""

    @property
    def op(self) -> str: ...
    @property
    def scope(self) -> str: ...
    @property
    def key(self) -> dict[str, str]: ...
    @property
    def before(self) -> str | None: ...
    @property
    def after(self) -> str | None: ...
    @property
    def changed_fields(self) -> list[str]: ...


class _Trial(NamedTuple):
    op: str
    scope: str
    key: dict[str, str]
    before: str
    after: str
    changed_fields: list[str]


class ConditionFailed(StreamsError):
    """`when` is neither true nor false for a delta. The message holds none of its row's values."""


class Condition:
    """A compiled `when`. Get one from `condition`."""

    def __init__(self, text: str) -> None:
        paths = [(m["row"], _names(m["steps"])) for m in _PATHS.finditer(text) if m["row"]]
        self.fields = list(dict.fromkeys((row, names[0]) for row, names in paths if names))
        """Each of `before`, `after` and `key` with a top-level field that the text names."""
        whole = {row for row, names in paths if not names}
        self._rows = {
            row: None if row in whole else [name for of, name in self.fields if of == row]
            for row, _ in paths
            if row != "key"
        }
        """The fields to hand over of each row that is used; None for all of them."""
        self._others = [n for n in _VARIABLES if n not in self._rows and n in text]
        _check(text)
        text = _NULL_TESTS.sub(_as_presence_test, text)
        self._program = _environment().compile(text, disable_check=True)
        parts = list(_alternatives(text))
        self._alternatives = [
            _environment().compile(part, disable_check=True) for part in parts if len(parts) > 1
        ]

    def holds(self, change: Change) -> bool:
        """Return whether the condition is true of a change, or raise `ConditionFailed`."""
        result = self._evaluate(change, None)
        if type(result) is not bool:  # an empty cell is how a CSV file says null
            result = self._evaluate(change, "")
        if type(result) is not bool:
            raise ConditionFailed(f"`when` cannot judge a {change.op} row: {_explained(result)}")
        return result

    def try_on(self, rows: list[bytes], deltas: Iterable[Change], key: tuple[str, ...]) -> None:
        """Raise if it names a field that none of a feed's rows has, or cannot judge one of them."""
        parsed = [_decode(row) for row in rows]
        for row, field in self.fields:
            known = set(key) if row == "key" else set().union(*parsed)
            if field not in known:
                nearest = get_close_matches(field, known, 1)
                advice = f": did you mean `{nearest[0]}`?" if nearest else ""
                raise SettingsError(
                    f"`when` names `{row}.{field}`, which none of {len(rows):,} rows has{advice}"
                )
        for delta in deltas:
            self.holds(delta)
        for text, fields in zip(map(bytes.decode, rows), parsed, strict=True):
            parts = {name: str(lookup(fields, name)) for name in key}
            self.holds(_Trial("changed", "", parts, text, text, list(fields)))

    def _evaluate(self, change: Change, null: str | None) -> bool | str:
        """Return true, false, or CEL's words for an error that no absent value accounts for."""
        data = {name: getattr(change, name) for name in self._others}
        for name, fields in self._rows.items():
            row = _decode(getattr(change, name) or "{}")
            data[name] = {
                field: value if type(value) is str else _for_cel(value, null)
                for field in fields or row
                if (value := row.get(field)) is not None and value != null
            }
        result = self._program.eval(data=data)
        if type(value := result.value()) is bool:
            return value
        if result.type().name() != "ERROR":
            return "its result is neither true nor false"
        # Of several errors CEL gives the first, so an absent value could hide a real one.
        errors = [value, *(part.eval(data=data).value() for part in self._alternatives)]
        return next((e for e in errors if type(e) is str and not _UNKNOWN.search(e)), False)


condition = lru_cache(maxsize=256)(Condition)


@lru_cache(maxsize=1)
def _environment() -> Any:
    with needing_extra("cel", "`when`"):
        from cel_expr_python import cel
        from cel_expr_python.ext import ext_math, ext_optional, ext_strings

    extensions = [ext_math.ExtMath(), ext_optional.ExtOptional(), ext_strings.ExtStrings()]
    return cel.NewEnv(variables=dict.fromkeys(_VARIABLES, cel.Type.DYN), extensions=extensions)


def _check(text: str) -> None:
    """Refuse wrong syntax and unknown names. CEL's type checker also refuses `double(x) > 10`."""
    if len(text) > _CHARS_MAX:
        raise SettingsError(f"`when` takes up to {_CHARS_MAX:,} characters")
    try:
        _environment().compile(text)
    except RuntimeError as error:
        faults = re.findall(r"ERROR: <input>:-?\d+:(-?\d+): (.*)", str(error)) or [("1", error)]
        for column, fault in faults:
            if "no matching overload" not in (words := str(fault).partition(" (in container")[0]):
                raise SettingsError(
                    f"`when`, at character {column}: {words}. It is CEL, as in "
                    f'after.state == "closed" && double(after.rate) > 10, and it sees '
                    f"{', '.join(_VARIABLES)}"
                ) from None


def _names(steps: str) -> list[str]:
    return ["".join(spellings) for spellings in re.findall(_STEP, steps)]


def _as_presence_test(match: re.Match[str]) -> str:
    """Respell a comparison with null, since CEL is shown no null field."""
    if not (sign := match["left"] or match["right"]):
        return match[0]
    steps = "".join(f"[?{msgspec.json.encode(name).decode()}]" for name in _names(match["steps"]))
    is_there = f"{match['row']}{steps}.hasValue()" if steps else f"(size({match['row']}) > 0)"
    return f"(!{is_there})" if sign == "=" else is_there


def _alternatives(text: str) -> Iterator[str]:
    """Yield the operands of the outermost `||`."""
    depth = start = 0
    for match in re.finditer(rf"{_TEXT}|//.*|\|\||[][(){{}}?]", text):
        depth += (match[0] in "([{") - (match[0] in ")]}")
        if not depth and match[0] == "?":
            return
        if not depth and match[0] == "||":
            yield text[start : match.start()]
            start = match.end()
    yield text[start:]


def _for_cel(value: Any, null: str | None) -> Any:
    if type(value) is dict:
        return {k: _for_cel(v, null) for k, v in value.items() if v is not None and v != null}
    if type(value) is list:
        return [_for_cel(item, null) for item in value]
    if type(value) is int and not -(2**63) <= value < 2**64:
        return float(str(value))
    return value


def _explained(error: str) -> str:
    """Return CEL's words up to where they could quote a value, with advice."""
    words = re.sub(r"^[A-Z_]+: ", "", error)
    if overload := re.match(r"No matching overloads found : (.*)", words):
        return f"there is no {overload[1]}: convert with double(), int() or string()"
    return re.split(r"""[:"'\d]""", words)[0].strip()


class DeltaFilter(msgspec.Struct, frozen=True, kw_only=True):
    """A delta must pass every condition that is set."""

    since: str | None = None
    until: str | None = None
    """Both are `polled_at` times in our own spelling, and both are included."""
    ops: tuple[Op, ...] = ()
    fields: tuple[str, ...] = ()
    """A changed row passes only if one of these changed. New and deleted rows are not judged."""
    when: str | None = None
    """A condition in CEL. One that fails on a delta raises `ConditionFailed`."""
    scope: str | None = None
    key: dict[str, str] = {}
    """Some or all of the key's fields."""

    def __post_init__(self) -> None:
        if not set(self.ops) <= set(get_args(Op)):
            raise SettingsError('`ops` takes "new", "changed" and "deleted"')
        if self.when is not None:
            condition(self.when)  # so that a mistake shows before anything is read

    @property
    def is_set(self) -> bool:
        return self != EVERYTHING

    def passes(self, delta: DeltaRecord) -> bool:
        return self.has_time(delta.polled_at) and self.matches(delta)

    def passing(self, deltas: list[DeltaRecord]) -> list[DeltaRecord]:
        return list(filter(self.passes, deltas)) if self.is_set else deltas

    def matches(self, change: Change) -> bool:
        """Whether a change meets every condition but those on time."""
        return (
            (not self.ops or change.op in self.ops)
            and self.scope in (None, change.scope)
            and (not self.key or self.key.items() <= change.key.items())
            and (not self.fields or self.has_field(change.op, change.changed_fields))
            and (self.when is None or condition(self.when).holds(change))
        )

    def has_time(self, polled_at: str) -> bool:
        return (self.since or "") <= polled_at <= (self.until or polled_at)

    def has_field(self, op: str, changed_fields: list[str]) -> bool:
        """A field has also changed if one inside it has, or if one that holds it was replaced."""
        return op != "changed" or _overlap(self.fields, tuple(changed_fields))


EVERYTHING = DeltaFilter()


@lru_cache(maxsize=1024)
def _overlap(wanted: tuple[str, ...], changed: tuple[str, ...]) -> bool:
    is_inside = not set(wanted).isdisjoint(with_parents(changed))
    return is_inside or not set(changed).isdisjoint(with_parents(wanted))


def with_parents(paths: Iterable[str]) -> Iterator[str]:
    """Yield each dotted path, and each path that leads to it."""
    for path in paths:
        yield path
        while path := path.rpartition(".")[0]:
            yield path
