"""The `webhook` sink: signed requests as Standard Webhooks describes, or chat messages."""

import base64
import hmac
import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from http.client import responses
from typing import Any

import msgspec

from streams.clients.http.addresses import Call, ClientOptions, origin
from streams.clients.http.client import Client
from streams.clients.http.errors import RateLimited, RequestFailed
from streams.clients.http.waits import Pace, retry_after
from streams.core.errors import SettingsError, Unavailable
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import DeltaRecord, delta_object, identity
from streams.core.rows.canonical import decode_exact, encode_exact
from streams.core.rows.paths import lookup
from streams.delivery.sinks.sink import AskedToWait, Refused, Sink, SinkContext
from streams.feed.secrets import Secrets
from streams.feed.sink_settings import WebhookSettings
from streams.service.deadline import Expired

_ABOUT_THE_DELTA = {400, 409, 413, 422, 500}
"""Any other status says that the receiver, its address or our credentials are at fault."""
_REPLY_BYTES_MAX = 1 << 16
# A 401 is left to the client, which renews an OAuth token.
_STATUSES = frozenset(range(200, 600)) - {401}
_TEAMS_PER_SECOND = 4
_TEAMS_FAILURE = re.compile(rb"returned HTTP error ([45]\d\d)")
_GONE = ", so the sink has stopped: give it another `url`, or start it again"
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


class WebhookSink(Sink):
    """Posts deltas to a receiver and, through `post`, the events of `send = "findings"`."""

    batch_chars = 1 << 20

    def __init__(self, settings: WebhookSettings, context: SinkContext) -> None:
        self.batch_deltas = settings.batch or 1
        self.concurrency = settings.concurrency
        form = settings.format or ("slack" if settings.template else "standard")
        self.chat = None if form == "standard" else Chat(form, settings.template)
        self._settings = settings
        self._deadline = context.deadline
        self._secrets = Secrets(context.feed.folder)
        self._is_teams = form == "teams"
        self._pace = Pace(settings.requests_per_second or _TEAMS_PER_SECOND * self._is_teams)
        given = {name: getattr(settings, name) for name in ("url", "headers", "auth", "tls")}
        options = ClientOptions(**given, timeout=settings.timeout, retries=0)
        self._keys()
        self._client = Client(options, self._secrets)

    def wait_turn(self) -> None:
        server = origin(self._client.home())
        try:
            self._client.pace.wait(server, self._deadline.within(2 * self._settings.timeout))
        except RateLimited as error:
            raise AskedToWait(str(error), error.seconds) from None
        self._pace.wait(server, self._deadline)

    def deliver(self, deltas: list[DeltaRecord], position: SinkPosition) -> None:
        if deltas:
            ids = [delta.id for delta in deltas]
            message_id = identity("webhook/1", *ids) if self._settings.batch else ids[0]
            self.post(message_id, self._body(deltas))

    def post(self, message_id: str, body: dict[str, Any]) -> None:
        """Send one request, and raise unless the receiver has taken it."""
        status, wait = self._exchange(message_id, msgspec.json.encode(body))
        if 200 <= status < 300:
            return
        # Not the reply's own words, which may quote the row.
        answer = f"the receiver answered {status} {responses.get(status, '')}".rstrip()
        if status == 410:
            raise AskedToWait(answer + _GONE, math.inf)
        if wait is not None:
            raise AskedToWait(answer, wait)
        if status in _ABOUT_THE_DELTA:
            raise Refused(answer, final=False, may_be_outage=status == 500)
        advice = ": set `url` to where it leads" if status < 400 else ""
        raise Unavailable(answer + advice)

    def close(self) -> None:
        self._client.close()

    def _exchange(self, message_id: str, body: bytes) -> tuple[int, float | None]:
        """Return the reply's status, and the wait that it asks for."""
        headers = self._headers(message_id, body)
        call = Call(self._client.home(), "POST", body, headers, follow=False)
        try:
            deadline = self._deadline.within(2 * self._settings.timeout)
            return self._client.fetch(call, deadline, self._read_reply, _STATUSES)
        except RateLimited as error:
            raise AskedToWait(str(error), error.seconds) from None
        except RequestFailed as error:
            raise Unavailable(str(error).removesuffix(" (tried 1 time)")) from None
        except Expired:
            if self._deadline.expired:
                raise
            raise Unavailable("the receiver did not answer in time") from None

    def _read_reply(self, response: Any, chunks: Iterator[bytes]) -> tuple[int, float | None]:
        """The status counts, however the body ends. Only Teams puts its failures in a 200."""
        text = b""
        with suppress(RequestFailed, Expired):  # a reply that was read leaves its connection open
            all(len(text := text + chunk) < _REPLY_BYTES_MAX for chunk in chunks)
        failure = _TEAMS_FAILURE.search(text) if self._is_teams else None
        return int(failure[1]) if failure else response.status_code, retry_after(response.headers)

    def _body(self, deltas: list[DeltaRecord]) -> dict[str, Any]:
        if self.chat:
            return self.chat.body([self.chat.line(delta) for delta in deltas])
        events = [
            {"type": f"row.{delta.op}", "timestamp": delta.polled_at, "data": delta_object(delta)}
            for delta in deltas
        ]
        if self._settings.batch:
            return {"type": "row.batch", "timestamp": deltas[-1].polled_at, "data": events}
        return events[0]

    def _headers(self, message_id: str, body: bytes) -> dict[str, str]:
        now = str(int(time.time()))
        headers = {"Content-Type": "application/json"}
        headers |= {"webhook-id": message_id, "webhook-timestamp": now}
        signed = f"{message_id}.{now}.".encode() + body
        digests = [base64.b64encode(hmac.digest(key, signed, "sha256")) for key in self._keys()]
        if digests:
            headers["webhook-signature"] = " ".join(f"v1,{d.decode()}" for d in digests)
        return headers

    def _keys(self) -> list[bytes]:
        """Return the signing keys. While one is rotated there are two, with a space between."""
        keys = []
        for secret in self._secrets.fill(self._settings.secret or "").split():
            try:
                text = secret.removeprefix("whsec_").rstrip("=")
                key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
            except ValueError:
                key = b""
            if not key:
                raise SettingsError(
                    '`secret` must be whsec_ and then base64, as from: echo "whsec_$(openssl rand '
                    '-base64 32)"'
                )
            keys.append(key)
        return keys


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
