"""What the reader of a scope learns in one poll, and needs in the next. It holds no row's value."""

from typing import Literal

import msgspec

DeclaredType = Literal[
    "boolean", "integer", "decimal", "float", "text", "date", "time", "timestamp", "timestamptz"
]


class XmlNames(msgspec.Struct, omit_defaults=True):
    """Which of the XML elements that share a name go by that name alone."""

    plain: dict[str, list[str]] = {}
    """By a field's path, the namespaces that need no prefix there. The row's own is `""`."""
    taken: set[str] = set()
    """The paths at which that is only another namespace, so that the row's own is marked."""
    merged: set[str] = set()
    """The paths at which release 0.1 stored the elements of several namespaces as one list."""
    prefixes: dict[str, str] = {}
    """Each namespace's prefix as it was first seen, since a writer may choose another each time."""


class SourceMemory(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The reader changes it in place, and the poller stores it, even after a poll that fails."""

    upgraded: bool = False
    """Whether release 0.1 stored the scope's rows, and no poll has read its source since."""
    as_before: set[str] = set()
    """See `reads_as_before`."""
    was_read: bool = False
    """Whether a poll has read the source to its end, and so has set what follows."""
    has_short_rows: bool = False
    """Whether a table has had a row with too few cells, or a line of words that stood alone."""
    file_times: dict[str, float] = {}
    """By a hash of its path, when each of a pattern's latest files was written. Oldest first."""
    sheet: str | None = None
    """The sheet of a workbook that the scope first read."""
    other_sheets: set[str] = set()
    """The sheets that were beside it, none of which is that sheet under a new name."""
    xml: XmlNames = msgspec.field(default_factory=XmlNames)
    decimal_marks: dict[str, str] = {}
    """By a path of `numbers` under [policy], the decimal mark that its values were read with."""
    types: dict[str, DeclaredType] = {}
    """The type of each column, where the source declares one."""
    arrow_schema: bytes | None = None
    """The columns of a frame or a Parquet file, as Arrow serialises them."""
    table_version: str | None = None
    """The version that a Singer tap last gave its stream, which is empty if it gave none."""
    topic_id: str | None = None
    topic_times: dict[int, tuple[int, int]] = {}
    """By partition of a Kafka source, an offset, and the least time that it and later ones get."""

    def reads_as_before(self, case: str) -> bool:
        """Say whether values of some `case` must be read as release 0.1 read them.

        That goes for each case that the source had at the upgrade, or its rows would all change.
        """
        if self.upgraded:
            self.as_before.add(case)
        return case in self.as_before
