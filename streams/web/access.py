"""Who may use the console, and under which host names."""

import hmac
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple, Self

from streams.core.errors import SettingsError
from streams.feed.secrets import Secrets
from streams.store.ledger.decisions import current_user

TOKENS, HOSTS = "STREAMS_CONSOLE_TOKENS", "STREAMS_CONSOLE_HOSTS"
COOKIE = "streams_console"
SESSION_SECONDS = 12 * 3600
_ENTRY = re.compile(r"([\w.@-]{1,64}):(viewer|operator):([!-~]{16,256})", re.ASCII)
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")


class Person(NamedTuple):
    name: str
    may_act: bool


@dataclass(frozen=True, repr=False)
class Access:
    """Without tokens, whoever reaches the loopback port acts as the user who runs the console."""

    tokens: dict[str, Person]
    hosts: frozenset[str] = frozenset()

    @classmethod
    def from_environment(cls, address: str) -> Self:
        """Read the settings, and refuse those under which others could come in without a token."""
        tokens: dict[str, Person] = {}
        text = Secrets(Path()).fill(os.environ.get(TOKENS, ""))
        for number, entry in enumerate(_words(text), 1):
            match = _ENTRY.fullmatch(entry)
            if not match or match[3] in tokens:
                raise SettingsError(
                    f"{TOKENS}: entry {number} must be NAME:viewer:TOKEN or NAME:operator:TOKEN, "
                    "with a token of its own of 16 characters or more (`openssl rand -hex 24`)"
                )
            tokens[match[3]] = Person(match[1], match[2] == "operator")
        hosts = frozenset(_words(os.environ.get(HOSTS, "").lower()))
        if not tokens and (hosts or not _is_loopback(address)):
            raise SettingsError(
                f"others could reach a console on {min(hosts, default=address)!r}: set {TOKENS} to "
                "NAME:viewer:TOKEN or NAME:operator:TOKEN, separated by commas"
            )
        return cls(tokens, hosts)

    def knows_host(self, header: str) -> bool:
        """A name that we were not told of may be another site's, pointed at our address."""
        if not (match := _HOST.fullmatch(header.lower())):
            return False
        name = match[1] or match[2]
        with suppress(ValueError):
            return ip_address(name).is_loopback or bool(self.tokens)
        return name == "localhost" or name in self.hosts

    def person(self, authorization: str | None, session: str | None) -> Person | None:
        if not self.tokens:
            return Person(f"{current_user()} (console)", may_act=True)
        if authorization is not None:
            scheme, _, given = authorization.partition(" ")
            token = self._known(given) if scheme.lower() == "bearer" else None
            return self.tokens[token] if token else None
        ends = (session or "").partition(".")[0]
        if re.fullmatch("[0-9]{1,12}", ends) and int(ends) > time.time():
            for token, person in self.tokens.items():
                if hmac.compare_digest(_session(token, ends).encode(), (session or "").encode()):
                    return person
        return None

    def session_for(self, given: str) -> str | None:
        """A cookie's value. It does not hold the token, and ends when the token is withdrawn."""
        token = self._known(given)
        return token and _session(token, str(int(time.time()) + SESSION_SECONDS))

    def _known(self, given: str) -> str | None:
        typed = given.strip().encode()
        return next((it for it in self.tokens if hmac.compare_digest(it.encode(), typed)), None)


def _session(token: str, ends: str) -> str:
    return f"{ends}.{hmac.digest(token.encode(), f'session {ends}'.encode(), 'sha256').hex()}"


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ip_address(address).is_loopback
    return address == "localhost"
