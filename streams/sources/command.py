"""A source that is a program's standard output, or a Singer tap's. It is run without a shell."""

import os
import selectors
import shutil
import signal
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryDirectory
from typing import Self

import msgspec

from streams.clients.filesystems import reading_from
from streams.core.errors import PollFailed, SettingsError
from streams.core.rows.canonical import NOT_JSON
from streams.core.source_memory import SourceMemory
from streams.feed.file import Feed
from streams.feed.secrets import Secrets, uncut
from streams.feed.source_settings import CommandSource
from streams.service.deadline import Deadline
from streams.sources.formats.blocks import Unreadable, in_blocks
from streams.sources.formats.content import CHUNK_BYTES, HELD_BYTES_MAX, TOO_LONG, Allowance
from streams.sources.formats.items import FileVersion, Items, PageEnd, ReadRequest, Source
from streams.sources.formats.registry import RowReader, format_of, hash_of, is_open_ended
from streams.sources.formats.values import PAGE_ROWS

_LOOK_SECONDS = 0.1
_END_SECONDS = 2
_ERRORS_BYTES_KEPT = 1 << 16
_IN_MEMORY_BYTES = 4 << 20
_SAID_LINES, _SAID_CHARS = 3, 500
NO_STATE = "{}"
_STATE_BYTES_MAX = 1 << 20
_STREAMS_SHOWN = 20


class ProgramFailed(PollFailed):
    """A program ended with a status that is not 0. `said` is the end of its standard error."""

    def __init__(self, status: int, said: str) -> None:
        how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        super().__init__(f"the program {how}")
        self.said = said


class Program:
    """A running program. Leaving the block ends it, and whatever it has started."""

    def __init__(self, arguments: Sequence[str], folder: Path, env: Mapping[str, str]) -> None:
        # Our own connections hold passwords that no source needs.
        inherited = {
            name: text for name, text in os.environ.items() if not name.startswith("STREAMS_")
        }
        try:
            self._process = subprocess.Popen(
                arguments,
                cwd=folder,
                env=inherited | dict(env),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise PollFailed(
                f"cannot run it: {getattr(error, 'strerror', None) or error}"
            ) from None
        self._errors = b""

    def output(self, reading: ReadRequest) -> Iterator[bytes]:
        """Yield its standard output as it comes. At the end, raise unless its status is 0."""
        process = self._process
        with selectors.DefaultSelector() as selector:
            for pipe in filter(None, (process.stdout, process.stderr)):
                selector.register(pipe, selectors.EVENT_READ)
            is_open = True
            while True:
                reading.check()
                has_ended = not is_open and process.poll() is not None
                ready = selector.select(0 if has_ended else _LOOK_SECONDS if is_open else 0.01)
                if has_ended and not ready:
                    break
                for key, _ in ready:
                    chunk = os.read(key.fd, CHUNK_BYTES)
                    if not chunk:
                        selector.unregister(key.fileobj)
                        is_open = is_open and key.fileobj is not process.stdout
                    elif key.fileobj is process.stdout:
                        yield chunk
                    else:
                        self._keep(chunk)
        if process.returncode:
            raise ProgramFailed(process.returncode, self._errors.decode(errors="replace"))

    def _keep(self, chunk: bytes) -> None:
        """Keep whole lines only, since half a secret could not be scrubbed."""
        self._errors += chunk
        if len(self._errors) > _ERRORS_BYTES_KEPT:
            self._errors = self._errors[-_ERRORS_BYTES_KEPT:].partition(b"\n")[2]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process as process:
            if process.poll() is None:
                self._signal(signal.SIGTERM)
                Deadline.after(_END_SECONDS).until(lambda: process.poll() is not None, 0.01)
            self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)


class CommandReader(Source):
    def __init__(self, feed: Feed, settings: CommandSource) -> None:
        self._feed = feed
        self._settings = settings
        self._secrets = secrets = Secrets(feed.folder)
        self._reader = None if settings.is_singer else RowReader(feed, settings)
        templates = [list(settings.command), settings.env, settings.config]
        secrets.fill_all(templates)
        if "{cursor}" in repr(templates):
            if settings.is_singer:
                raise SettingsError(f"{feed.path}: a tap resumes from its STATE: remove {{cursor}}")
            if not (feed.cursor and feed.cursor.start):
                raise SettingsError(
                    f"{feed.path}: {{cursor}} needs a first value: `start` in [cursor]"
                )
        program = secrets.fill(settings.command[0])
        path = secrets.fill(settings.env.get("PATH", "")) or None
        if not shutil.which(feed.folder / program if os.sep in program else program, path=path):
            raise SettingsError(
                f"{feed.path}: there is no program {settings.command[0]!r} that can be run; "
                "`command` lists the program, and then each of its arguments"
            )

    def read(self, reading: ReadRequest) -> Items:
        settings, secrets = self._settings, self._secrets
        values = reading.placeholders_and_cursor
        with reading_from(secrets, settings.command[0]), TemporaryDirectory() as private:
            state = self._state(reading)
            arguments = self._arguments(values, Path(private), state)
            try:
                with Program(
                    arguments, self._feed.folder, secrets.fill_all(settings.env, values)
                ) as program:
                    output = self._counted(program.output(reading), reading)
                    if self._reader:
                        yield from self._rows(self._reader, output, reading)
                    else:
                        stream = settings.stream and secrets.fill(settings.stream, values)
                        yield from in_blocks(read_singer(output, stream, state, reading.memory))
            except ProgramFailed as error:
                raise PollFailed(f"{error}{self._last_words(error.said)}") from None

    def _state(self, reading: ReadRequest) -> str | None:
        """Return the STATE to resume from. A snapshot needs every row, so it has none."""
        if not (self._settings.is_singer and self._feed.cursor):
            return None
        return reading.cursor if reading.cursor and reading.cursor.startswith("{") else NO_STATE

    def _arguments(self, values: dict[str, str], private: Path, state: str | None) -> list[str]:
        program, *templates = self._settings.command
        arguments = [self._secrets.fill(program)]
        for template in templates:
            arguments.append(self._secrets.fill(template, values))
            if template.startswith("{") and arguments[-1].startswith("-"):
                raise PollFailed(f"{template} begins with a dash, and would be taken for an option")
        files = {}
        if self._settings.config is not None:
            files["config"] = msgspec.json.encode(
                self._secrets.fill_all(self._settings.config, values)
            )
        if state and state != NO_STATE:
            files["state"] = state.encode()
        for name, content in files.items():
            (private / f"{name}.json").write_bytes(content)
            arguments += [f"--{name}", str(private / f"{name}.json")]
        return arguments

    def _counted(self, output: Iterator[bytes], reading: ReadRequest) -> Iterator[bytes]:
        allowance = Allowance(reading, self._feed.limits.source_bytes)
        for chunk in output:
            allowance.spend(len(chunk))
            yield chunk

    def _rows(self, reader: RowReader, output: Iterator[bytes], reading: ReadRequest) -> Items:
        """The whole output comes first, so that a program which fails gives no row."""
        settings = self._settings
        with SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
            for chunk in output:
                file.write(chunk)
            file.seek(0)
            first = file.readline(_IN_MEMORY_BYTES).strip()
            kind = format_of(settings, "")
            if kind is None and is_singer(first):
                raise PollFailed('these are Singer messages: set `stream`, or format = "singer"')
            is_document = first.startswith(b"[") or settings.name_as or settings.single_row
            kind = kind or ("json" if is_document else "jsonl")
            if reading.keeps_validators and is_open_ended(kind):
                yield FileVersion(
                    "the output", sha256=hash_of(file, kind, reading), may_be_cut=True
                )
            allowance = Allowance(reading, self._feed.limits.source_bytes)
            yield from reader.rows(file, kind, allowance, {})
        yield PageEnd()

    def _last_words(self, said: str) -> str:
        if self._feed.hides_values:
            return ""
        lines = [line.strip() for line in self._secrets.scrub(said).splitlines() if line.strip()]
        return f": {' / '.join(lines[-_SAID_LINES:])[-_SAID_CHARS:]}" if lines else ""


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
