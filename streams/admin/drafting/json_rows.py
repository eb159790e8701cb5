"""Where the rows of a JSON document are, and which settings turn them into objects."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from streams.core.rows.paths import EACH
from streams.sources.formats.envelope import pick
from streams.sources.formats.json_document import column_names

_DEPTH_MAX = 5
_LOOKED_AT = 200
_PARENT_FIELDS_MAX = 4
ROW_LISTS = {
    *("features", "data", "results", "items", "records", "rows", "value", "values"),
    *("entries", "hits", "edges", "nodes"),
}
NOT_ROWS = re.compile(r"fields|columns|_?links?|errors|warnings|included|schema|.*facet.*")
_COLUMNS = re.compile(r".*(field|column|header|head|name|key)s?|cols")
_ID_LIKE = re.compile(r"[A-Z]{2,5}|.*\d{2}.*|\d")


@dataclass
class Rows:
    """One reading of a document."""

    settings: dict[str, Any]
    items: list[Any]
    """The members of the outermost list, which are what a source pages by."""

    @property
    def path(self) -> str:
        return str(self.settings.get("rows_at", ""))

    @property
    def promise(self) -> tuple[bool, int]:
        names = self.path.lower().split(".")
        is_usual = not self.path or names[-1] in ROW_LISTS or "edges" in names
        weight = 10 if is_usual and "name_as" not in self.settings else 1
        return not any(map(NOT_ROWS.fullmatch, names)), len(self.items) * weight


def find_rows(document: Any, rows_at: str | None) -> tuple[Rows | None, list[str]]:
    """Return the likeliest reading, and the paths of other lists that could be the rows."""
    if rows_at is not None:
        return _at_given_path(document, rows_at), []
    readings = sorted(
        _readings(document, document, "", 0), key=lambda reading: reading.promise, reverse=True
    )
    others = [rows.path for rows in readings if rows.items and rows.path]
    if readings and readings[0].promise[0] and not _is_detail(document, readings[0]):
        return _deepened(readings[0], others[bool(readings[0].path) :])
    return _single(document), others


def outside(document: Any, rows_at: str, above: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values beside the rows, by their paths."""
    if isinstance(document, list) and not above and rows_at.partition(".")[0].isdigit():
        document = {str(index): item for index, item in enumerate(document)}
    if rows_at and isinstance(document, dict) and above.count(".") <= _DEPTH_MAX:
        for name, value in document.items():
            if not isinstance(value, dict):
                yield above + name, value
            elif above + name != rows_at:
                yield from outside(value, rows_at, f"{above}{name}.")


def _readings(document: Any, node: Any, path: str, depth: int) -> Iterator[Rows]:
    at = {"rows_at": path} if path else {}
    if isinstance(node, list):
        if not path and len(node) == 2 and isinstance(node[0], dict) and _mostly(node[1], dict):
            yield Rows({"rows_at": "1"}, node[1])
        elif _mostly(node, list):
            if columns_at := _columns_at(document, path, node):
                yield Rows(at | {"columns_at": columns_at}, node[columns_at == _join(path, "0") :])
        elif _mostly(node, dict) or not path or (not node and _last(path) in ROW_LISTS):
            yield Rows(at, node)
    elif isinstance(node, dict):
        if _is_keyed(node):
            yield Rows(at | {"name_as": _free_name(list(node.values()))}, list(node.values()))
        elif _is_grouped(node):
            rows = [row for group in node.values() for row in group]
            each = _join(path, EACH)
            yield Rows({"rows_at": each, "carry": {_free_name(rows, "group"): each}}, rows)
        elif depth <= _DEPTH_MAX:
            for name, value in node.items():
                yield from _readings(document, value, _join(path, name), depth + 1)


def _at_given_path(document: Any, rows_at: str) -> Rows:
    """Add what a path that the user chose needs."""
    settings: dict[str, Any] = {"rows_at": rows_at}
    steps = rows_at.split(".")
    if EACH in steps:
        items = pick(document, ".".join(steps[: steps.index(EACH)]))
        carry = _parents_fields(document, "", steps)
        return Rows(
            settings | ({"carry": carry} if carry else {}), items if isinstance(items, list) else []
        )
    node = pick(document, rows_at)
    if _mostly(node, list) and (columns_at := _columns_at(document, rows_at, node)):
        settings["columns_at"] = columns_at
    elif isinstance(node, dict) and (_is_keyed(node) or _mostly(list(node.values()), dict)):
        settings["name_as"] = _free_name(list(node.values()))
    elif isinstance(node, dict):
        settings["single_row"] = True
    return Rows(settings, node if isinstance(node, list) else [])


def _deepened(rows: Rows, others: list[str]) -> tuple[Rows, list[str]]:
    """Go down through items that only wrap a row, or that only group a list of rows."""
    if rows.settings.keys() - {"rows_at"}:
        return rows, others
    path, items, carry = rows.path, rows.items, dict[str, str]()
    while items := [item for item in items[:_LOOKED_AT] if isinstance(item, dict)]:
        if all(
            "node" in item and item.keys() <= {"node", "cursor", "__typename"} for item in items
        ):
            path = _join(path, "*.node")
            break
        lists = [name for name in items[0] if all(isinstance(one.get(name), list) for one in items)]
        inner = {name: [row for item in items for row in item[name]] for name in lists}
        lists = [
            name for name in lists if _mostly(inner[name], dict) and not NOT_ROWS.fullmatch(name)
        ]
        if len(lists) != 1:
            break
        [name] = lists
        fields = list(dict.fromkeys(field for item in items for field in item if field != name))
        if (
            len(fields) > _PARENT_FIELDS_MAX
            or len(inner[name]) <= len(items)
            or not all(one[name] for one in items)
        ):
            others = [*others, _join(path, f"*.{name}")]
            break
        carry |= {_carried_name(path, f, inner[name]): _join(path, f"*.{f}") for f in fields}
        others = [*others, *filter(None, [path])]
        path, items = _join(path, f"*.{name}"), inner[name]
    settings = {"rows_at": path, "carry": carry}
    return Rows({name: value for name, value in settings.items() if value}, rows.items), others


def _parents_fields(node: Any, above: str, steps: list[str]) -> dict[str, str]:
    """Return a `carry` for the first few single values of each parent along a path."""
    if EACH not in steps[:-1]:
        return {}
    at = steps.index(EACH)
    path, parents = _join(above, ".".join(steps[:at])), pick(node, ".".join(steps[:at]))
    each = _join(path, EACH)
    if isinstance(parents, dict) and parents:
        parent, carry = next(iter(parents.values())), {_carried_name(path, "key", []): each}
    else:
        parent, carry = pick(parents, "0"), {}
    if isinstance(parent, dict) and steps[at + 1] != "node":
        singles = [name for name, value in parent.items() if not isinstance(value, dict | list)]
        singles.sort(key=lambda name: not re.search("(id|code|key)$", name.lower()))
        carry |= {_carried_name(path, f, []): f"{each}.{f}" for f in singles[:_PARENT_FIELDS_MAX]}
    return carry | _parents_fields(parent, each, steps[at + 1 :])


def _carried_name(path: str, field: str, rows: list[Any]) -> str:
    """Name a parent's field after its list: `id` of `hotels` is `hotel_id`."""
    parent = re.sub("s$", "", re.sub("ies$", "y", _last(path)))
    if not parent or _last(path) in ROW_LISTS:
        parent = "parent"
    is_plain = rows and not re.fullmatch("id|code|name|key|title|type", field.lower())
    return _free_name(rows, field if is_plain or field.startswith(parent) else f"{parent}_{field}")


def _single(document: Any) -> Rows | None:
    if not isinstance(document, dict):
        return None
    inner = [name for name, value in document.items() if isinstance(value, dict) and len(value) > 1]
    if len(inner) == 1 and (len(document) == 1 or inner[0] in ("data", "result", "item", "record")):
        return Rows({"rows_at": inner[0], "single_row": True}, [document[inner[0]]])
    return Rows({"single_row": True}, [document]) if len(document) > 1 else None


def _is_detail(document: Any, rows: Rows) -> bool:
    """Say whether these rows are only a short list within a document that is itself one row."""
    if not (isinstance(document, dict) and "id" in document and rows.path):
        return False
    return _last(rows.path) not in ROW_LISTS and len(rows.items) < len(document) - 2


def _columns_at(document: Any, path: str, lists: list[Any]) -> str | None:
    first = next(item for item in lists if isinstance(item, list))
    for at, value in outside(document, path):
        names = column_names(value)
        if at != path and names and len(names) == len(first) and _COLUMNS.fullmatch(_last(at)):
            return at
    names = column_names(lists[0])
    is_header = (
        names and len(set(names)) == len(names) and all(re.search(r"[^\W\d]", n) for n in names)
    )
    return _join(path, "0") if is_header else None


def _is_keyed(node: dict[str, Any]) -> bool:
    """Say whether an object's members are rows, under names that are data."""
    values = list(node.values())[:_LOOKED_AT]
    if len(values) < 2:
        return bool(values) and isinstance(values[0], dict) and next(iter(node)).isdigit()
    if all(isinstance(value, dict) and value for value in values):
        shared = set(values[0]).intersection(*values[1:])
        return len(shared) * 2 >= min(map(len, values))
    return _has_ids(node) and not any(isinstance(value, dict | list) for value in values)


def _is_grouped(node: dict[str, Any]) -> bool:
    return len(node) > 1 and _has_ids(node) and all(_mostly(group, dict) for group in node.values())


def _has_ids(node: dict[str, Any]) -> bool:
    return all(map(_ID_LIKE.fullmatch, list(node)[:_LOOKED_AT]))


def _mostly(items: Any, kind: type) -> bool:
    return (
        isinstance(items, list) and sum(isinstance(item, kind) for item in items) > len(items) / 2
    )


def _free_name(rows: list[Any], name: str = "key") -> str:
    while any(isinstance(row, dict) and name in row for row in rows):
        name = f"_{name}"
    return name


def _join(path: str, step: str) -> str:
    return f"{path}.{step}" if path and step else path or step


def _last(path: str) -> str:
    return path.rpartition(".")[2].lower()
