"""Dotted paths into a row. `*` is each item of a list; a name that holds the dots wins."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

EACH = "*"


def _split(node: dict[str, Any], path: str) -> tuple[str, str | None] | None:
    """The longest name in `node` that starts `path`, and the rest of the path, if any."""
    if path in node:
        return path, None
    end = len(path)
    while (end := path.rfind(".", 0, end)) >= 0:
        if path[:end] in node:
            return path[:end], path[end + 1 :]
    return None


def locate(node: Any, path: str) -> list[tuple[Any, Any]]:
    """Every place that `path` names, as a container and an index into it."""
    if type(node) is dict:
        step = _split(node, path)
        if step is None:
            return []
        name, rest = step
        return [(node, name)] if rest is None else locate(node[name], rest)
    if type(node) is list:
        if path == EACH:
            return [(node, index) for index in range(len(node))]
        if path.startswith("*."):
            return [match for item in node for match in locate(item, path[2:])]
    return []


def lookup(node: Any, path: str) -> Any:
    """The first value at `path`, or None."""
    for container, index in locate(node, path):
        return container[index]
    return None


def project(node: Any, paths: Iterable[str]) -> Any:
    """The parts of `node` that `paths` name, in their nesting; `{}` if there are none."""
    if type(node) is list:
        if EACH in paths:
            return node
        inner = [path[2:] for path in paths if path.startswith("*.")]
        return [project(item, inner) for item in node] if inner else {}
    if type(node) is not dict:
        return {}
    kept = {}
    below = defaultdict(list)
    for path in paths:
        if step := _split(node, path):
            name, rest = step
            if rest is None:
                kept[name] = node[name]
            else:
                below[name].append(rest)
    for name, inner in below.items():
        if name not in kept and (part := project(node[name], inner)) != {}:
            kept[name] = part
    return kept


def listed(items: list[str], most: int = 8) -> str:
    """Join some items for a message, and count those that are too many."""
    more = len(items) - most
    return ", ".join(items[:most]) + (f" and {more:,} more" if more > 0 else "")


def named(paths: Iterable[str]) -> str:
    return listed([f"`{path}`" for path in paths])
