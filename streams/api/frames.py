"""JSON rows as an Arrow table: the inverse of how a frame or a Parquet file is read."""

from base64 import b64decode
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import accumulate, chain
from typing import Any

from streams.core.errors import needing_extra
from streams.core.rows.canonical import encode_exact
from streams.core.source_memory import DeclaredType, SourceMemory

with needing_extra("frames", "a frame"):
    import pyarrow as pa

Row = dict[str, Any]
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MISFITS = (pa.ArrowException, ArithmeticError, AttributeError, TypeError, ValueError)
_DECIMAL_DIGITS_MAX = 38
_ANY_DECIMAL = object()
_DECLARED: dict[DeclaredType, Any] = {
    "boolean": pa.bool_(),
    "integer": pa.int64(),
    "decimal": _ANY_DECIMAL,
    "float": pa.float64(),
    "text": pa.large_string(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
}


def table(rows: Sequence[Row], sources: Sequence[SourceMemory]) -> Any:
    """Make a table with a column for each field of the rows, in its source's type if known."""
    return pa.table(_columns(rows, sources))


def change_table(
    rows: Sequence[Row],
    befores: Sequence[Row | None],
    ops: Sequence[str],
    changed_fields: Sequence[list[str]],
    sources: Sequence[SourceMemory],
) -> Any:
    """Make a table of changes. A field has one type, in its column and in `_before`."""
    columns = _columns([*rows, *(before or {} for before in befores)], sources)
    earlier = [column.slice(len(rows)) for column in columns.values()]
    absent = pa.array([before is None for before in befores], pa.bool_())
    ours = {
        "_op": pa.array(ops, pa.string()),
        "_changed_fields": pa.array(changed_fields, pa.list_(pa.string())),
        "_before": pa.StructArray.from_arrays(earlier, list(columns), mask=absent)
        if columns
        else pa.nulls(len(rows)),
    }
    own = {_unlike(name, ours, columns): column[: len(rows)] for name, column in columns.items()}
    return pa.table(own | ours)


def _unlike(name: str, ours: Mapping[str, Any], others: Mapping[str, Any]) -> str:
    """Add underscores to a row's own field that has the name of one of our columns."""
    if name in ours:
        while name in ours or name in others:
            name = f"_{name}"
    return name


def _columns(rows: Sequence[Row], sources: Sequence[SourceMemory]) -> dict[str, Any]:
    """Each column has the first declared type that holds its values, or else one they suggest."""
    declared, present = list(map(_declared, sources)), dict.fromkeys(chain.from_iterable(rows))
    names = [
        name for name in dict.fromkeys(chain(*declared, present)) if name in present or not rows
    ]
    return {
        name: _fitted([row.get(name) for row in rows], (d[name] for d in declared if name in d))
        for name in names
    }


def _declared(source: SourceMemory) -> dict[str, Any]:
    if source.arrow_schema:
        schema = pa.ipc.read_schema(pa.py_buffer(source.arrow_schema))
        return {field.name: field.type for field in schema}
    return {name: _DECLARED[kind] for name, kind in source.types.items()}


def _fitted(values: list[Any], kinds: Iterable[Any]) -> Any:
    for kind in kinds:
        with suppress(*_MISFITS):
            return _column(values, _decimal_type(values) if kind is _ANY_DECIMAL else kind)
    return _column(values, _suggested(values), as_text=True)


def _suggested(values: list[Any]) -> Any:
    """Choose a type that loses no digit. Values of several kinds become text."""
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if kinds == {bool}:
        return pa.bool_()
    if kinds == {list}:
        return pa.large_list(_suggested(list(chain.from_iterable(present))))
    if kinds == {dict} and (names := dict.fromkeys(chain.from_iterable(present))):
        return pa.struct([(n, _suggested([value.get(n) for value in present])) for n in names])
    if kinds and kinds <= {int, Decimal}:
        return _number_type(present, whole=kinds == {int})
    return pa.large_string()


def _number_type(numbers: list[Any], *, whole: bool) -> Any:
    if whole and min(numbers) >= -(2**63) and max(numbers) < 2**63:
        return pa.int64()
    return pa.float64() if not whole and all(map(_is_float, numbers)) else _decimal_type(numbers)


def _decimal_type(numbers: list[Any]) -> Any:
    exact = {Decimal(0), *(Decimal(number) for number in numbers if number is not None)}
    scale = max(0, *(-int(number.as_tuple().exponent) for number in exact))
    digits = scale + max(0, *(number.adjusted() + 1 for number in exact))
    fits = digits <= _DECIMAL_DIGITS_MAX
    return pa.decimal128(_DECIMAL_DIGITS_MAX, scale) if fits else pa.large_string()


def _column(values: list[Any], kind: Any, *, as_text: bool = False) -> Any:
    """Make an array of this type, or raise. With `as_text`, any value fits a text, as JSON."""
    types = pa.types
    if types.is_dictionary(kind):
        return _column(values, kind.value_type).dictionary_encode()
    if types.is_nested(kind):
        return _nested(values, kind, as_text)
    if types.is_timestamp(kind) or types.is_date(kind):
        return pa.array(values, pa.string()).cast(kind)
    if types.is_time(kind):
        moments = _column(_each("1970-01-01T{}".format, values), pa.timestamp("ns"))
        return moments.cast(kind)
    if types.is_duration(kind):
        seconds = _each(lambda text: Decimal(text.replace("PT", "").removesuffix("S")), values)
        return pa.array(_each(lambda count: int(count * _TICKS[kind.unit]), seconds), kind)
    if types.is_floating(kind):
        return _floats(values, kind)
    if types.is_integer(kind):
        return pa.array(_each(_integer, values), kind)
    if "binary" in str(kind):
        return pa.array(_each(lambda text: b64decode(text, validate=True), values), kind)
    if as_text and types.is_large_string(kind):
        values = _each(lambda v: v if type(v) is str else encode_exact(v).decode(), values)
    return pa.array(values, kind)


def _nested(values: list[Any], kind: Any, as_text: bool) -> Any:
    mask = pa.array([value is None for value in values], pa.bool_())
    present = [value for value in values if value is not None]
    is_list = not (pa.types.is_struct(kind) or pa.types.is_map(kind))
    if set(map(type, present)) - {list if is_list else dict}:
        raise TypeError(f"a value is no {kind}")
    if pa.types.is_struct(kind):
        names = [field.name for field in kind]
        if not set(names).issuperset(chain.from_iterable(present)):
            raise TypeError(f"a value has fields that {kind} lacks")
        members = [
            _column([(v or {}).get(field.name) for v in values], field.type, as_text=as_text)
            for field in kind
        ]
        return pa.StructArray.from_arrays(members, names, mask=mask)
    offsets = list(accumulate((len(value or ()) for value in values), initial=0))
    if is_list:
        items = _column(list(chain.from_iterable(present)), kind.value_type, as_text=as_text)
        return pa.LargeListArray.from_arrays(offsets, items, mask=mask)
    keys = pa.array(chain.from_iterable(present), pa.string()).cast(kind.key_type)
    items = _column([item for value in present for item in value.values()], kind.item_type)
    return pa.MapArray.from_arrays(offsets, keys, items, mask=mask)


def _floats(values: list[Any], kind: Any) -> Any:
    if not all(_is_float(value) for value in values if value is not None):
        raise TypeError("a value is no float")
    floats = pa.array(_each(float, values), pa.float64())
    narrow = floats.cast(kind)
    if kind != floats.type and narrow.cast("string") != floats.cast("string"):
        raise TypeError(f"a value has more digits than a {kind}")
    return narrow


def _is_float(value: Any) -> bool:
    """Whether a float gives this value back with every digit."""
    if type(value) in (int, Decimal):
        return bool(Decimal(repr(float(value))) == value)
    return value in ("NaN", "Infinity", "-Infinity")


def _integer(value: Any) -> int:
    if type(value) not in (int, Decimal) or value != int(value):
        raise TypeError(f"{value!r} is no integer")
    return int(value)


def _each(convert: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    return [None if value is None else convert(value) for value in values]
