"""One XML element as a row: a child is a field, an attribute is `@name`, and values are text."""

import re
from collections.abc import Container, Iterable
from html import escape
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from streams.core.errors import BadRow
from streams.core.rows.canonical import NESTING_MAX
from streams.core.source_memory import SourceMemory

TEXT_FIELD = "#text"
_SPACE = " \t\r\n"
_BREAK = re.compile("[\r\n]")
_KEPT_MAX = 4096
_OWN = ""
Prefixes = tuple[tuple[str, str], ...]
"""The prefixes that are declared around an element, each with its namespace, outermost first."""


def local(name: str) -> str:
    return name.rpartition(":")[2]


def declared(attributes: Iterable[tuple[str, str]]) -> Prefixes:
    return tuple((name[6:], uri) for name, uri in attributes if name.partition(":")[0] == "xmlns")


def attribute_fields(attributes: dict[str, str]) -> dict[str, str]:
    """Name each attribute without its prefix, unless that would give two of them one name."""
    if ":" not in "".join(attributes):
        return {f"@{name}": text for name, text in attributes.items() if name != "xmlns"}
    kept = {name: text for name, text in attributes.items() if name.partition(":")[0] != "xmlns"}
    if len(set(map(local, kept))) < len(kept):
        return {f"@{name}": text for name, text in kept.items()}
    return {f"@{local(name)}": text for name, text in kept.items()}


class _Shape(NamedTuple):
    """The fields that some siblings give."""

    names: list[str]
    are_single: bool
    """Whether none of them is in a list."""
    marks: dict[str, str]


class RowMaker:
    """Makes the rows of one document.

    An element outside its row's namespace keeps a prefix where it would clash with a sibling, or
    where the scope has had its name from another namespace. One inside it has no prefix to keep,
    so in that last case a field `NAME.@xmlns` tells it apart.
    """

    def __init__(self, lists: Container[str], memory: SourceMemory, key: Container[str]) -> None:
        self._lists = lists
        """The paths, from the row, of the children that are lists even when single."""
        self._memory = memory
        self._key = key
        self._namespace = ""
        self._shapes: dict[tuple[object, ...], _Shape] = {}
        self._attribute_names: dict[tuple[object, ...], tuple[dict[str, str], dict[str, str]]] = {}

    def row(self, element: Element, prefixes: Prefixes) -> dict[str, Any]:
        """Raises `BadRow` for an element that is nested too deep."""
        if attributes := element.items():
            prefixes += declared(attributes)
        self._namespace = _namespace(element.tag, prefixes)
        value = self._value(element, "", prefixes, NESTING_MAX)
        return value if isinstance(value, dict) else {TEXT_FIELD: value}

    def _value(self, element: Element, above: str, prefixes: Prefixes, room: int) -> Any:
        fields: dict[str, Any] = (
            self._attributes(element, above, prefixes) if element.keys() else {}
        )
        children, text = list(element), element.text
        if not children:
            if text is None and fields.get("@nil") in ("true", "1") and len(fields) == 1:
                return None
            return _with_text(fields, text or "")
        _check_depth(room)
        if "".join([text or "", *[child.tail or "" for child in children]]).strip(_SPACE):
            # Where text and elements are mixed, their order matters, so they stay markup.
            return _with_text(fields, _markup(element, room))
        values: list[Any] = [child.text or "" for child in children]
        inner: list[int] = []
        declarations: dict[int, Prefixes] = {}
        if any(map(len, children)) or any(map(Element.keys, children)):
            inner = [at for at, child in enumerate(children) if len(child) or child.keys()]
            declarations = {at: own for at in inner if (own := declared(children[at].items()))}
        tags = [child.tag for child in children]
        names, are_single, marks = self._shape(tags, above, prefixes, declarations)
        fields |= marks
        if "\n" in (texts := "".join(values)) or "\r" in texts:
            values = list(map(_unindented, values))
        for at in inner:
            around = prefixes + declarations.get(at, ())
            values[at] = self._value(children[at], f"{above}{names[at]}.", around, room - 1)
        if are_single and not inner:
            fields.update(zip(names, values, strict=True))
            return fields
        return fields | self._grouped(names, values, above)

    def _attributes(self, element: Element, above: str, prefixes: Prefixes) -> dict[str, str]:
        """Name the attributes as elements are named. One without a prefix is the row's own."""
        attributes = element.attrib
        if not (named := self._attribute_names.get(known := (above, prefixes, *attributes))):
            tags = {tag: name for name, tag in attribute_fields({t: t for t in attributes}).items()}
            marks: dict[str, str] = {}
            for tag in (tag for tag, name in tags.items() if name == f"@{local(tag)}"):
                space = _namespace(tag, prefixes) if ":" in tag else _OWN
                tags[tag] = f"@{self._name(tag, space, f'{above}@', {space})}"
                if space == _OWN and self._is_taken(f"{above}@{tag}"):
                    marks[f"@{tag}.@xmlns"] = ""
            named = tags, marks
            if len(self._attribute_names) < _KEPT_MAX and len(tags) < _KEPT_MAX // 8:
                self._attribute_names[known] = named
        tags, marks = named
        return {name: attributes[tag] for tag, name in tags.items()} | marks

    def _grouped(self, names: list[str], values: list[Any], above: str) -> dict[str, Any]:
        groups: dict[str, list[Any]] = {}
        for name, value in zip(names, values, strict=True):
            groups.setdefault(name, []).append(value)
        fields: dict[str, Any] = {}
        for name, group in groups.items():
            if len(group) > 1 or above + name in self._lists:
                fields[name] = group
            elif isinstance(group[0], dict) and TEXT_FIELD in group[0]:
                # So that <guid isPermaLink="false">7</guid> is the same key as <guid>7</guid>.
                fields[name] = group[0].pop(TEXT_FIELD)
                fields |= {f"{name}.{attribute}": text for attribute, text in group[0].items()}
            else:
                fields[name] = group[0]
        return fields

    def _shape(
        self, tags: list[str], above: str, prefixes: Prefixes, declarations: dict[int, Prefixes]
    ) -> _Shape:
        known = (above, self._namespace, prefixes, *tags, *declarations.items())
        if shape := self._shapes.get(known):
            return shape
        uris = [_namespace(tag, prefixes + declarations.get(at, ())) for at, tag in enumerate(tags)]
        spaces = [_OWN if uri == self._namespace else uri or "(none)" for uri in uris]
        sharing: dict[str, set[str]] = {}
        for tag, space in zip(tags, spaces, strict=True):
            sharing.setdefault(local(tag), set()).add(space)
        names = [
            self._name(tag, space, above, sharing[local(tag)])
            for tag, space in zip(tags, spaces, strict=True)
        ]
        has_list = len(set(names)) < len(names) or any(above + n in self._lists for n in names)
        taken = (
            name for name in sharing if sharing[name] == {_OWN} and self._is_taken(above + name)
        )
        shape = _Shape(names, not has_list, {f"{name}.@xmlns": self._namespace for name in taken})
        if len(self._shapes) < _KEPT_MAX and len(tags) < _KEPT_MAX // 8:
            self._shapes[known] = shape
        return shape

    def _is_taken(self, path: str) -> bool:
        """Whether the scope has a plain name from another namespace than its rows'."""
        return path in self._memory.xml.taken

    def _name(self, tag: str, space: str, above: str, sharing: set[str]) -> str:
        """`sharing` holds the namespaces in which the element or a sibling has its local name."""
        seen, name = self._memory.xml, local(tag)
        path, is_clash = above + name, len(sharing) > 1
        plain = seen.plain.get(path, [])
        # Release 0.1 made a list of a clash, so a row with one in its key was never stored.
        if self._memory.upgraded and is_clash and path not in self._key:
            seen.merged.add(path)
        if space == _OWN or not is_clash:
            if not plain or (self._memory.upgraded and space not in plain):
                plain = [*plain, space]
                if len(seen.plain) < _KEPT_MAX:
                    seen.plain[path] = plain
                    (seen.taken.discard if _OWN in plain else seen.taken.add)(path)
            if space == _OWN or space in plain:
                return name
        if path in seen.merged:
            return name
        return f"{self._prefix(tag, space)}:{name}"

    def _prefix(self, tag: str, space: str) -> str:
        prefixes, given = self._memory.xml.prefixes, tag.rpartition(":")[0] or "ns"
        if space not in prefixes and len(prefixes) < _KEPT_MAX:
            prefixes[space] = f"{given}{len(prefixes) + 1}" if given in prefixes.values() else given
        return prefixes.get(space, given)


def _namespace(tag: str, prefixes: Prefixes) -> str:
    """Give an element's namespace. A prefix that nobody declared stands for itself."""
    prefix = tag.rpartition(":")[0]
    return dict(prefixes).get(prefix, prefix) if prefixes else prefix


def _check_depth(room: int) -> None:
    if room <= 1:
        raise BadRow(f"the row has more than {NESTING_MAX} levels of elements")


def _with_text(fields: dict[str, Any], text: str) -> Any:
    text = _unindented(text)
    return (fields | {TEXT_FIELD: text} if text else fields) if fields else text


def _unindented(text: str) -> str:
    """Drop the white space at each end, if it holds a line break."""
    if (core := text.strip(_SPACE)) == text:
        return text
    before, _, after = text.partition(core) if core else (text, "", "")
    return _kept(before) + core + _kept(after)


def _kept(space: str) -> str:
    return "" if _BREAK.search(space) else space


def _markup(element: Element, room: int) -> str:
    parts = [escape(element.text or "", quote=False)]
    for child in element:
        _check_depth(room)
        name, attributes = local(child.tag), sorted(attribute_fields(child.attrib).items())
        listed = "".join(f' {field[1:]}="{escape(text)}"' for field, text in attributes)
        parts.append(f"<{name}{listed}>{_markup(child, room - 1)}</{name}>")
        parts.append(escape(child.tail or "", quote=False))
    return "".join(parts)
