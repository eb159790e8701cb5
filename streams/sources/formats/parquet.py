"""Parquet, with every digit of its decimals and times."""

import datetime
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any

from streams.core.errors import PollFailed
from streams.feed.tables import needing_extra
from streams.sources.formats.blocks import BLOCK_ROWS
from streams.sources.formats.items import Items, PageEnd
from streams.sources.formats.source_file import SourceFile
from streams.sources.formats.values import as_items

with needing_extra("parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

_IN_MEMORY_BYTES = 8 << 20
_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_DAYS_IN_400_YEARS = 146_097
# A row's position, which pandas may save. It changes whenever a row above it comes or goes.
_ROW_NUMBER = re.compile(r"__index_level_\d+__")
_Convert = Callable[[Any], Any]


def read_parquet(file: SourceFile) -> Items:
    items = as_items(_rows(file), file.content.allowance, paged=False, spell_nan=True)
    yield from (item for item in items if not isinstance(item, PageEnd))


def _rows(file: SourceFile) -> Iterator[dict[str, Any]]:
    with SpooledTemporaryFile(_IN_MEMORY_BYTES) as whole:
        for chunk in file.content.chunks():
            whole.write(chunk)
        try:
            # In nanoseconds, the old INT96 times would wrap around outside 1677 to 2262.
            table = pq.ParquetFile(
                whole, page_checksum_verification=True, coerce_int96_timestamp_unit="us"
            )
            labels = table.schema_arrow.names
            if file.columns.missing(labels, nested=True):
                raise file.columns.lack(labels, nested=True)
            names = file.columns.names(labels, file.spellings)
            kept = [at for at, name in enumerate(names) if not _ROW_NUMBER.fullmatch(name)]
            kept = sorted({*kept, *file.columns.key_places(names)})
            names, count = [names[at] for at in kept], 0
            for batch in table.iter_batches(BLOCK_ROWS, use_threads=False):
                batch.validate()
                count += batch.num_rows
                for values in zip(*(_values(batch.column(at)) for at in kept), strict=True):
                    yield dict(zip(names, values, strict=True))
            if count != table.metadata.num_rows:
                raise ValueError(f"it has {count:,} of its {table.metadata.num_rows:,} rows")
        except (pa.ArrowException, OSError, ValueError) as error:
            raise PollFailed(f"it is cut short, damaged or no Parquet file: {error}") from None


def _values(column: Any) -> list[Any]:
    plain, convert = _reading(column.type)
    return _each(convert, column.cast(plain).to_pylist())


def _reading(kind: Any) -> tuple[Any, _Convert | None]:
    """Give a type that Python reads without loss, and what turns its values into a row's."""
    types = pa.types
    if types.is_dictionary(kind):
        return _reading(kind.value_type)
    if types.is_string(kind) or types.is_large_string(kind):
        # So that text which is not UTF-8 fails in its own row.
        return pa.large_binary(), lambda text: text.decode("utf-8", "surrogateescape")
    if types.is_float32(kind) or types.is_float16(kind):
        return pa.string(), Decimal  # 0.1, rather than 0.10000000149011612
    if types.is_timestamp(kind):
        return pa.int64(), partial(_timestamp, _DIGITS[kind.unit], "Z" if kind.tz else "")
    if types.is_date32(kind):
        return pa.int32(), _date
    if types.is_time(kind):
        plain = pa.int32() if types.is_time32(kind) else pa.int64()
        return plain, partial(_clock, _DIGITS[kind.unit])
    if types.is_duration(kind):
        return pa.int64(), partial(_duration, _DIGITS[kind.unit])
    if types.is_map(kind):
        (key, name), (item, value) = _reading(kind.key_type), _reading(kind.item_type)
        return pa.map_(key, item), lambda pairs: {
            str(_one(name, left)): _one(value, right) for left, right in pairs
        }
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        item, convert = _reading(kind.value_type)
        return pa.large_list(item), partial(_each, convert)
    if types.is_struct(kind):
        fields = {field.name: _reading(field.type) for field in kind}
        return pa.struct([(name, plain) for name, (plain, _) in fields.items()]), lambda row: {
            name: _one(fields[name][1], value) for name, value in row.items()
        }
    return kind, None


def _one(convert: _Convert | None, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)


def _each(convert: _Convert | None, values: list[Any]) -> list[Any]:
    return [_one(convert, value) for value in values] if convert else values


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


def _duration(digits: int, ticks: int) -> str:
    size = abs(ticks)
    return f"{'-' if ticks < 0 else ''}PT{size // 10**digits}{_fraction(digits, size)}S"
