"""Connections that a deadline can cut, and their TLS settings."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from weakref import WeakSet

import httpx2

from streams.core.errors import SettingsError
from streams.feed.secrets import Secrets
from streams.feed.source_settings import Tls
from streams.service.deadline import Deadline, Expired, in_thread
from streams.service.pool import IdleConnections

# OpenSSL's X509_V_ERR codes.
_UNKNOWN_ISSUER = {2, 18, 19, 20, 21}
_STRICT_CHECKS = range(78, 95)
_REST_SECONDS = 60


def tls_context(tls: Tls, secrets: Secrets, *, with_certificate: bool) -> ssl.SSLContext:
    ca, cert, key = (
        name and secrets.folder / secrets.fill(name) for name in (tls.ca, tls.cert, tls.key)
    )
    setting = "`ca`"
    try:
        context = ssl.create_default_context(cafile=ca) if ca else httpx2.create_ssl_context()
        setting = "`cert` and `key`"
        if cert and with_certificate:
            context.load_cert_chain(cert, key, secrets.fill(tls.password or ""))
    except OSError as error:
        raise SettingsError(f"cannot load {setting} in `tls`: {secrets.describe(error)}") from None
    return context


def certificate_problem(error: BaseException | None, tls: Tls) -> str | None:
    """Return what is wrong with the server's certificate, if that is what caused `error`."""
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    if error is None:
        return None
    problem = f"the server's certificate is not trusted: {getattr(error, 'verify_message', error)}"
    code = getattr(error, "verify_code", None)
    if code in _STRICT_CHECKS:
        return (
            f"{problem}; from version 3.13, Python refuses certificates that break RFC 5280, so "
            "issue it again (an authority needs -addext keyUsage=critical,keyCertSign)"
        )
    if code in _UNKNOWN_ISSUER and tls.ca:
        return f"{problem}; `ca` does not hold its authority, or an intermediate is missing"
    if code in _UNKNOWN_ISSUER:
        return f"{problem}; for a private authority, set `ca` in `tls`"
    return problem


class _Connection:
    """An httpx2 client that knows its sockets. Its own timeouts count for each read alone."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        self.client = httpx2.Client(verify=tls)
        self.is_cut = False
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._lock = threading.Lock()

    def trace(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith((".connect_tcp.complete", ".start_tls.complete")):
            with self._lock:
                self._sockets.add(details["return_value"].get_extra_info("socket"))
            if self.is_cut:
                self.cut()

    def cut(self) -> None:
        with self._lock:
            self.is_cut = True
            for opened in self._sockets:
                with suppress(OSError):
                    socket.socket.shutdown(opened, socket.SHUT_RDWR)

    def close(self) -> None:
        self.client.close()


class ConnectionPool:
    """Keeps connections open between requests. Safe to share between threads."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._idle = IdleConnections(_Connection.close, _REST_SECONDS)
        self._idle.join()

    @contextmanager
    def exchange(
        self, request: httpx2.Request, timeout: float, deadline: Deadline
    ) -> Iterator[httpx2.Response]:
        """Send a request, and yield its reply with the body unread.

        Connecting and the reply's headers share twice `timeout`, however slowly the bytes come.
        The body ends when the deadline expires, and may then look whole: check the deadline.
        """
        connection = self._idle.take() or _Connection(self._tls)
        timeouts = httpx2.Timeout(min(timeout, deadline.seconds_left)).as_dict()
        request.extensions = {"timeout": timeouts, "trace": connection.trace}
        # In a thread, since nothing interrupts a name look-up or a connect.
        sent = in_thread(lambda: connection.client.send(request, stream=True))
        try:
            try:
                response = deadline.within(2 * timeout).result(sent)
            except Expired:
                connection.cut()
                raise httpx2.ReadTimeout("the headers came too slowly") from None
            with closing(response), deadline.interrupting(connection.cut):
                yield response
        finally:
            if sent.done() and not connection.is_cut:
                self._idle.put(connection)
            else:
                sent.add_done_callback(lambda _: connection.close())

    def close(self) -> None:
        self._idle.leave()
