"""XML, RSS and Atom: each element at `rows_at` as a row. No entity is expanded."""

import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from html import escape
from itertools import takewhile
from typing import Any
from xml.parsers import expat

from streams.core.errors import PollFailed
from streams.core.rows.canonical import NESTING_MAX, encode_exact
from streams.sources.formats.blocks import ENCODING_HINT, Unreadable, in_blocks
from streams.sources.formats.content import HELD_BYTES_MAX, TOO_LONG
from streams.sources.formats.envelope import ENVELOPE, ERROR_REPLY_NAMES, ROOT, is_about_pages
from streams.sources.formats.items import Items
from streams.sources.formats.source_file import SourceFile

TEXT_FIELD = "#text"
_SPACE = " \t\r\n"
_BREAK = re.compile("[\r\n]")
_FEEDS = {"rss": "rss.channel.item", "feed": "feed.entry", "RDF": "RDF.item"}
_SOAP_FAULTS = ("Envelope.Body.Fault.faultstring", "Envelope.Body.Fault.Reason.Text")
_DECLARED_CHARSET = re.compile(rb"""^(...<\?xml[^>]*?)\sencoding=["'][\w-]+["']""")
_ELEMENTS_MAX = 200_000
_PATHS_MAX = 1000
_VALUE_CHARS_MAX = 1 << 16
_Carried = dict[tuple[str, int], str]
"""A carried field's value, by its name and the number of the parent that has it."""


@dataclass(slots=True)
class Element:
    name: str
    attributes: dict[str, str]
    content: "list[Element | str]" = field(default_factory=list)


def local(name: str) -> str:
    return name.rpartition(":")[2]


def attribute_fields(attributes: dict[str, str]) -> dict[str, str]:
    """Name each attribute without its prefix, unless that would give two of them one name."""
    kept = {name: text for name, text in attributes.items() if name.partition(":")[0] != "xmlns"}
    if len(set(map(local, kept))) < len(kept):
        return {f"@{name}": text for name, text in kept.items()}
    return {f"@{local(name)}": text for name, text in kept.items()}


def unindented(text: str) -> str:
    """Drop the white space at each end, if it holds a line break."""
    core = text.strip(_SPACE)
    before, _, after = text.partition(core) if core else (text, "", "")
    return _kept(before) + core + _kept(after)


def _kept(space: str) -> str:
    return "" if _BREAK.search(space) else space


def as_row(element: Element, lists: Container[str]) -> dict[str, Any]:
    """`lists` holds the paths, from the row, of the children that are lists even when single."""
    value = _value(element, lists, "")
    return value if isinstance(value, dict) else {TEXT_FIELD: value}


def _value(element: Element, lists: Container[str], above: str) -> Any:
    fields: dict[str, Any] = attribute_fields(element.attributes)
    children = [part for part in element.content if isinstance(part, Element)]
    text = "".join(part for part in element.content if isinstance(part, str))
    if not element.content and fields.get("@nil") in ("true", "1") and len(fields) == 1:
        return None
    if not children or text.strip(_SPACE):
        # Where text and elements are mixed, their order matters, so they stay markup.
        text = unindented(_markup(element) if children else text)
        return (fields | {TEXT_FIELD: text} if text else fields) if fields else text
    groups: dict[str, list[Any]] = {}
    for child in children:
        groups.setdefault(child.name, []).append(_value(child, lists, f"{above}{child.name}."))
    for name, values in groups.items():
        if len(values) > 1 or above + name in lists:
            fields[name] = values
        elif isinstance(values[0], dict) and TEXT_FIELD in values[0]:
            # So that <guid isPermaLink="false">7</guid> is the same key as <guid>7</guid>.
            fields[name] = values[0].pop(TEXT_FIELD)
            fields |= {f"{name}.{attribute}": text for attribute, text in values[0].items()}
        else:
            fields[name] = values[0]
    return fields


def _markup(element: Element) -> str:
    parts = []
    for part in element.content:
        if isinstance(part, str):
            parts.append(escape(part, quote=False))
        else:
            attributes = sorted(attribute_fields(part.attributes).items())
            listed = "".join(f' {name[1:]}="{escape(text)}"' for name, text in attributes)
            parts.append(f"<{part.name}{listed}>{_markup(part)}</{part.name}>")
    return "".join(parts)


def read_xml(file: SourceFile) -> Items:
    carried: _Carried = {}
    file.found[ENVELOPE] = {}
    if file.settings.carry:
        # A parent's fields may follow its rows, so a first pass looks for them alone.
        list(_Walk(file, carried, builds=False).rows())
    yield from in_blocks(_Walk(file, carried, builds=True).rows())


def _plain(path: str) -> str:
    """Drop each `*`: a repeated element is a list already."""
    return ".".join(local(step) for step in path.split(".") if step != "*")


class _Walk:
    """One pass over a document. Its handlers keep only the row that is open."""

    def __init__(self, file: SourceFile, carried: _Carried, *, builds: bool) -> None:
        settings = file.settings
        self._file = file
        self._carried = carried
        self._builds = builds
        self._rows_at = _plain(settings.rows_at or "")
        self._lists = set(map(_plain, settings.lists))
        self._carry = {name: self._with_parent(_plain(at)) for name, at in settings.carry.items()}
        self._wanted = {*file.wanted, *_SOAP_FAULTS, *(at for at, _ in self._carry.values())}
        self._wanted.discard(ENVELOPE)  # an element named `:` has that path
        self._above: list[str] = []
        """The path of each open element outside the rows."""
        self._counts: Counter[str] = Counter()
        self._texts: dict[str, str] = {}
        self._envelope: dict[str, Any] = {}
        self._open: list[Element] = []
        self._depth = self._elements = self._line = self._held_from = 0
        self._too_large = False
        self._done: list[tuple[int, bytes] | Unreadable] = []
        # Unless the feed names a charset, the document's own declaration counts.
        self._is_recoded = file.content.encoding != "utf-8"
        self._parser = parser = expat.ParserCreate("utf-8" if self._is_recoded else None)
        parser.buffer_text = parser.specified_attributes = True
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._text
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._refuse_entity

    def rows(self) -> Iterator[tuple[int, bytes] | Unreadable]:
        content, size = self._file.content, 0
        try:
            for chunk in content.utf8() if self._is_recoded else content.chunks():
                if not size and chunk.lstrip().startswith(b"<?xml"):
                    # Empty lines before the declaration move behind it, so that lines still count.
                    space = chunk[: chunk.find(b"<")]
                    chunk = chunk.lstrip().replace(b"?>", b"?>" + space, 1)
                if not size and chunk.startswith(BOM_UTF8):  # it outranks the declaration
                    chunk = _DECLARED_CHARSET.sub(rb"\1", chunk)
                self._parser.Parse(chunk)
                size += len(chunk)
                if size - self._held_from > HELD_BYTES_MAX:
                    raise PollFailed(f"line {self._parser.CurrentLineNumber}: {TOO_LONG}")
                yield from self._done
                self._done.clear()
            self._parser.Parse(b"", True)
        except expat.ExpatError as error:
            raise PollFailed(f"the XML is cut short or not well formed: {error}") from None
        except (LookupError, ValueError) as error:
            raise PollFailed(f"the XML cannot be decoded ({error}): {ENCODING_HINT}") from None
        yield from self._done
        # What stands in one of several parents is that parent's own field.
        self._file.found[ENVELOPE] |= {
            path: value
            for path, value in self._envelope.items()
            if self._counts[path.rpartition(".")[0]] < 2 and not self._is_in_parent(path)
        }
        self._check_path()

    def _is_in_parent(self, path: str) -> bool:
        parents = (parent for _, parent in self._carry.values() if "." in parent)
        return any(path.startswith(f"{parent}.") for parent in parents)

    def _with_parent(self, path: str) -> tuple[str, str]:
        """Give a carried field's path, and that of the rows' ancestor to which it belongs."""
        pairs = zip(path.split("."), self._rows_at.split("."), strict=False)
        return path, ".".join(step for step, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        name = local(name)
        if not self._depth:
            self._held_from = self._parser.CurrentByteIndex
            if not self._enter(name, attributes):
                return
            self._elements, self._line, self._too_large = 0, self._parser.CurrentLineNumber, False
        self._depth += 1
        self._elements += 1
        self._too_large |= self._depth > NESTING_MAX or self._elements > _ELEMENTS_MAX
        if self._builds and not self._too_large:
            element = Element(name, attributes)
            if self._open:
                self._open[-1].content.append(element)
            self._open.append(element)

    def _enter(self, name: str, attributes: dict[str, str]) -> bool:
        """Take an element that is in no row, and say whether it is a row."""
        path = f"{self._above[-1]}.{name}" if self._above else name
        if not self._above:
            self._file.found[ROOT] = name
        self._rows_at = self._rows_at or ("" if self._above else _FEEDS.get(name, ""))
        if len(self._counts) < _PATHS_MAX or self._leads_to_rows(path):
            self._counts[path] += 1
        if path == self._rows_at:
            return True
        if len(self._above) > NESTING_MAX:
            raise PollFailed(f"the XML is nested more than {NESTING_MAX} levels deep")
        self._above.append(path)
        fields = attribute_fields(attributes)
        if self._leads_to_rows(path):
            self._keep({f"{path}.{name}".replace(".@", "."): t for name, t in fields.items()})
        elif self._is_in_envelope(path):
            self._keep({path: fields})
            self._texts[path] = ""
        if path in self._wanted:
            self._texts[path] = ""
        for name, text in fields.items():
            if f"{path}.{name}" in self._wanted:
                self._note(f"{path}.{name}", text)
        return False

    def _leads_to_rows(self, path: str) -> bool:
        return f"{self._rows_at}.".startswith(f"{path}.")

    def _is_in_envelope(self, path: str) -> bool:
        """Whether an element stands beside the rows, or tells of pages in one that does."""
        parent, _, name = path.rpartition(".")
        if is_about_pages(parent) and name.lower() not in ERROR_REPLY_NAMES:
            parent = parent.rpartition(".")[0]
        return self._leads_to_rows(parent)

    def _keep(self, members: dict[str, Any]) -> None:
        if len(self._envelope) < _PATHS_MAX:
            self._envelope |= members

    def _text(self, text: str) -> None:
        if not self._depth:
            self._held_from = self._parser.CurrentByteIndex
            for path, before in self._texts.items():
                if len(before) < _VALUE_CHARS_MAX:
                    self._texts[path] = (before + text)[:_VALUE_CHARS_MAX]
        elif self._open and not self._too_large:
            self._open[-1].content.append(text)

    def _end(self, _name: str) -> None:
        if not self._depth:
            if (path := self._above.pop()) in self._texts:
                self._note(path, self._texts.pop(path).strip())
            return
        self._depth -= 1
        if self._depth and not self._too_large:
            del self._open[-1:]
        elif not self._depth and self._builds:
            self._done.append(self._finished(self._open[0]))
            self._open.clear()

    def _finished(self, element: Element) -> tuple[int, bytes] | Unreadable:
        if self._too_large:
            reason = f"the row has over {_ELEMENTS_MAX:,} elements, or {NESTING_MAX} levels of them"
            return Unreadable(encode_exact([element.name, element.attributes]), reason, self._line)
        row: dict[str, Any] = as_row(element, self._lists)
        for name, (_, parent) in self._carry.items():
            if name in row:
                raise PollFailed(
                    f"the rows have their own `{name}`: choose another name in `carry`"
                )
            if (value := self._carried.get((name, self._counts[parent]))) is not None:
                row[name] = value
        return self._line, encode_exact(row)

    def _note(self, path: str, text: str) -> None:
        if path in _SOAP_FAULTS:
            raise PollFailed(f"the source reports a SOAP fault: {text[:500]}")
        if text and path in self._envelope:
            self._envelope[path] = text
        self._file.found[path] = text
        for name, (at, parent) in self._carry.items():
            if at == path:
                self._carried.setdefault((name, self._counts[parent]), text)

    def _refuse_entity(self, name: str, *_: object) -> None:
        raise PollFailed(
            f"line {self._parser.CurrentLineNumber}: the entity &{name}; is not expanded, as none "
            "is but the five of XML itself: replace it with its text"
        )

    def _check_path(self) -> None:
        """Tell a list that is empty from a `rows_at` that is wrong, or an error page."""
        counts, parent = self._counts, self._rows_at.rpartition(".")[0]
        others = [path for path in counts if path.rpartition(".")[0] == parent]
        is_empty = self._rows_at in _FEEDS.values() or all(counts[path] < 2 for path in others)
        if counts[self._rows_at] or (counts[parent] and is_empty):
            return
        repeated = (path for path, count in counts.items() if count > 1)
        cause = f"there is no `{self._rows_at}`" if self._rows_at else "it is no RSS or Atom feed"
        raise RowsNotFound(cause, next(repeated, next(reversed(counts)).rpartition(".")[0]))


class RowsNotFound(PollFailed):
    def __init__(self, cause: str, likely: str) -> None:
        such = f', such as "{likely}"' if likely else ""
        super().__init__(f"{cause}: set `rows_at` under [source] to the rows' element{such}")
        self.likely = likely
        """The first element that is repeated, or else the parent of the last."""
