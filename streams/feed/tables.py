"""What settings are made of: a file of text, its tables, and the values that many of them take."""

import re
from pathlib import Path
from typing import Annotated

import msgspec

from streams.core.errors import SettingsError

Text = Annotated[str, msgspec.Meta(min_length=1)]
Positive = Annotated[int, msgspec.Meta(ge=1)]

FILE_CHARS_MAX = 16 << 20
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_PART = r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d) ?"


def read_text(path: Path, what: str, chars_max: int = FILE_CHARS_MAX) -> str:
    """Read a file that a person wrote. `what` is its name in a message, as in "the schema"."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(chars_max + 1)
    except OSError as error:
        raise SettingsError(f"{path}: cannot read {what}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path}: save {what} as UTF-8") from None
    if len(text) > chars_max:
        raise SettingsError(f"{path}: {what} may have at most {chars_max:,} characters")
    return text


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
