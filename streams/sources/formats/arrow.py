"""Arrow's columns as the values of rows, with every digit of their decimals and times."""

import datetime
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from streams.core.errors import PollFailed, needing_extra
from streams.core.source_memory import DeclaredType
from streams.sources.formats.blocks import BLOCK_ROWS
from streams.sources.formats.content import Allowance
from streams.sources.formats.items import Items
from streams.sources.formats.values import table_items

with needing_extra("parquet"):
    import pyarrow as pa
    import pyarrow.compute as pc

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_DAYS_IN_400_YEARS = 146_097
_SECONDS_OF_YEARS_1_TO_9999 = range(-62_135_596_800, 253_402_300_800)
_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = (
    *(pa.ListType, pa.LargeListType, pa.FixedSizeListType),
    *(pa.ListViewType, pa.LargeListViewType),
)


def arrow_items(batches: Iterable[Any], allowance: Allowance, *, paged: bool = False) -> Items:
    """Give the rows of some record batches, and note their columns' types for the sinks."""
    return table_items(_tables(batches, allowance), allowance, paged=paged)


def _tables(
    batches: Iterable[Any], allowance: Allowance
) -> Iterator[tuple[Sequence[str], list[list[Any]]]]:
    for batch in batches:
        names = batch.schema.names
        if len(set(names)) < len(names):
            raise PollFailed("two columns have the same name: rename one")
        memory = allowance.reading.memory
        memory.types |= declared_types(batch.schema)
        memory.arrow_schema = batch.schema.remove_metadata().serialize().to_pybytes()
        for start in range(0, batch.num_rows, BLOCK_ROWS):
            yield names, list(map(_column, names, batch.slice(start, BLOCK_ROWS).columns))


def _column(name: str, array: Any) -> list[Any]:
    try:
        return values_of(array)
    except (pa.ArrowNotImplementedError, TypeError, OverflowError) as error:
        raise PollFailed(
            f"the column `{name}` has no JSON form ({error}): export it as text, or leave it out"
        ) from None


def declared_types(schema: Any) -> dict[str, DeclaredType]:
    """Give the type of each column whose values are single ones."""
    types = pa.types
    tests: dict[DeclaredType, Callable[[Any], bool]] = {
        "boolean": types.is_boolean,
        "integer": types.is_integer,
        "decimal": types.is_decimal,
        "float": types.is_floating,
        "text": _TEXTS.__contains__,
        "date": types.is_date,
        "time": types.is_time,
        "timestamp": lambda kind: types.is_timestamp(kind) and not kind.tz,
        "timestamptz": lambda kind: types.is_timestamp(kind) and bool(kind.tz),
    }
    return {
        field.name: name for field in schema for name, fits in tests.items() if fits(field.type)
    }


def values_of(array: Any) -> list[Any]:
    """Give an array's values as a row holds them. Times become ISO 8601 text."""
    kind, types = array.type, pa.types
    if types.is_dictionary(kind):
        if kind.value_type == pa.string_view():  # as Polars has them, and Arrow cannot decode
            return values_of(array.dictionary.cast(pa.large_string()).take(array.indices))
        return values_of(array.dictionary_decode())
    if types.is_run_end_encoded(kind):
        return values_of(pc.run_end_decode(array))
    if types.is_nested(kind) and not types.is_union(kind):
        return _nested(array)
    if kind in _TEXTS:
        return _texts(array)
    if types.is_float32(kind) or types.is_float16(kind):
        return _each(Decimal, array.cast(pa.string()))  # 0.1, rather than 0.10000000149011612
    if types.is_timestamp(kind):
        return _timestamps(array)
    if types.is_date(kind):
        return _each(_date, array.cast(pa.date32()).cast(pa.int32()))
    if types.is_time(kind):
        ticks = array.cast(pa.int32() if types.is_time32(kind) else pa.int64())
        return _each(partial(_clock, _DIGITS[kind.unit]), ticks)
    if types.is_duration(kind):
        return _each(partial(_duration, _DIGITS[kind.unit]), array.cast(pa.int64()))
    if types.is_interval(kind):
        return _each(_interval, array)
    return list(array.to_pylist())


def _each(convert: Callable[[Any], Any], array: Any) -> list[Any]:
    return [None if value is None else convert(value) for value in array.to_pylist()]


def _texts(array: Any) -> list[Any]:
    try:
        return list(array.to_pylist())
    except UnicodeDecodeError:  # such text is to fail in its own row
        binary = array.cast(pa.large_binary())
        return _each(lambda text: text.decode("utf-8", "surrogateescape"), binary)


def _nested(array: Any) -> list[Any]:
    kind, values = array.type, list[Any]()
    if pa.types.is_map(kind):
        if kind.key_type in _BINARIES or pa.types.is_fixed_size_binary(kind.key_type):
            raise TypeError("the keys of its map are binary")
        pairs = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        names, items = map(values_of, pairs.flatten().flatten())
        members = zip(map(str, names), items, strict=True)
        values = [dict(islice(members, size or 0)) for size in pairs.value_lengths().to_pylist()]
    elif isinstance(kind, _LISTS):
        flat = iter(values_of(array.flatten()))
        values = [list(islice(flat, size or 0)) for size in array.value_lengths().to_pylist()]
    else:
        fields = dict(zip(kind.names, map(values_of, array.flatten()), strict=True))
        values = [{name: fields[name][at] for name in fields} for at in range(len(array))]
    valid = array.is_valid().to_pylist()
    return [value if is_valid else None for value, is_valid in zip(values, valid, strict=True)]


def _timestamps(array: Any) -> list[Any]:
    digits, zone = _DIGITS[array.type.unit], "Z" if array.type.tz else ""
    ticks = array.cast(pa.int64())
    ends = (end or 0 for end in pc.min_max(ticks).as_py().values())
    if not all(end // 10**digits in _SECONDS_OF_YEARS_1_TO_9999 for end in ends):
        return _each(partial(_timestamp, digits, zone), ticks)
    texts = pc.replace_substring(ticks.cast(pa.timestamp(array.type.unit)).cast("string"), " ", "T")
    if digits:
        texts = pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")
    return list(pc.binary_join_element_wise(texts, zone, "").to_pylist())


@lru_cache(maxsize=1 << 14)
def _date(days: int) -> str:
    """Write a date of any year, though Python's own end at 9999."""
    cycles, days = divmod(days, _DAYS_IN_400_YEARS)
    date = datetime.date(1970, 1, 1) + datetime.timedelta(days)
    return f"{date.year + 400 * cycles:04}-{date:%m-%d}"


def _fraction(digits: int, ticks: int) -> str:
    return f".{ticks % 10**digits:0{digits}}".rstrip("0").rstrip(".")


def _clock(digits: int, ticks: int) -> str:
    seconds = ticks // 10**digits
    return (
        f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{_fraction(digits, ticks)}"
    )


def _timestamp(digits: int, zone: str, ticks: int) -> str:
    days, ticks = divmod(ticks, 86_400 * 10**digits)
    return f"{_date(days)}T{_clock(digits, ticks)}{zone}"


def _seconds(digits: int, ticks: int) -> str:
    return f"{abs(ticks) // 10**digits}{_fraction(digits, abs(ticks))}S"


def _duration(digits: int, ticks: int) -> str:
    return f"{'-' if ticks < 0 else ''}PT{_seconds(digits, ticks)}"


def _interval(parts: tuple[int, int, int]) -> str:
    months, days, nanoseconds = parts
    if not (months or days):
        return _duration(9, nanoseconds)
    time = f"T{'-' if nanoseconds < 0 else ''}{_seconds(9, nanoseconds)}" if nanoseconds else ""
    return f"P{f'{months}M' if months else ''}{f'{days}D' if days else ''}{time}"
