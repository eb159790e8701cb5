"""A delta as a Slack or Teams message, in which a row's text stays text."""

import re
from typing import Any

from streams.core.errors import SettingsError
from streams.core.protocol.records import DeltaRecord
from streams.core.rows.canonical import decode_exact, encode_exact
from streams.core.rows.paths import lookup

DEFAULT_TEMPLATE = "{feed}: {key} {op} {changes}"
_VALUE_CHARS_MAX = 300
_ROOM_BYTES = {"slack": 24_000, "teams": 26_000}
"""For the encoded lines of a message. Teams takes 28 KB, and JSON may spell a byte with six."""
_LINE_BYTES = {"slack": 0, "teams": 70}
_CHANGES_MAX = 10
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_WHOLE = ("feed", "scope", "op", "version", "polled_at", "id", "key", "changed_fields", "changes")
_ROWS = ("row", "before", "after", "key")
_SLACK_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class Chat:
    """Fills a template's `{placeholders}` in one pass, so that no value is itself expanded."""

    def __init__(self, service: str, template: str | None) -> None:
        self._service = service
        self._template = template or DEFAULT_TEMPLATE
        for name in (m[1] for m in _PLACEHOLDER.finditer(self._template) if m[1] is not None):
            row, _, path = name.partition(".")
            if name not in _WHOLE and not (row in _ROWS and path):
                known = [*_WHOLE, *(f"{row}.FIELD" for row in _ROWS)]
                raise SettingsError(
                    f"`template` has an unknown placeholder {{{name}}}: choose from "
                    f"{', '.join(known)}"
                )

    def text(self, lines: list[str]) -> dict[str, Any]:
        """Return a message of lines that no template has shaped."""
        return self.body([self._escaped(line) for line in lines])

    def body(self, lines: list[str]) -> dict[str, Any]:
        """Return one message, with as many of the lines as there is room for."""
        kept: list[str] = []
        room = _ROOM_BYTES[self._service]
        for number, line in enumerate(lines):
            line = line.encode()[: _ROOM_BYTES[self._service] // 6].decode(errors="ignore")
            if (room := room - len(encode_exact(line)) - _LINE_BYTES[self._service]) < 0 and kept:
                kept.append(f"… and {len(lines) - number:,} more")
                break
            kept.append(line)
        return self._message(kept)

    def _message(self, lines: list[str]) -> dict[str, Any]:
        if self._service == "slack":
            off = dict.fromkeys(("mrkdwn", "unfurl_links", "unfurl_media"), False)
            return {"text": "\n".join(lines), **off}
        # Unlike a TextBlock, a TextRun reads no Markdown.
        blocks = [
            {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": line}]}
            for line in lines
        ]
        card = {"type": "AdaptiveCard", "version": "1.2", "body": blocks}
        kind = "application/vnd.microsoft.card.adaptive"
        return {"type": "message", "attachments": [{"contentType": kind, "content": card}]}

    def line(self, delta: DeltaRecord) -> str:
        before, after = decode_exact(delta.before or "{}"), decode_exact(delta.after or "{}")
        rows = {"before": before, "after": after, "row": after or before, "key": delta.key}
        changes = (
            f"{name}: {_text(lookup(before, name))} → {_text(lookup(after, name))}"
            for name in delta.changed_fields[:_CHANGES_MAX]
        )
        made = {
            "key": " ".join(f"{name}={_text(part)}" for name, part in delta.key.items()),
            "changed_fields": ", ".join(delta.changed_fields),
            "changes": ", ".join(changes),
        }

        def fill(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            name, _, path = match[1].partition(".")
            if path:
                text = _text(lookup(rows[name], path))
            else:
                text = made[name] if name in made else str(getattr(delta, name))
            return self._escaped(text)

        return _PLACEHOLDER.sub(fill, self._template).strip() or "(empty)"

    def _escaped(self, text: str) -> str:
        text = " ".join(text.splitlines())  # or a row could forge another delta's line
        return text.translate(_SLACK_ESCAPES) if self._service == "slack" else text


def _text(value: Any) -> str:
    text = "" if value is None else value if type(value) is str else encode_exact(value).decode()
    return text if len(text) <= _VALUE_CHARS_MAX else text[:_VALUE_CHARS_MAX] + "…"
