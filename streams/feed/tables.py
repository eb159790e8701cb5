"""What every table of settings is made of."""

import re
from typing import Annotated

import msgspec

Positive = Annotated[int, msgspec.Meta(ge=1)]

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_PART = r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d) ?"


class Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of a feed file. A `ValueError` from `__post_init__` is shown to the user."""


class Duration(float):
    """Seconds, written as "90s", "5m" or "1h30m"."""

    @classmethod
    def parse(cls, text: object) -> "Duration":
        if not isinstance(text, str) or not re.fullmatch(f"(?:{_PART})+", text.strip()):
            raise ValueError(f'{text!r} is no duration: write it like "30s", "5m", "2h" or "1d"')
        seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_PART, text))
        if not 0 < seconds <= 36_500 * _SECONDS["d"]:
            raise ValueError("a duration must be more than zero, and at most 36500d")
        return cls(seconds)
