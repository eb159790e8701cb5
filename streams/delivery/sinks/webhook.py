"""The `webhook` sink: one signed request at a time, as Standard Webhooks describes."""

import base64
import hmac
import time
from http.client import responses
from typing import Any

import msgspec

from streams.clients.http.addresses import Call, ClientOptions
from streams.clients.http.client import Client
from streams.clients.http.errors import RateLimited, RequestFailed
from streams.clients.http.waits import retry_after
from streams.core.errors import SettingsError, Unavailable
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import DeltaRecord, delta_object, identity
from streams.delivery.sinks.chat import ChatMessage
from streams.delivery.sinks.sink import AskedToWait, Refused, Sink, SinkContext
from streams.feed.secrets import Secrets
from streams.feed.sink_settings import WebhookSettings
from streams.service.deadline import Expired

_ABOUT_THE_DELTA = {400, 409, 413, 422, 500}
"""Any other status says that the receiver, its address or our credentials are at fault."""
_REPLY_BYTES_MAX = 1 << 16
# A 401 is left to the client, which renews an OAuth token.
_STATUSES = frozenset(range(200, 600)) - {401}


class WebhookSink(Sink):
    batch_chars = 1 << 20

    def __init__(self, settings: WebhookSettings, context: SinkContext) -> None:
        self.batch_deltas = settings.batch or 1
        self._settings = settings
        self._deadline = context.deadline
        self._secrets = Secrets(context.feed.folder)
        self._client: Client | None = None
        self._not_before = 0.0
        form = settings.format or ("slack" if settings.template else "standard")
        self._chat = None if form == "standard" else ChatMessage(form, settings.template)
        self._keys()
        self._connect().close()

    def deliver(self, deltas: list[DeltaRecord], position: SinkPosition) -> None:
        if not deltas:
            return
        if not self._deadline.sleep(max(self._not_before - time.monotonic(), 0)):
            raise Expired
        status, wait = self._post(deltas)
        if 200 <= status < 300:
            return
        # Not the reply's own words, which may quote the row.
        answer = f"the receiver answered {status} {responses.get(status, '')}".rstrip()
        if wait is not None:
            self._not_before = time.monotonic() + wait
            raise AskedToWait(answer, wait)
        if status in _ABOUT_THE_DELTA:
            raise Refused(answer, final=False)
        advice = ": set `url` to where it leads" if status < 400 else ""
        raise Unavailable(answer + advice)

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = None

    def _connect(self) -> Client:
        names = ("url", "headers", "auth", "tls", "timeout", "requests_per_second")
        given = {name: getattr(self._settings, name) for name in names}
        return Client(ClientOptions(**given, retries=0), self._secrets)

    def _post(self, deltas: list[DeltaRecord]) -> tuple[int, float | None]:
        """Return the reply's status, and the wait that it asks for."""
        client = self._client = self._client or self._connect()
        body = msgspec.json.encode(self._body(deltas))
        ids = [delta.id for delta in deltas]
        message_id = identity("webhook/1", *ids) if self._settings.batch else ids[0]
        call = Call(client.home(), "POST", body, self._headers(message_id, body), follow=False)

        def use(response: Any, chunks: Any) -> tuple[int, float | None]:
            room = _REPLY_BYTES_MAX  # a reply that was read leaves its connection open
            all((room := room - len(chunk)) > 0 for chunk in chunks)
            return response.status_code, retry_after(response.headers)

        try:
            deadline = self._deadline.within(2 * self._settings.timeout + self._pace_seconds)
            return client.fetch(call, deadline, use, _STATUSES)
        except RateLimited as error:
            raise AskedToWait(str(error), error.seconds) from None
        except RequestFailed as error:
            raise Unavailable(str(error).removesuffix(" (tried 1 time)")) from None
        except Expired:
            if self._deadline.expired:
                raise
            raise Unavailable("the receiver did not finish its answer in time") from None

    @property
    def _pace_seconds(self) -> float:
        rate = self._settings.requests_per_second
        return 1 / rate if rate else 0

    def _body(self, deltas: list[DeltaRecord]) -> dict[str, Any]:
        if self._chat:
            return self._chat.body(deltas)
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
