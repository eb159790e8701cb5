"""One XML element as a row: a child is a field, an attribute is `@name`, and values are text."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from html import escape
from typing import Any

TEXT_FIELD = "#text"
_SPACE = " \t\r\n"
_BREAK = re.compile("[\r\n]")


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
