"""Finds the parts of a JSON Schema that can look at one field's value."""

from collections.abc import Iterator
from typing import Any

_SCALARS = ("string", "integer", "number")
_REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}


def parts_for(schema: dict[str, Any], name: str) -> list[dict[str, Any]] | None:
    """Every subschema that may apply to a member whose name ends in `name`, and perhaps more.

    Two rows that differ only in such members' values, all of which pass every one of these, get
    the same verdict. Returns None if that cannot be said, as where whole objects are compared.
    """
    parts: list[Any] = []
    for node in _objects(schema):
        if _compares_containers(node):
            return None
        parts += node.get("additionalProperties"), node.get("unevaluatedProperties")
        if isinstance(named := node.get("properties"), dict):
            parts += (part for field, part in named.items() if field.endswith(name))
        if isinstance(patterned := node.get("patternProperties"), dict):
            parts += patterned.values()
    parts = [part for part in parts if isinstance(part, dict)]
    return None if any(node.keys() & _REFERENCES for node in _objects(parts)) else parts


def _compares_containers(node: dict[str, Any]) -> bool:
    listed = node.get("enum")
    values = [node.get("const"), *(listed if isinstance(listed, list) else [])]
    items = node.get("items")
    of_scalars = isinstance(items, dict) and items.get("type") in _SCALARS
    if node.get("uniqueItems") and ("prefixItems" in node or not of_scalars):
        return True
    return any(isinstance(value, dict | list) for value in values)


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _objects(item)
