"""What passes between the poller and a source."""

import operator
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

from streams.core.errors import PollFailed
from streams.core.source_memory import SourceMemory
from streams.service.deadline import Deadline
from streams.sources.formats.blocks import RowBlock, Unreadable

LineCheck = Callable[[list[bytes]], bool]
"""Says whether each line is one whole row. Checks that are equal give the same answer."""


@dataclass(frozen=True)
class ReadRequest:
    """What a source is asked for: one poll of one scope."""

    scope: str
    deadline: float
    """By `time.monotonic()`."""
    cursor: str | None = None
    """Where a cursor feed goes on from; None is from the start."""
    validators: dict[str, str] = field(default_factory=dict)
    """As an earlier poll's `CacheValidators` gave them; empty when all rows are needed."""
    stop: threading.Event = field(default_factory=threading.Event)
    keeps_validators: bool = False
    """Whether `CacheValidators` are of any use to the caller."""
    spellings: list[str] = field(default_factory=list)
    """The names of a table's columns, as they were first seen. Its reader adds new ones."""
    memory: SourceMemory = field(default_factory=SourceMemory)
    """What else the scope's reader has learned. It adds to this too."""
    unmatched: set[str] = field(default_factory=set)
    """The names under `drop` and `mask` that no row has had. The transform takes out the others."""
    days: dict[str, str] = field(default_factory=dict)
    """The first and last day of the feed's window, as `from` and `to`."""
    check_lines: Callable[[LineCheck, list[bytes]], bool] = operator.call
    """Runs a table reader's check. Who reads two alike files need not check a shared line twice."""

    @property
    def placeholders(self) -> dict[str, str]:
        """What {scope}, {from} and {to} stand for."""
        return {"scope": self.scope, **self.days}

    @property
    def placeholders_and_cursor(self) -> dict[str, str]:
        return self.placeholders | {"cursor": self.cursor or ""}

    @property
    def as_deadline(self) -> Deadline:
        return Deadline(self.deadline, self.stop)

    def check(self) -> None:
        """Fail the poll if its time is up, or its process is stopping."""
        if self.stop.is_set():
            raise PollFailed("the poller was stopped")
        if time.monotonic() > self.deadline:
            raise PollFailed("the poll ran out of time: raise `poll_time` under [limits]")

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.001)


@dataclass(frozen=True)
class PageEnd:
    """The end of a page. A cursor feed may store its cursor once the rows so far are safe."""

    cursor: str | None = None
    """The source's own token to go on from. Without one, the poller uses the `order` values."""


@dataclass(frozen=True)
class Contradiction:
    """The source disagrees with itself, so this snapshot is no evidence of a delete."""

    reason: str
    mark: bytes | None = None
    """What it concerns. It does not count if the last accepted poll had one with this mark."""


@dataclass(frozen=True)
class Partial:
    """The source lists only some of its rows, so a missing key is no delete."""


@dataclass(frozen=True)
class Inconsistent:
    """The rows are not read at one moment, so one that moves meanwhile may be passed over."""


@dataclass(frozen=True)
class Counted:
    """After the last row: the numbers that the source gave under a usual name for a count."""

    claims: dict[str, int]
    """By path. Of several pages' numbers, the largest."""
    rows: int
    """How many records it gave."""


@dataclass(frozen=True)
class FileVersion:
    """Before the first row: which version of a file, or of a lone reply, is read."""

    label: str
    """The file's name, or the reply's `Last-Modified`."""
    modified: float | None = None
    """As a Unix time. Of several parts, the latest."""
    name_order: tuple[str, ...] = ()
    """What the file's name sorts by, under `newest = "name"`."""
    sha256: str | None = None
    may_be_cut: bool = False
    """Whether its format has no closing mark. If so, `sha256` is given."""
    parts: tuple[str, ...] = ()
    """The names of its parts, without the id of the run that wrote them."""


@dataclass(frozen=True)
class PartEnd:
    """One part of an export has ended, and another follows."""


@dataclass(frozen=True)
class NoLineEnd:
    """The next row is the file's last, and has no line end. So the file may be cut short."""

    is_open: bool = field(default=False, compare=False)
    """Whether the row may itself be cut, since no quote or brace closes it."""


@dataclass(frozen=True)
class CacheValidators:
    """What to hand back in `ReadRequest.validators`, if this poll finishes with nothing pending."""

    values: dict[str, str]
    file_bytes: int = 0
    """The size of the file whose rows follow, where they can be read without waiting."""


@dataclass(frozen=True)
class NotModified:
    """Nothing changed since `ReadRequest.validators`. It is the poll's only item."""


Notice = (
    PageEnd
    | Contradiction
    | Partial
    | Inconsistent
    | Counted
    | FileVersion
    | PartEnd
    | NoLineEnd
    | CacheValidators
    | NotModified
)
"""What a source says about its rows."""
Item = RowBlock | Unreadable | Notice
Items = Generator[Item, None, None]


class Source:
    """Where a feed's rows come from."""

    paged = False
    """Whether a snapshot takes several requests, between which its rows may shift."""
    conditional = False
    """Whether it takes `ReadRequest.validators`, and may answer `NotModified`."""
    is_sorted = False
    """Whether a cursor feed's rows are sure to come oldest first."""
    compares_bytes = False
    """Whether that answer is its own finding, so that the last poll's rows count as unchanged."""

    def read(self, reading: ReadRequest) -> Items:
        """Read one poll of one scope. Several threads may call it at once."""
        raise NotImplementedError

    def close(self) -> None:
        """Release whatever stays open between polls."""


class NoSource(Source):
    """The source of a poller whose polls come from elsewhere."""

    def read(self, reading: ReadRequest) -> Items:
        raise PollFailed("this poller has no source")
