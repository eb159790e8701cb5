"""Who may use the console, and under which host names."""

import hmac
import os
import re
import secrets
import threading
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple, Self

from streams.core.errors import SettingsError
from streams.feed.secrets import Secrets
from streams.service.log import log
from streams.store.ledger.decisions import current_user

TOKENS, HOSTS = "STREAMS_CONSOLE_TOKENS", "STREAMS_CONSOLE_HOSTS"
SESSION_SECONDS = 12 * 3600
SESSIONS_MAX = 100
"""For each token. One more sign-in ends its oldest session."""
_ENTRY = re.compile(r"([\w.@-]{1,64}):(viewer|operator):([!-~]{16,256})", re.ASCII)
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")


class Person(NamedTuple):
    name: str
    may_act: bool


class _Session(NamedTuple):
    token: str
    ends_at: float


class Access:
    """The tokens and their sessions. Sessions live in memory, so one that ended cannot return."""

    def __init__(self, tokens: dict[str, Person], hosts: frozenset[str] = frozenset()) -> None:
        self.own_token = None if tokens else secrets.token_hex(24)
        """Made where none was set, for the user who runs the console."""
        owner = Person(f"{current_user()} (console)", may_act=True)
        self.tokens = {self.own_token: owner} if self.own_token else tokens
        self._hosts = hosts
        self._sessions: dict[str, _Session] = {}
        self._lock = threading.Lock()

    @classmethod
    def from_environment(cls, address: str) -> Self:
        """Read the settings. A console that others can reach needs tokens with people's names."""
        tokens, errors = _read_tokens()
        if errors:
            raise errors[0]
        hosts = frozenset(_words(os.environ.get(HOSTS, "").lower()))
        if not tokens and (hosts or not _is_loopback(address)):
            raise SettingsError(
                f"others could reach a console on {min(hosts, default=address)!r}: set {TOKENS} to "
                "NAME:viewer:TOKEN or NAME:operator:TOKEN, separated by commas"
            )
        return cls(tokens, hosts)

    def reload(self) -> None:
        """Read the tokens again. Whatever cannot be read lets nobody in."""
        if self.own_token:
            return
        tokens, errors = _read_tokens()
        with self._lock:
            self.tokens = tokens
            self._sessions = {
                cookie: session
                for cookie, session in self._sessions.items()
                if session.token in tokens
            }
        for error in errors:
            log.error("console.token_refused", reason=str(error))
        log.info("console.tokens_read", tokens=len(tokens))

    def knows_host(self, header: str) -> bool:
        """A name that we were not told of may be another site's, pointed at our address."""
        if not (match := _HOST.fullmatch(header.lower())):
            return False
        name = match[1] or match[2]
        with suppress(ValueError):
            return bool(ip_address(name))
        return name == "localhost" or name in self._hosts

    def person(self, authorization: str | None, cookie: str | None) -> Person | None:
        """Return whom a request's header, or else its cookie, stands for at this moment."""
        if authorization is not None:
            scheme, _, given = authorization.partition(" ")
            if scheme.lower() == "bearer":
                return self.tokens.get(self._known(given))
        session = self._sessions.get(cookie or "")
        return self.tokens.get(session.token) if session and session.ends_at > time.time() else None

    def sign_in(self, given: str) -> str | None:
        """Begin a session, and return its cookie. None for an unknown token."""
        with self._lock:
            if not (token := self._known(given)):
                return None
            earlier = [name for name, one in self._sessions.items() if one.token == token]
            if len(earlier) >= SESSIONS_MAX:
                del self._sessions[earlier[0]]
            cookie = secrets.token_hex(24)
            self._sessions[cookie] = _Session(token, time.time() + SESSION_SECONDS)
        return cookie

    def sign_out(self, cookie: str | None) -> None:
        with self._lock:
            self._sessions.pop(cookie or "", None)

    def _known(self, given: str) -> str:
        typed = given.strip().encode()
        return next((one for one in self.tokens if hmac.compare_digest(one.encode(), typed)), "")


def _read_tokens() -> tuple[dict[str, Person], list[SettingsError]]:
    """Return the sound entries of the setting, and what is wrong with the others."""
    try:
        text = Secrets(Path()).fill(os.environ.get(TOKENS, ""))
    except SettingsError as error:
        return {}, [error]
    tokens: dict[str, Person] = {}
    errors = []
    lines = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
    for number, entry in enumerate(_words(" ".join(lines)), 1):
        if (match := _ENTRY.fullmatch(entry)) and match[3] not in tokens:
            tokens[match[3]] = Person(match[1], match[2] == "operator")
        else:
            errors.append(
                SettingsError(
                    f"{TOKENS}: entry {number} must be NAME:viewer:TOKEN or NAME:operator:TOKEN, "
                    "with a token of its own of 16 characters or more (`openssl rand -hex 24`)"
                )
            )
    return tokens, errors


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ip_address(address).is_loopback
    return address == "localhost"
