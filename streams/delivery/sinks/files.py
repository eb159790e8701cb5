"""The `files` sink: JSON Lines, Parquet or ledger entries, in a folder for each date."""

import io
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any

import msgspec

from streams.clients.filesystems import FileStore, explaining
from streams.core.errors import Unavailable, needing_extra
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import DeltaRecord, PartitionId, delta_object
from streams.delivery.sinks.sink import Sink, SinkContext
from streams.feed.secrets import Secrets, shown
from streams.feed.sink_settings import FilesSettings
from streams.store.audit import archive
from streams.store.db.database import Database, json_text
from streams.store.ledger import lineage, timeline
from streams.store.ledger.epochs import Epoch

_ID_CHARS = 12
_GROUP_DELTAS = 8192
_DISTINCT = ("key", "seq", "id", "before", "after", "fingerprint", "previous_fingerprint")
_encode_lines = msgspec.json.Encoder().encode_lines


class FilesSink(Sink):
    """A file's name says which deltas it holds, so none is written twice after a crash."""

    batch_deltas = 50_000
    _ledger: Database
    _files: FileStore

    def __init__(self, settings: FilesSettings, context: SinkContext) -> None:
        self._settings = settings
        self._secrets = Secrets(context.feed.folder)
        self._extension = "parquet" if settings.format == "parquet" else "jsonl"
        self._listings: dict[str, list[str]] = {}
        self._secrets.fill_all([settings.path, settings.options])
        if settings.format == "parquet":
            with needing_extra("parquet"):
                import pyarrow.parquet  # noqa: F401

    def open(self, ledger: Database, epoch: Epoch, noted: SinkPosition) -> SinkPosition:
        self._ledger = ledger
        self._files = FileStore(self._settings.path, self._settings.options, self._secrets)
        return noted

    def deliver(self, deltas: list[DeltaRecord], position: SinkPosition) -> None:
        where = self._secrets.scrub(shown(self._settings.path))
        for date, of_date in groupby(deltas, lambda delta: delta.polled_at[:10]):
            with explaining(self._secrets, f"cannot write to {where}", Unavailable):
                self._write_missing(f"date={date}", list(of_date))

    def close(self) -> None:
        self._listings.clear()

    def _write_missing(self, folder: str, deltas: list[DeltaRecord]) -> None:
        first = deltas[0]
        prefix = f"{first.feed}-{first.epoch:04}-{first.partition:04}"
        if folder not in self._listings:
            self._listings = {folder: self._files.names(folder)}
        spans = list(self._spans(folder, prefix, first, deltas[-1].seq))
        runs = groupby(deltas, lambda delta: any(delta.seq in span for span in spans))
        for written, run in runs if spans else [(False, iter(deltas))]:
            if not written:
                missing = list(run)
                seqs = f"{missing[0].seq:012}-{missing[-1].seq:012}"
                name = f"{prefix}-{seqs}-{missing[-1].id[:_ID_CHARS]}.{self._extension}"
                self._files.put(f"{folder}/{name}", self._content(missing), draft=prefix)
                self._listings[folder].append(name)

    def _spans(self, folder: str, prefix: str, first: DeltaRecord, last: int) -> Iterator[range]:
        """Yield the seqs of each file that has some of these deltas.

        A file counts only if the ledger has its last id. One that was restored or made anew gives
        the same numbers to other deltas.
        """
        partition = PartitionId.of(first)
        pattern = re.compile(rf"{re.escape(prefix)}-(\d+)-(\d+)-(\w+)\.{self._extension}")
        for match in filter(None, map(pattern.fullmatch, self._listings[folder])):
            start, end = int(match[1]), int(match[2])
            near = start <= last and end >= first.seq
            if near and (lineage.id_at(self._ledger, partition, end) or "").startswith(match[3]):
                yield range(start, end + 1)

    def _content(self, deltas: list[DeltaRecord]) -> bytes:
        if self._settings.format == "parquet":
            return _parquet(deltas)
        if self._settings.format == "jsonl":
            return _encode_lines(map(delta_object, deltas))
        partition = PartitionId.of(deltas[0])
        stored = timeline.at_seqs(self._ledger, partition, (delta.seq for delta in deltas))
        return _encode_lines(map(archive.line, stored))


def _parquet(deltas: list[DeltaRecord]) -> bytes:
    """The rows stay JSON text, so every file has the same columns and every digit is kept.

    Arrow is handed JSON, since it would import pandas to look at Python's own objects.
    """
    import pyarrow as arrow
    from pyarrow import json, parquet

    kinds = dict.fromkeys(_Flat.__struct_fields__, arrow.string()) | {
        **dict.fromkeys(("epoch", "version", "partition", "seq", "source_offset"), arrow.int64()),
        "changed_fields": arrow.list_(arrow.string()),
        "polled_at": arrow.timestamp("us", "UTC"),
        "erased": arrow.bool_(),
    }
    schema, buffer = arrow.schema(kinds), io.BytesIO()
    repeating = [name for name in kinds if name not in _DISTINCT]
    typed = json.ParseOptions(explicit_schema=schema)

    def table(start: int) -> Any:
        text = _encode_lines(map(_flat, deltas[start : start + _GROUP_DELTAS]))
        whole = json.ReadOptions(use_threads=False, block_size=len(text))
        return json.read_json(arrow.BufferReader(text), whole, typed)

    with (
        parquet.ParquetWriter(buffer, schema, compression="zstd", use_dictionary=repeating) as file,
        ThreadPoolExecutor(2) as threads,
    ):
        for group in threads.map(table, range(0, len(deltas), _GROUP_DELTAS)):
            file.write_table(group)
    return buffer.getvalue()


_Flat = msgspec.defstruct("Flat", [*DeltaRecord.__struct_fields__, "erased"], gc=False)


def _flat(delta: DeltaRecord) -> object:
    flat: Any = _Flat(*msgspec.structs.astuple(delta), delta.erased)
    flat.key, flat.document = json_text(delta.key), delta.document and json_text(delta.document)
    return flat
