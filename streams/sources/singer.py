"""The messages of a Singer tap: one stream's records, and the STATE to resume from."""

from collections.abc import Iterable, Iterator
from hashlib import sha256

import msgspec

from streams.core.errors import PollFailed
from streams.core.rows.canonical import NOT_JSON
from streams.core.source_memory import SourceMemory
from streams.feed.secrets import uncut
from streams.sources.formats.blocks import Unreadable
from streams.sources.formats.content import HELD_BYTES_MAX, TOO_LONG
from streams.sources.formats.items import FileVersion, PageEnd
from streams.sources.formats.values import PAGE_ROWS

NO_STATE = "{}"
_STATE_BYTES_MAX = 1 << 20
_STREAMS_SHOWN = 20


class _Message(msgspec.Struct):
    type: str
    stream: str = ""
    record: msgspec.Raw = msgspec.Raw()
    value: msgspec.Raw = msgspec.Raw()
    version: int | float | str | None = None


_decode = msgspec.json.Decoder(_Message).decode


def is_singer(line: bytes) -> bool:
    try:
        message = _decode(line)
    except NOT_JSON:
        return False
    if message.type == "STATE":
        return bytes(message.value).startswith(b"{")
    return message.type in ("SCHEMA", "RECORD") and bool(message.stream)


def read_singer(
    chunks: Iterable[bytes], stream: str | None, state: str | None, memory: SourceMemory
) -> Iterator[tuple[int, bytes] | Unreadable | PageEnd | FileVersion]:
    """Yield one stream's records. With a `state` to start from, each page ends with a newer one.

    The poller stores a page's STATE only after the rows before it are acknowledged.
    """
    streams: dict[str, None] = {}
    newer, rows, is_first = None, 0, memory.table_version is None
    records, kind = sha256(), ""
    if state:
        yield PageEnd(state)  # or the poller would take an `order` value for the cursor
    for number, line in enumerate(_lines(chunks), 1):
        try:
            message = _decode(line)
        except NOT_JSON as error:
            if line.strip():
                yield Unreadable(line, f"the line is no Singer message: {error}", number)
            continue
        kind = message.type.upper()
        is_ours = stream in (None, message.stream)
        if state and is_ours and kind in ("RECORD", "ACTIVATE_VERSION"):
            _note_version(message, memory, is_first=is_first)
        if kind == "STATE" and state:
            newer = _state(message.value) or newer
            if newer and rows >= PAGE_ROWS:
                yield PageEnd(newer)
                rows = 0
        elif kind in ("SCHEMA", "RECORD", "BATCH"):
            if len(streams) < _STREAMS_SHOWN or message.stream == stream:
                streams[message.stream] = None
            if stream is None and len(streams) > 1:
                raise PollFailed(f"the tap has several streams ({_listed(streams)}): set `stream`")
            if kind == "SCHEMA" or not is_ours:
                continue
            if kind == "BATCH":
                raise PollFailed(
                    "the tap sends BATCH messages: take `batch_config` out of its config"
                )
            rows += 1
            records.update(message.record)
            yield number, bytes(message.record)
    # A tap with nothing new may say nothing at all.
    if stream and stream not in streams and (streams or not state):
        raise PollFailed(f"the tap has no stream {stream!r}; it gave {_listed(streams) or 'none'}")
    if kind == "RECORD" and not state:  # no STATE or other message shows that this is the end
        yield FileVersion("the output", sha256=records.hexdigest(), may_be_cut=True)
    yield PageEnd(newer or state)


def _note_version(message: _Message, memory: SourceMemory, *, is_first: bool) -> None:
    """Fail where a new version of the table replaces the old, whose rows a cursor cannot delete."""
    version = "" if message.version is None else str(message.version)
    if memory.table_version is None or (is_first and not memory.table_version):
        memory.table_version = version
    elif message.type.upper() == "ACTIVATE_VERSION" and version != memory.table_version:
        raise PollFailed(
            "the tap sends ACTIVATE_VERSION for a new version of the table, so the rows that it "
            "left out are gone, and a cursor feed cannot tell which: if the tap sends every row "
            "each time, remove [cursor]; otherwise begin a new epoch"
        )


def _state(value: msgspec.Raw) -> str | None:
    if len(value) > _STATE_BYTES_MAX:
        raise PollFailed(f"the tap's STATE is longer than {_STATE_BYTES_MAX >> 20} MiB")
    text = bytes(value).decode(errors="replace")
    return text if text.startswith("{") else None


def _listed(streams: Iterable[str]) -> str:
    return ", ".join(repr(uncut(name)) for name in streams)


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = bytearray()
    for chunk in chunks:
        whole, end, part = chunk.rpartition(b"\n")
        if end:
            yield from (bytes(rest) + whole).split(b"\n")
            rest.clear()
        rest += part
        if len(rest) > HELD_BYTES_MAX:
            raise PollFailed(TOO_LONG)
    yield bytes(rest)
