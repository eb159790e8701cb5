"""A source that is a program's standard output. It is run without a shell."""

import os
import selectors
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryDirectory
from typing import Self

import msgspec

from streams.clients.filesystems import reading_from
from streams.core.errors import PollFailed, SettingsError
from streams.feed.file import Feed
from streams.feed.secrets import Secrets
from streams.feed.source_settings import CommandSource
from streams.service.deadline import Deadline
from streams.sources.formats.blocks import in_blocks
from streams.sources.formats.content import CHUNK_BYTES, Allowance
from streams.sources.formats.items import FileVersion, Items, PageEnd, ReadRequest, Source
from streams.sources.formats.registry import RowReader, format_of, hash_of, is_open_ended
from streams.sources.singer import NO_STATE, is_singer, read_singer

_LOOK_SECONDS = 0.1
_END_SECONDS = 2
_ERRORS_BYTES_KEPT = 1 << 16
_IN_MEMORY_BYTES = 4 << 20
_SAID_LINES, _SAID_CHARS = 3, 500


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
