"""A delta as a Slack or Teams message, in which a row's text stays text."""

import re
from typing import Any

from streams.core.errors import SettingsError
from streams.core.protocol.records import DeltaRecord
from streams.core.rows.canonical import decode_exact, encode_exact
from streams.core.rows.paths import lookup

DEFAULT_TEMPLATE = "{feed}: {key} {op} {changes}"
_VALUE_CHARS_MAX = 300
_MESSAGE_CHARS_MAX = 12_000
_CHANGES_MAX = 10
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_WHOLE = ("feed", "scope", "op", "version", "polled_at", "id", "key", "changed_fields", "changes")
_ROWS = ("row", "before", "after", "key")
_SLACK_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class ChatMessage:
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

    def body(self, deltas: list[DeltaRecord]) -> dict[str, Any]:
        """Return one message, with a line for each delta that there is room for."""
        lines, room = [], _MESSAGE_CHARS_MAX
        for number, delta in enumerate(deltas):
            line = self._line(delta)[:_MESSAGE_CHARS_MAX]
            if (room := room - len(line)) < 0:
                lines.append(f"… and {len(deltas) - number:,} more")
                break
            lines.append(line)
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

    def _line(self, delta: DeltaRecord) -> str:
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
            text = " ".join(text.splitlines())  # or a row could forge another delta's line
            return text.translate(_SLACK_ESCAPES) if self._service == "slack" else text

        return _PLACEHOLDER.sub(fill, self._template).strip() or "(empty)"


def _text(value: Any) -> str:
    text = "" if value is None else value if type(value) is str else encode_exact(value).decode()
    return text if len(text) <= _VALUE_CHARS_MAX else text[:_VALUE_CHARS_MAX] + "…"
