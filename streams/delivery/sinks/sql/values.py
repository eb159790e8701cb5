"""A field's values as a column takes them. What would be rounded or cut is refused."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from streams.core.errors import BadRow
from streams.core.rows.amounts import read_amount
from streams.core.rows.canonical import encode_exact
from streams.core.rows.instants import read_instant
from streams.core.rows.policy import Policy
from streams.delivery.sinks.sql.dialect import Dialect
from streams.feed.sink_settings import ColumnType

_SHORT_CHARS = 18
"""A decimal that is no longer than this fits every database."""
_NULL = type(None)
_BY_VALUES: list[tuple[set[type], tuple[ColumnType, ...]]] = [
    ({int, Decimal}, ("integer", "decimal", "float")),
    ({bool}, ("boolean",)),
    ({dict, list}, ("json",)),
]
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}
_ESCAPED_NUL = re.compile(r"(?<!\\)(?:\\\\)*\\u0000")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,39})(\.\d{1,40})?", re.ASCII)


class Misfit(Exception):
    """A value does not fit a type."""


class Converter:
    """Gives None, `int`, `float`, `bool`, or text: a decimal, an ISO time or date, or JSON."""

    def __init__(self, policy: Policy, dialect: Dialect) -> None:
        self._policy = policy
        self._dialect = dialect
        self._readers: dict[ColumnType, Callable[[Any], Any]] = {
            "integer": self._integer,
            "decimal": self._decimal,
            "float": self._float,
            "boolean": _boolean,
            "timestamp": self._timestamp,
            "date": self._date,
        }

    def column(
        self, kind: ColumnType, values: Sequence[Any], *, rounding: bool = False
    ) -> Sequence[Any]:
        """Convert one field's values, or raise `Misfit`. Only a float allows `rounding`."""
        kinds = set(map(type, values))
        if kind == "json":
            texts = [None if value is None else _json(value) for value in values]
            if not self._dialect.takes_nul and _ESCAPED_NUL.search("".join(filter(None, texts))):
                raise Misfit
            return texts
        if kind == "text":
            if not kinds <= {str, _NULL}:
                values = [v if v is None or type(v) is str else _json(v) for v in values]
            if not self._dialect.takes_nul and "\0" in "".join(filter(None, values)):
                raise Misfit
            return values
        if kind == "integer" and kinds == {int} and -(2**63) <= min(values) <= max(values) < 2**63:
            return values
        if kind == "decimal" and kinds <= {int, Decimal}:
            numbers = list(map(str, values))
            if max(map(len, numbers), default=0) <= _SHORT_CHARS and "E" not in "".join(numbers):
                return list(map(self._dialect.decimal, numbers))
        if kind == "boolean" and kinds <= {bool, _NULL}:
            return values
        read = self._rounded if rounding and kind == "float" else self._readers[kind]
        try:  # an empty cell is how a CSV file says null
            return [None if value is None or value == "" else read(value) for value in values]
        except (BadRow, ArithmeticError):
            raise Misfit from None

    def key_column(self, kind: ColumnType, parts: Sequence[str]) -> Sequence[Any]:
        """Convert key parts. Each must read back as it was, or two keys could become one."""
        values = self.column(kind, parts)
        if kind != "text" and list(map(str, values)) != list(parts):
            raise Misfit
        return values

    def guess(
        self, values: Sequence[Any], hint: ColumnType | None
    ) -> tuple[ColumnType | None, Sequence[Any]]:
        """Convert values to the first type that holds them, which is None if they are all null."""
        kinds = set(map(type, values)) - {_NULL}
        candidates: Iterable[ColumnType] = next(
            (types for allowed, types in _BY_VALUES if kinds and kinds <= allowed), ()
        )
        numbers: list[ColumnType] = ["decimal", "float"] if hint in ("integer", "decimal") else []
        kind: ColumnType
        text: ColumnType | None = "text" if kinds else None
        for kind in filter(None, [hint, *numbers, *candidates, text]):
            if kind != "integer" or Decimal not in kinds or kind == hint:
                with suppress(Misfit):
                    return kind, self.column(kind, values)
        if kinds:
            raise Misfit
        return None, values

    def _number(self, value: Any) -> Decimal:
        if type(value) in (int, Decimal):
            return Decimal(value)
        if type(value) is not str:
            raise Misfit
        if self._policy.decimal != "," and _PLAIN_NUMBER.fullmatch(value):
            return Decimal(value)
        amount = read_amount(value, self._policy.decimal)
        if amount is None or amount[1] not in ("", self._policy.currency):
            raise Misfit
        return Decimal(amount[0])

    def _integer(self, value: Any) -> int:
        number = self._number(value)
        if not -(2**63) <= number < 2**63 or number != number.to_integral_value():
            raise Misfit
        return int(number)

    def _decimal(self, value: Any) -> Any:
        number = self._number(value)
        text = str(number)
        if len(text) > _SHORT_CHARS or "E" in text:
            whole, fraction = self._dialect.decimal_digits
            _, digits, exponent = number.as_tuple()
            zeros = len(digits) - len("".join(map(str, digits)).rstrip("0"))
            if number and (number.adjusted() >= whole or -int(exponent) - zeros > fraction):
                raise Misfit
            text = format(number, "f") if number else "0"
        return self._dialect.decimal(text)

    def _float(self, value: Any) -> float:
        if Decimal(repr(result := self._rounded(value))) != self._number(value):
            raise Misfit
        return result

    def _rounded(self, value: Any) -> float:
        number = self._number(value)
        if math.isinf(result := float(number)) or (number and not result):
            raise Misfit
        return result

    def _instant(self, value: Any) -> str:
        instant = read_instant(value, self._policy.date_order) if type(value) is str else None
        if instant is None:
            raise Misfit
        return instant

    def _timestamp(self, value: Any) -> str:
        instant = self._instant(value)
        if len(instant.partition(".")[2]) - 1 > self._dialect.second_digits:
            raise Misfit
        return self._dialect.timestamp(instant)

    def _date(self, value: Any) -> str:
        date, _, time = self._instant(value).partition("T")
        if time != "00:00:00Z":
            raise Misfit
        return date


def is_plainly(kind: ColumnType, values: Sequence[Any]) -> bool:
    """Whether values fit a type that was only guessed. "007" may not become 7, nor 1 true."""
    if kind not in ("integer", "decimal", "float", "boolean"):
        return True
    kinds = set(map(type, values)) - {_NULL}
    if kind in ("integer", "decimal", "float") and str in kinds:
        return all(_PLAIN_NUMBER.fullmatch(value) for value in values if type(value) is str)
    return kind != "boolean" or kinds <= {bool}


def _boolean(value: Any) -> bool:
    truth = _BOOLEANS.get(str(value).strip().lower())
    if truth is None:
        raise Misfit
    return truth


def _json(value: Any) -> str:
    return encode_exact(value).decode()
