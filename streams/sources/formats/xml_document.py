"""XML, RSS and Atom: each element at `rows_at` as a row. No entity is expanded."""

import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from streams.core.errors import BadRow, PollFailed
from streams.core.rows.canonical import NESTING_MAX, encode_exact
from streams.sources.formats.blocks import ENCODING_HINT, Unreadable, in_blocks
from streams.sources.formats.content import HELD_BYTES_MAX, TOO_LONG, SourceFile
from streams.sources.formats.envelope import ENVELOPE, ERROR_REPLY_NAMES, ROOT, is_about_pages
from streams.sources.formats.items import Items, Partial
from streams.sources.formats.xml_rows import Prefixes, RowMaker, attribute_fields, declared, local

_FEEDS = {"rss": "rss.channel.item", "feed": "feed.entry", "RDF": "RDF.item"}
_SOAP_FAULTS = ("Envelope.Body.Fault.faultstring", "Envelope.Body.Fault.Reason.Text")
_DECLARED_CHARSET = re.compile(rb"""^(...<\?xml[^>]*?)\sencoding=["'][\w-]+["']""")
_TAGS_MAX = 1_000_000
_UNKNOWN_ENTITY = re.compile(r"&(?!#|(?:amp|lt|gt|apos|quot);)([^\s&;<>]{1,80});")
_PATHS_MAX = 1000
_VALUE_CHARS_MAX = 1 << 16
_Carried = dict[tuple[str, int], str]
"""A carried field's value, by its name and the number of the parent that has it."""


def read_xml(file: SourceFile) -> Items:
    carried: _Carried = {}
    file.picked[ENVELOPE] = {}
    if file.settings.carry:
        # A parent's fields may follow its rows, so a first pass looks for them alone.
        list(_Walk(file, carried, builds=False).rows())
    walk = _Walk(file, carried, builds=True)
    yield from in_blocks(walk.rows())
    if walk.is_news_feed and file.settings.partial is None:
        yield Partial()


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
        lists = {*map(_plain, settings.lists), *settings.lists}
        self._maker = RowMaker(lists, file.memory, file.columns.required)
        self._carry = {name: self._with_parent(_plain(at)) for name, at in settings.carry.items()}
        self._wanted = {*file.wanted, *_SOAP_FAULTS, *(at for at, _ in self._carry.values())}
        self._wanted.discard(ENVELOPE)  # an element named `:` has that path
        self._above: list[str] = []
        """The path of each open element outside the rows."""
        self._counts: Counter[str] = Counter()
        self._texts: dict[str, str] = {}
        self._envelope: dict[str, Any] = {}
        self._prefixes: list[Prefixes] = [()]
        """Those that are declared inside each of them, after those of the document."""
        self._held_from = self._tags_held = 0
        self._has_dtd = False
        self._row_tag: str | None = None
        """The tag of the last row, while no other element has begun or ended since."""
        self._done: list[tuple[int, bytes] | Unreadable] = []
        # Unless the feed names a charset, the document's own declaration counts.
        self._is_recoded = file.content.encoding != "utf-8"
        self._parser = parser = expat.ParserCreate("utf-8" if self._is_recoded else None)
        parser.buffer_text = parser.specified_attributes = True
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._refuse_entity
        parser.StartDoctypeDeclHandler = self._note_dtd
        self._leave_row()
        # Where a DTD might declare it, the parser drops an unknown entity from an attribute. So
        # a second one is given no handler for tags, and then passes them on as they are written.
        self._tag_reader = tags = expat.ParserCreate("utf-8" if self._is_recoded else None)
        tags.DefaultHandler = self._check_tag
        tags.CharacterDataHandler = tags.CommentHandler = lambda _text: None

    @property
    def is_news_feed(self) -> bool:
        """Whether the rows are those of RSS or Atom, which list only the latest."""
        return self._rows_at in _FEEDS.values()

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
                is_prolog = not self._counts
                self._parser.Parse(chunk)
                if self._has_dtd or (is_prolog and not self._counts):
                    self._tag_reader.Parse(chunk)
                is_held = self._held_from < size
                self._tags_held = self._tags_held + chunk.count(b"<") if is_held else 0
                size += len(chunk)
                if size - self._held_from > HELD_BYTES_MAX or self._tags_held > _TAGS_MAX:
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
        self._file.picked[ENVELOPE] |= {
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
        parser = self._parser
        self._held_from = parser.CurrentByteIndex
        if name == self._row_tag:
            self._counts[self._rows_at] += 1
        elif self._enter(local(name), attributes):
            self._row_tag = name
        else:
            self._row_tag = None
            return
        builder, line = TreeBuilder(), parser.CurrentLineNumber
        row, close = builder.start(name, attributes), builder.end

        def end(tag: str) -> None:
            if close(tag) is row:
                self._leave_row()
                if self._builds:
                    self._done.append(self._finished(row, line))

        # Within a row, the parser hands all but the end tags straight to the builder.
        parser.StartElementHandler, parser.CharacterDataHandler = builder.start, builder.data
        parser.EndElementHandler = end

    def _leave_row(self) -> None:
        parser = self._parser
        parser.StartElementHandler, parser.CharacterDataHandler = self._start, self._text
        parser.EndElementHandler = self._end

    def _enter(self, name: str, attributes: dict[str, str]) -> bool:
        """Take an element that is in no row, and say whether it is a row."""
        path = f"{self._above[-1]}.{name}" if self._above else name
        if not self._above:
            self._file.picked[ROOT] = name
        self._rows_at = self._rows_at or ("" if self._above else _FEEDS.get(name, ""))
        if len(self._counts) < _PATHS_MAX or self._leads_to_rows(path):
            self._counts[path] += 1
        if path == self._rows_at:
            return True
        if len(self._above) > NESTING_MAX:
            raise PollFailed(f"the XML is nested more than {NESTING_MAX} levels deep")
        self._above.append(path)
        self._prefixes.append(self._prefixes[-1] + declared(attributes.items()))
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
        self._held_from = self._parser.CurrentByteIndex
        for path, before in self._texts.items():
            if len(before) < _VALUE_CHARS_MAX:
                self._texts[path] = (before + text)[:_VALUE_CHARS_MAX]

    def _end(self, _name: str) -> None:
        self._row_tag = None
        self._prefixes.pop()
        if (path := self._above.pop()) in self._texts:
            self._note(path, self._texts.pop(path).strip())

    def _finished(self, element: Element, line: int) -> tuple[int, bytes] | Unreadable:
        try:
            row = self._maker.row(element, self._prefixes[-1])
        except BadRow as error:
            return Unreadable(encode_exact([local(element.tag), element.attrib]), str(error), line)
        for name, (_, parent) in self._carry.items():
            if name in row:
                raise PollFailed(
                    f"the rows have their own `{name}`: choose another name in `carry`"
                )
            if (value := self._carried.get((name, self._counts[parent]))) is not None:
                row[name] = value
        return line, encode_exact(row)

    def _note(self, path: str, text: str) -> None:
        if path in _SOAP_FAULTS:
            raise PollFailed(f"the source reports a SOAP fault: {text[:500]}")
        if text and path in self._envelope:
            self._envelope[path] = text
        self._file.picked[path] = text
        for name, (at, parent) in self._carry.items():
            if at == path:
                self._carried.setdefault((name, self._counts[parent]), text)

    def _note_dtd(self, *_: object) -> None:
        self._has_dtd = True

    def _check_tag(self, markup: str) -> None:
        is_tag = markup.startswith("<") and not markup.startswith("<?")
        if is_tag and (entity := _UNKNOWN_ENTITY.search(markup)):
            raise _not_expanded(entity[1], self._tag_reader.CurrentLineNumber)

    def _refuse_entity(self, name: str, *_: object) -> None:
        raise _not_expanded(name, self._parser.CurrentLineNumber)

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


def _not_expanded(entity: str, line: int) -> PollFailed:
    return PollFailed(
        f"line {line}: the entity &{entity}; is not expanded, as none is but the five of XML "
        "itself: replace it with its text"
    )


class RowsNotFound(PollFailed):
    def __init__(self, cause: str, likely: str) -> None:
        such = f', such as "{likely}"' if likely else ""
        super().__init__(f"{cause}: set `rows_at` under [source] to the rows' element{such}")
        self.likely = likely
        """The first element that is repeated, or else the parent of the last."""
