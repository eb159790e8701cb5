"""Parquet: which columns are read, and the types that Arrow leaves unconverted."""

import re
import struct
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import Any

from streams.core.errors import PollFailed, needing_extra
from streams.sources.formats.arrow import arrow_items
from streams.sources.formats.blocks import BLOCK_ROWS
from streams.sources.formats.content import SourceFile
from streams.sources.formats.items import Items, PageEnd

with needing_extra("parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

_IN_MEMORY_BYTES = 8 << 20
# A row's position, which pandas may save. It changes whenever a row above it comes or goes.
_ROW_NUMBER = re.compile(r"__index_level_\d+__")


def read_parquet(file: SourceFile) -> Items:
    items = arrow_items(_batches(file), file.content.allowance)
    yield from (item for item in items if not isinstance(item, PageEnd))


def _batches(file: SourceFile) -> Iterator[Any]:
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
            intervals, count = _interval_columns(table, file), 0
            for batch in table.iter_batches(BLOCK_ROWS, use_threads=False):
                batch.validate()
                count += batch.num_rows
                columns = [
                    _as_intervals(batch[at]) if labels[at] in intervals else batch[at]
                    for at in kept
                ]
                yield pa.record_batch(columns, names=[names[at] for at in kept])
            if count != table.metadata.num_rows:
                raise ValueError(f"it has {count:,} of its {table.metadata.num_rows:,} rows")
        except (pa.ArrowException, OSError, ValueError) as error:
            raise PollFailed(f"it is cut short, damaged or no Parquet file: {error}") from None


def _interval_columns(table: Any, file: SourceFile) -> set[str]:
    """Name the INTERVAL columns. Refuse the others whose values Arrow gives as their raw bytes."""
    leaves = [table.schema.column(at) for at in range(len(table.schema))]
    intervals = {leaf.path for leaf in leaves if leaf.converted_type == "INTERVAL"}
    variants = re.findall(r"group field_id=\S+ (.*) \(Variant\b", str(table.schema))
    raw = {name for name in (*intervals, *variants) if not file.memory.reads_as_before(name)}
    columns = raw.intersection(intervals, table.schema_arrow.names)
    if refused := sorted(raw - columns):
        raise PollFailed(
            f"the column `{refused[0]}` is a VARIANT or a nested INTERVAL, which cannot be read: "
            "export it as JSON or text, or leave it out"
        )
    return columns


def _as_intervals(array: Any) -> Any:
    parts = (raw and struct.unpack("<III", raw) for raw in array.to_pylist())
    return pa.array(
        [part and (part[0], part[1], part[2] * 10**6) for part in parts],
        pa.month_day_nano_interval(),
    )
