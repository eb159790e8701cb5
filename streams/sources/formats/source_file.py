"""What the reader of a format is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from streams.core.source_memory import SourceMemory
from streams.feed.source_settings import Formatted
from streams.sources.formats.columns import Columns
from streams.sources.formats.content import Content


@dataclass(frozen=True)
class SourceFile:
    """One file or reply, with the settings that say how to read it."""

    content: Content
    settings: Formatted
    columns: Columns
    wanted: Sequence[str] = ()
    """Paths outside the rows, such as the next page's cursor."""
    found: dict[str, Any] = field(default_factory=dict)
    """The reader puts the value at each of the `wanted` paths here."""

    @property
    def spellings(self) -> list[str]:
        return self.content.allowance.reading.spellings

    @property
    def memory(self) -> SourceMemory:
        return self.content.allowance.reading.memory
