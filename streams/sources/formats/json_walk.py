"""One pass over a JSON document, along `rows_at`: its rows' text, and the values around them."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from streams.core.errors import PollFailed
from streams.core.rows.canonical import NOT_JSON, decode_exact
from streams.core.rows.paths import EACH
from streams.feed.secrets import uncut
from streams.service.disk import DiskQueue
from streams.sources.formats.blocks import ENCODING_HINT
from streams.sources.formats.content import HELD_BYTES_MAX
from streams.sources.formats.envelope import (
    ENVELOPE,
    ERROR_REPLY_NAMES,
    ERRORS,
    INDEX,
    PARENTS,
    is_connection_flag,
    is_error_reply,
    is_filled,
    is_only_a_message,
    more_to_come,
    pick,
)
from streams.sources.formats.json_scanner import Scanner

_FAILURE = "\0"
"""Stands in for the path of a parent's own error."""
_NAMES_SHOWN = 12
_MEMBERS_MAX = 200
_MEMBER_BYTES_MAX = 1 << 16
_ELSE = 'set `rows_at` under [source] to the path of their list, or format = "jsonl" for JSON Lines'

Paths = dict[str, str]
"""Paths from the root, each with what is left of it at the current place."""
Picked = dict[str, Any]


@dataclass(slots=True)
class Run:
    """Some consecutive rows, unparsed."""

    line: int
    text: bytes
    items: list[bytes]
    opens_list: bool = False
    name: str | None = None
    """The name of the member that is this run's one row."""
    carried: Picked = field(default_factory=dict)
    gap: str | None = None
    """What a parent has in place of its rows. Such a run has no items."""
    depth: int = 0
    """How many `*` lead to that parent."""


Walk = Generator[Run, None, Picked]


class JsonWalk:
    """Finds the rows. What is amiss with the layout is raised last, after any error in it."""

    def __init__(
        self,
        scanner: Scanner,
        rows_at: str,
        *,
        named: bool,
        is_row: Callable[[list[str]], bool],
    ) -> None:
        self.gap: str | None = None
        """What the first parent without rows has instead."""
        self.more_at: str | None = None
        """Where a parent says that it has more rows than it lists."""
        self.is_single = False
        """Whether the document turned out to hold one row, and no list."""
        self._scanner = scanner
        self._rows_at = rows_at
        self._named = named
        self._is_row = is_row
        self._reached = False
        self._depth = 0
        self._run_count = 0
        self._found: Picked = {}
        self._keeps_envelope = False

    def runs(self, wanted: Iterable[str], carried: Iterable[str], picked: Picked) -> Iterator[Run]:
        """Yield the rows, with the values at the `carried` paths. Those `wanted` go in `picked`."""
        scanner, rows_at = self._scanner, self._rows_at
        first = scanner.peek()
        if first not in (b"[", b"{"):
            what = {b"": "it is empty", b"<": "it is HTML or XML"}.get(first, "it is not JSON")
            expected = f"the rows at `{rows_at}`" if rows_at else "a list of rows"
            raise PollFailed(f"{what}: expected a JSON document with {expected}")
        self._found, self._keeps_envelope = picked, ENVELOPE in wanted
        if self._keeps_envelope and (rows_at or first == b"{"):
            picked[ENVELOPE] = {}
        paths = {path: path for path in wanted if path}
        picked.update((yield from self._descend("", rows_at, paths, {p: p for p in carried})))
        if scanner.peek():
            lines = '; for JSON Lines, set format = "jsonl"' if first == b"{" else ""
            raise PollFailed(f"{scanner.surprise('the end of the document')}{lines}")
        if self.gap is not None and not self._reached:
            if not rows_at:
                raise PollFailed(f"it is no list of rows ({self.gap}): {_ELSE}")
            raise PollFailed(f"there is no list of rows at `{rows_at}`: {self.gap}")

    def _descend(self, above: str | None, path: str, wanted: Paths, carried: Paths) -> Walk:
        """`above` is the path so far while it leads through the envelope, and None below a `*`."""
        first = self._scanner.peek()
        if first not in (b"[", b"{"):
            line, text = self._scanner.line, self._scanner.value()
            yield self._no_rows(f"line {line} has {'null' if text == b'null' else 'one value'}")
            return {}
        if path.partition(".")[0] == EACH:
            return (yield from self._each(above, path[2:], wanted, carried))
        if path:
            return (yield from self._branch(above, path, wanted, carried))
        if first == b"[":
            return (yield from self._list(wanted))
        if self._named:
            return (yield from self._named_rows(above, wanted))
        return (yield from (self._item(wanted) if above is None else self._single(above, wanted)))

    def _no_rows(self, instead: str) -> Run:
        self.gap = self.gap or instead
        return Run(self._scanner.line, b"", [], gap=instead, depth=self._depth)

    def _members(self) -> Iterator[str]:
        """Yield each member's name or each item's index, with the scanner before its value."""
        scanner = self._scanner
        is_list = scanner.peek() == b"["
        opening, closing = (b"[", b"]") if is_list else (b"{", b"}")
        scanner.expect(opening)
        index = 0
        while scanner.take(b",") if index else scanner.peek() != closing:
            if is_list:
                yield str(index)
            elif scanner.peek() == b'"':
                name = self._parse(scanner.value())
                scanner.expect(b":")
                yield name
            else:
                raise scanner.surprise("a name in double quotes")
            index += 1
        if not scanner.take(closing):
            raise scanner.surprise(f"`,` or `{closing.decode()}`")

    def _each(self, above: str | None, path: str, wanted: Paths, carried: Paths) -> Walk:
        is_list = self._scanner.peek() == b"["
        ends, count = _Ends(wanted), 0
        inner = {whole: rest.partition(".")[2] for whole, rest in ends.paths.items()}
        below = _below(carried, EACH)
        names = [] if is_list else [whole for whole, rest in below.items() if not rest]
        below = {whole: rest for whole, rest in below.items() if rest}
        self._depth += 1
        for name in self._members():
            walk = self._descend(None, path, inner, below)
            ends.add([(yield from _carrying(walk, dict.fromkeys(names, name)))])
            count += 1
        self._depth -= 1
        if above is not None:
            self._found[PARENTS] = count
        return {whole: values.get(whole) for whole, _, values in ends.picked()}

    def _branch(self, above: str | None, path: str, wanted: Paths, carried: Paths) -> Walk:
        """Go into the one member that leads to the rows, and note what the others hold."""
        is_list = self._scanner.peek() == b"["
        names: list[str] = []
        picked: Picked = {}
        own: list[str] | None = None
        runs_before = self._run_count
        with DiskQueue[Run]() as waiting:
            for name in self._members():
                if len(names) < _NAMES_SHOWN:
                    names.append(name)
                leads_on = path.startswith(f"{name}.") and self._scanner.peek() in (b"{", b"[")
                if name != path and not leads_on:
                    error = {_FAILURE: name} if above is None and name in ERRORS else {}
                    picked |= self._note(above, name, wanted | carried | error)
                    continue
                if own is not None:
                    raise PollFailed(f"the document has `{self._rows_at}` more than once")
                below = _below(carried, name)
                own = [whole for whole in carried if whole not in below]
                inside = None if above is None else f"{above}{name}."
                walk = self._descend(inside, path[len(name) + 1 :], _below(wanted, name), below)
                if all(whole in picked for whole in own):
                    picked |= yield from _carrying(walk, {whole: picked[whole] for whole in own})
                else:
                    picked |= _gather(walk, waiting)
            for run in waiting:
                run.carried |= {whole: picked[whole] for whole in own or () if whole in picked}
                yield run
        if own is None or (self._run_count == runs_before and is_filled(picked.get(_FAILURE))):
            run = self._no_rows("it has a list" if is_list else _has(names))
            run.carried |= {whole: picked[whole] for whole in carried if whole in picked}
            yield run
        return {whole: picked[whole] for whole in wanted if whole in picked}

    def _note(self, above: str | None, name: str, paths: Paths) -> Picked:
        """Pass over a member beside the rows, and return its values at `paths`."""
        below = _below(paths, name)
        envelope = self._found[ENVELOPE] if self._keeps_envelope and above is not None else None
        is_flag = above is None and is_connection_flag(name)
        if below:
            value = self._parse(self._scanner.value())
        elif is_flag or (envelope is not None and len(envelope) < _MEMBERS_MAX):
            text = self._scanner.short_value(_MEMBER_BYTES_MAX)
            value = "(too long to show)" if text is None else _leniently(text)
        else:
            self._scanner.short_value(0)
            return {}
        if is_flag:
            self.more_at = self.more_at or more_to_come({name: value})
        if envelope is not None:
            envelope[f"{above}{name}"] = value
        return {whole: pick(value, rest) for whole, rest in below.items()}

    def _list(self, wanted: Paths) -> Walk:
        self._reached = True
        scanner, ends = self._scanner, _Ends(wanted)
        for turn in self._members():
            scanner.peek()
            run = Run(scanner.line, *scanner.items(), opens_list=turn == "0")
            ends.add(run.items)
            self._run_count += 1
            yield run
        return {whole: pick(_leniently(text), rest) for whole, rest, text in ends.picked()}

    def _item(self, wanted: Paths) -> Walk:
        self._reached = True
        self._run_count += 1
        line, text = self._scanner.line, self._scanner.value()
        yield Run(line, text, [text])
        row = _leniently(text) if wanted else None
        return {whole: pick(row, rest) for whole, rest in wanted.items()}

    def _named_rows(self, above: str | None, wanted: Paths) -> Walk:
        self._reached = True
        picked: Picked = {}
        like_error: Picked = {}
        others: set[bool] = set()
        """Whether the members with other names are objects."""
        for name in self._members():
            self._scanner.peek()
            line, text = self._scanner.line, self._scanner.value()
            self._run_count += 1
            yield Run(line, text, [text], name=name)
            picked |= {
                whole: pick(_leniently(text), rest) for whole, rest in _below(wanted, name).items()
            }
            if name in ERROR_REPLY_NAMES:
                like_error[name] = _leniently(text)
            else:
                others.add(text.startswith(b"{"))
        if others:  # among rows, a member is one of them unless it has another shape
            like_error = {n: v for n, v in like_error.items() if not isinstance(v, dict)}
        if above == "" and all(others) and self._keeps_envelope:
            self._found[ENVELOPE] |= like_error
            if not others and is_only_a_message(like_error):
                raise PollFailed(f"the document is a message, not rows: {_has([*like_error])}")
        return picked

    def _single(self, above: str, wanted: Paths) -> Walk:
        """Read an object where a list could be. It is a row if it has the key."""
        line, room = self._scanner.line, HELD_BYTES_MAX
        members: dict[str, bytes] = {}
        for name in self._members():
            text = self._scanner.short_value(max(room, 0))
            room -= HELD_BYTES_MAX if text is None else len(text) + len(name)
            if room > 0 or len(members) < _NAMES_SHOWN:
                members[name] = text or b"null"
        names = list(members)
        if room > 0 and self._is_row(names) and not is_error_reply(names):
            self._reached = self.is_single = True
            text = msgspec.json.encode({name: msgspec.Raw(raw) for name, raw in members.items()})
            yield Run(line, text, [text])
        else:
            self.gap = _has(names)
            for name in ERROR_REPLY_NAMES.intersection(names) if self._keeps_envelope else ():
                self._found[ENVELOPE][above + name] = _leniently(members[name])
        return {
            whole: pick(_leniently(raw), rest)
            for name, raw in members.items()
            for whole, rest in _below(wanted, name).items()
        }

    def _parse(self, text: bytes) -> Any:
        try:
            return decode_exact(text)
        except UnicodeDecodeError:
            raise PollFailed(f"line {self._scanner.line} is not UTF-8: {ENCODING_HINT}") from None
        except NOT_JSON as error:
            raise PollFailed(f"line {self._scanner.line} is not valid JSON: {error}") from None


class _Ends:
    """Keeps those items of a list that some paths index, from either end."""

    def __init__(self, wanted: Paths) -> None:
        self.paths = {
            w: rest for w, rest in wanted.items() if INDEX.fullmatch(rest.partition(".")[0])
        }
        indexes = [0, *(int(rest.partition(".")[0]) for rest in self.paths.values())]
        self._head_size = max(indexes) + 1
        self._head: list[Any] = []
        self._tail: deque[Any] = deque(maxlen=-min(indexes))

    def add(self, items: Sequence[Any]) -> None:
        if self.paths:
            self._head += items[: self._head_size - len(self._head)]
            self._tail += items

    def picked(self) -> Iterator[tuple[str, str, Any]]:
        """Yield each path that names an item, what is left of it, and that item."""
        for whole, path in self.paths.items():
            step, _, rest = path.partition(".")
            items = self._tail if int(step) < 0 else self._head
            if -len(items) <= int(step) < len(items):
                yield whole, rest, items[int(step)]


def _below(paths: Paths, name: str) -> Paths:
    """Return the paths that lead through `name`, without that step."""
    return {
        w: rest[len(name) + 1 :] for w, rest in paths.items() if f"{rest}.".startswith(f"{name}.")
    }


def _carrying(walk: Walk, values: Picked) -> Walk:
    if not values:
        return (yield from walk)
    while True:
        try:
            run = next(walk)
        except StopIteration as end:
            picked: Picked = end.value
            return picked
        run.carried |= values
        yield run


def _gather(walk: Walk, backlog: DiskQueue[Run]) -> Picked:
    while True:
        try:
            run = next(walk)
        except StopIteration as end:
            picked: Picked = end.value
            return picked
        backlog.add(run, 2 * len(run.text))


def _has(names: Sequence[str]) -> str:
    shown = ", ".join(repr(uncut(name)) for name in names[:_NAMES_SHOWN])
    return f"the object has {shown or 'no fields'}"


def _leniently(text: bytes) -> Any:
    """Parse a value that nothing depends on, or whose fault is reported with its row."""
    try:
        return decode_exact(text)
    except NOT_JSON:
        return text.decode(errors="replace")
