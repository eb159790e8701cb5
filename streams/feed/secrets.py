"""Settings filled in with secrets and a scope, and messages with the secrets taken out again."""

import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from streams.core.errors import PollFailed, SettingsError
from streams.feed.tables import read_text

_FILE_CHARS_MAX = 1 << 16
# Tokens are renewed for ever. A secret that is still in use is remembered again.
_SPELLINGS_MAX = 4096
# Shorter values are taken out only where they stand alone, or no message could be read.
_DISTINCT_CHARS = 6
_QUOTED_CHARS_MAX = 80
PLACEHOLDER = re.compile(
    r"\$\{(?P<secret>(?:\{scope\}|[^}])*)\}|\{(?P<name>scope|cursor|document|from|to)\}"
)
_SCOPE = "{scope}"
_PASSWORD = re.compile(r"://[^/:@]*:([^/]+)@")


class Secrets:
    """Expands `${ENV_VAR}` and `${file:PATH}`, anew each time, and remembers what it gave out."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._spellings: dict[str, None] = {}
        self._lock = threading.Lock()

    def fill(
        self, template: str, values: Mapping[str, str] | None = None, is_address: bool = False
    ) -> str:
        """One pass over `template`, so that nothing filled in is itself expanded.

        In an address, each value is escaped, and so is a secret that stands for the password or
        for a parameter. A scope's own secret stays as it is unless `values` names the scope.
        """
        given = values or {}

        def replace(match: re.Match[str]) -> str:
            if name := match["name"]:
                escape = is_address and name in given
                return quote(given[name], safe="") if escape else given.get(name, match[0])
            if _SCOPE not in match["secret"]:
                secret = self.remember(self._read(match["secret"]))
            elif "scope" in given:
                secret = self.remember(self._read_scoped(match["secret"], given["scope"]))
            else:
                return match[0]
            before, after = template[: match.start()], template[match.end() :]
            is_password = before.endswith(":") and after.startswith("@")
            is_parameter = before.endswith("=") and "?" in before
            return (
                quote(secret, safe="") if is_address and (is_password or is_parameter) else secret
            )

        text = PLACEHOLDER.sub(replace, template)
        if password := _PASSWORD.search(text):
            self.remember(unquote(self.remember(password[1])))
        return text

    def fill_all(self, setting: Any, values: Mapping[str, str] | None = None) -> Any:
        """A copy of a table or list of settings, with each text in it filled in."""
        if isinstance(setting, dict):
            return {name: self.fill_all(item, values) for name, item in setting.items()}
        if isinstance(setting, list):
            return [self.fill_all(item, values) for item in setting]
        return self.fill(setting, values) if isinstance(setting, str) else setting

    def remember(self, secret: str) -> str:
        if secret and secret not in self._spellings:
            spellings = quote(secret), quote(secret, safe=""), quote_plus(secret)
            with self._lock:
                kept = list(self._spellings)[-_SPELLINGS_MAX:]
                self._spellings = dict.fromkeys([*kept, *spellings, repr(secret)[1:-1], secret])
        return secret

    def occur_in(self, text: str) -> bool:
        return any(len(secret) >= _DISTINCT_CHARS and secret in text for secret in self._spellings)

    def scrub(self, message: str) -> str:
        for secret in sorted(self._spellings, key=len, reverse=True):
            if len(secret) >= _DISTINCT_CHARS:
                message = message.replace(secret, "***")
            else:
                message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
        return message

    def describe(self, error: BaseException) -> str:
        """Another library's error, on one line and without secrets."""
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        return " ".join(self.scrub(text).split())[:500]

    @contextmanager
    def naming(self, where: str) -> Iterator[None]:
        """Put `where` before the message of a poll that fails."""
        try:
            yield
        except PollFailed as error:
            raise PollFailed(f"{where}: {self.scrub(str(error))}") from None

    def _read_scoped(self, name: str, scope: str) -> str:
        """A scope that lacks its secret fails its own poll, and no other scope's."""
        try:
            in_file = name.startswith("file:")
            return self._read(name.replace(_SCOPE, path_step(scope) if in_file else scope), in_file)
        except SettingsError as error:
            raise PollFailed(str(error)) from None

    def _read(self, name: str, may_be_file: bool = True) -> str:
        if not (may_be_file and name.startswith("file:")):
            if not os.environ.get(name):
                raise SettingsError(f"set the environment variable {name}: the feed file uses it")
            return os.environ[name].rstrip("\r\n")
        path = self.folder / name.removeprefix("file:")
        if not (secret := read_text(path, "the secret", _FILE_CHARS_MAX).strip()):
            raise SettingsError(f"{path}: the secret's file is empty")
        return secret


def has_scoped_secret(text: str) -> bool:
    return any(_SCOPE in (match["secret"] or "") for match in PLACEHOLDER.finditer(text))


def path_step(scope: str) -> str:
    """Return a scope as part of a path, which it must not lead out of."""
    if scope in (".", "..") or re.search(r"[/\\\0]|::", scope):
        raise PollFailed(f"the scope {scope!r} cannot be part of a path")
    return scope


def shown(address: str, scope: str = "") -> str:
    """An address as the feed file spells it, without the parts that may hold a credential."""
    if "://" in address:
        address = re.sub(r"(?<=://)[^/]*@|[?#].*", "", address)
    return address.replace("{scope}", scope)


def uncut(name: str) -> str:
    """A source's own text, for a message: all of it or none, since half a secret would stay in."""
    return name if len(name) <= _QUOTED_CHARS_MAX else "..."
