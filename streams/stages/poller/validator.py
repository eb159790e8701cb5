"""A feed's JSON Schema, applied to rows."""

from decimal import Decimal
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from streams.core.errors import SettingsError
from streams.core.rows.canonical import NOT_JSON, decode_exact
from streams.feed.tables import read_text

if TYPE_CHECKING:
    from streams.feed.file import Feed

_MESSAGE_CHARS_MAX = 300
_EXPONENT_MAX = 400
_FLOAT_DIGITS = 15
# Sources bend these, as with a time that has no zone, and schemas name them to describe a field.
_UNCHECKED_FORMATS = (
    *("date-time", "time", "duration", "hostname", "json-pointer", "relative-json-pointer"),
    *("uri", "uri-reference", "uri-template", "iri", "iri-reference"),
)


class SchemaValidator:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = read_text(path, "the schema")
        try:
            schema = decode_exact(text)
        except NOT_JSON as error:
            raise SettingsError(f"{path}: the schema is not JSON: {error}") from None
        if not isinstance(schema, dict):
            raise SettingsError(f"{path}: the schema must be a JSON object")
        self.schema: dict[str, Any] = schema
        self.digest = sha256(text.encode()).hexdigest()
        self._validator = _compiled(schema, path)

    def passes(self, rows: list[bytes]) -> list[bool]:
        """For each row, whether it surely passes. `problem` has the last word on the others."""
        try:
            return list(map(self._validator.is_valid, map(_decode_modest, rows)))
        except (ArithmeticError, RecursionError, ValueError):
            return [self.problem(row) is None for row in rows]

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


def declared_fields(feed: "Feed") -> dict[str, tuple[str, str]]:
    """Give the `type` and `format` of the schema's top-level fields. Of several types, none."""
    validator, fields = open_validator(feed), {}
    for name, given in validator.schema.get("properties", {}).items() if validator else ():
        rule = given if isinstance(given, dict) else {}
        kinds = rule.get("type", [])
        kinds = {kinds} if isinstance(kinds, str) else set(kinds) - {"null"}
        fields[name] = kinds.pop() if len(kinds) == 1 else "", rule.get("format", "")
    return fields


def open_validator(feed: "Feed") -> SchemaValidator | None:
    return None if feed.schema is None else SchemaValidator(feed.folder / feed.schema)


def _modest(text: str) -> Decimal | float:
    """Read a number, unless it is like 1e999999999: jsonschema-rs would work out every digit."""
    if len(text) <= _FLOAT_DIGITS and "e" not in text and "E" not in text:
        return float(text)  # which it checks faster, and by these same digits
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
