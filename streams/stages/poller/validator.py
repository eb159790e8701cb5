"""A feed's JSON Schema, applied to rows."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from streams.core.errors import SettingsError
from streams.core.rows.canonical import decode_exact

if TYPE_CHECKING:
    from streams.feed.file import Feed
_SCALARS = ("string", "integer", "number")
_REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}
_MESSAGE_CHARS_MAX = 300
_EXPONENT_MAX = 400
# Sources bend these, as with a time that has no zone, and schemas name them to describe a field.
_UNCHECKED_FORMATS = (
    *("date-time", "time", "duration", "hostname", "json-pointer", "relative-json-pointer"),
    *("uri", "uri-reference", "uri-template", "iri", "iri-reference"),
)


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


class SchemaValidator:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            text = path.read_text(encoding="utf-8-sig")
            schema = decode_exact(text)
        except OSError as error:
            raise SettingsError(f"{path}: cannot read the schema: {error.strerror}") from None
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise SettingsError(f"{path}: the schema is not JSON in UTF-8: {error}") from None
        if not isinstance(schema, dict):
            raise SettingsError(f"{path}: the schema must be a JSON object")
        self.digest = sha256(text.encode()).hexdigest()
        self._schema = schema
        self._value_checks: dict[str, Callable[[Any], bool]] = {}
        self._validator = _compiled(schema, path)

    def surely_passes(self, row: bytes) -> bool:
        try:
            return bool(self._validator.is_valid(_decode_modest(row)))
        except (ArithmeticError, RecursionError, ValueError):
            return False

    def can_check_alone(self, name: str) -> bool:
        """Whether `allows` can vouch for new values of this field in a row that has passed."""
        if (parts := parts_for(self._schema, name)) is None:
            return False
        draft = {"$schema": self._schema["$schema"]} if "$schema" in self._schema else {}
        with suppress(SettingsError):
            alone = _compiled(draft | {"items": {"allOf": [{}, *parts]}}, self.path)
            self._value_checks[name] = alone.is_valid
        return name in self._value_checks

    def allows(self, name: str, values: list[bytes]) -> bool:
        """Whether these JSON values pass all that the schema could ask of this field."""
        return self._value_checks[name](decode_exact(b"[%b]" % b",".join(values)))

    def problem(self, row: bytes) -> str | None:
        """Say why the row fails the schema, if it does."""
        try:
            fields = _decode_modest(row)
            if self._validator.is_valid(fields):
                return None
            error = next(self._validator.iter_errors(fields))
        except (ArithmeticError, RecursionError, ValueError) as failure:
            return f"the schema cannot be applied to the row ({type(failure).__name__})"
        return f"the row fails the schema: {_explain(error)}"


def open_validator(feed: "Feed") -> SchemaValidator | None:
    return None if feed.schema is None else SchemaValidator(feed.folder / feed.schema)


def _modest(text: str) -> Decimal:
    """jsonschema-rs would work out every digit of 1e999999999."""
    number = Decimal(text)
    if abs(number.adjusted()) > _EXPONENT_MAX:
        raise OverflowError
    return number


_decode_modest = msgspec.json.Decoder(float_hook=_modest).decode


def _compiled(schema: dict[str, Any], path: Path) -> Any:
    import jsonschema_rs

    unchecked = dict.fromkeys(_UNCHECKED_FORMATS, lambda _text: True)
    try:
        return jsonschema_rs.validator_for(
            schema, formats=unchecked, validate_formats=True, offline=True
        )
    except jsonschema_rs.ValidationError as error:
        cause = _explain(error)
        if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Referencing):
            cause += "; nothing is fetched, so put the target of each $ref under $defs"
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        cause = str(error)
    raise SettingsError(f"{path}: the schema is not valid: {cause}")


def _explain(error: Any) -> str:
    path, message = ".".join(map(str, error.instance_path)), str(error.message)
    if len(message) > _MESSAGE_CHARS_MAX:
        half = _MESSAGE_CHARS_MAX // 2
        message = f"{message[:half]} … {message[-half:]}"
    return f"{path}: {message}" if path else message
