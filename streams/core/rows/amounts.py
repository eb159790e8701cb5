"""Numbers written as text, in the spellings of APIs and spreadsheets."""

import re

from streams.core.errors import BadRow
from streams.core.rows.canonical import number_text

LENGTH_MAX = 4300
_CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩₽₺₪]|[A-Z]{3}|kr\.?|zł"
_SHAPE = re.compile(
    rf"(?P<sign>[+-]?)\s*(?P<before>{_CURRENCY})?\s*(?P<inner_sign>[+-]?)"
    r"(?P<digits>[0-9.,](?:[0-9.,'’ ]*[0-9.,])?)(?P<exponent>[eE][+-]?[0-9]{1,8})?"
    rf"\s*(?P<after>%|{_CURRENCY})?(?P<late_sign>-?)"
)
_ORDINARY = re.compile(r"-?(?:0|[1-9][0-9]{0,19})(?:\.[0-9]{1,20})?")
"""Most amounts are spelled so, and need no more than their last zeros taken off."""
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'’ ])(?:\d{2,3}\1)*\d{3}")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_PLAIN = {**_FULL_WIDTH, ord("\u2212"): ord("-")}


def read_amount(text: str, decimal: str | None) -> tuple[str, str] | None:
    """The canonical number in `text` and its currency, if any; None if `text` is no number.

    `decimal` settles `1,234`, which is refused without it, and `1.234`.
    """
    if decimal != "," and _ORDINARY.fullmatch(text):
        short = text.rstrip("0").rstrip(".") if "." in text else text
        return "0" if short == "-0" else short, ""
    if len(text) > LENGTH_MAX:
        return None
    plain = " ".join(text.translate(_PLAIN).split())
    if plain.startswith("(") and plain.endswith(")"):
        plain = "-" + plain[1:-1].strip()
    match = _SHAPE.fullmatch(plain)
    if match is None:
        return None
    part = match.groupdict("")
    sign = part["sign"] + part["inner_sign"] + part["late_sign"]
    digits = _ungrouped(part["digits"], decimal)
    if digits is None or len(sign) > 1 or (part["before"] and part["after"]):
        return None
    exponent = int(part["exponent"][1:] or 0)
    if part["after"] == "%":
        return number_text(f"{sign}{digits}e{exponent - 2}"), ""
    return number_text(f"{sign}{digits}e{exponent}"), part["before"] or part["after"]


def _ungrouped(digits: str, decimal: str | None) -> str | None:
    """`digits` without its group separators, and with a point as its decimal mark."""
    at = max(digits.rfind("."), digits.rfind(","))
    whole, mark, fraction = digits, "", ""
    if at >= 0 and digits.count(digits[at]) == 1:
        whole, mark, fraction = digits[:at], digits[at], digits[at + 1 :]
    if mark and _GROUPED.fullmatch(digits):
        if mark == "," and decimal is None:
            raise BadRow(
                f'{digits!r} is ambiguous: under [policy], set decimal = "." if the comma '
                'separates thousands, or decimal = "," if it is the decimal mark'
            )
        if mark != (decimal or "."):
            return whole + fraction
    if _GROUPED.fullmatch(whole):
        whole = re.sub(r"\D", "", whole)
    return f"{whole}.{fraction}" if (whole + fraction).isdigit() else None
