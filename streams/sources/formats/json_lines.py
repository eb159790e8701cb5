"""JSON Lines: each line is a row, passed on unparsed."""

from itertools import compress

from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.footers import skipper
from streams.sources.formats.items import Items, NoLineEnd
from streams.sources.formats.source_file import SourceFile


def read(file: SourceFile) -> Items:
    first, skips = 1, skipper(file.settings.skip_lines)
    for text in file.content.blocks():
        records = text.splitlines()
        lines: range | list[int] = range(first, first + len(records))
        first += len(records)
        has_fence = b"```" in text or b"~~~" in text
        if file.settings.skip_lines or has_fence or not all(map(bytes.strip, records)):
            kept = [bool(r.strip()) and not skips(r.decode(errors="replace")) for r in records]
            lines, records = list(compress(lines, kept)), list(compress(records, kept))
        if records and not text.endswith(b"\n"):  # such a block is the last line alone
            yield NoLineEnd()
        if records:
            yield RowBlock(records, lines, encoding=file.content.encoding)
