"""The scopes of a feed: from a list, a file or a query."""

import re
from datetime import UTC, datetime

import msgspec

from streams.core.errors import SettingsError
from streams.feed.file import Feed
from streams.feed.secrets import has_scoped_secret
from streams.feed.source_settings import PythonSource, SqlSource
from streams.feed.tables import read_text
from streams.service.deadline import Deadline

SCOPES_MAX = 100_000
SCOPE_CHARS_MAX = 512
_READ_FOR_EACH_SCOPE = {
    "file": ("path",),
    "http": ("url", "headers", "params", "body", "auth"),
    "sql": ("params",),
    "python": ("options",),
    "command": ("command", "env", "config"),
}


def check_scoped(feed: Feed) -> None:
    """Refuse a source that would give every scope the same rows, or has none to fill in."""
    source = feed.source
    if feed.scopes and feed.scopes.feed == feed.name:
        raise SettingsError(f"{feed.path}: `feed` under [scopes] must name another feed")
    for name in ("from", "to") if feed.window else ():
        is_set = feed.window and name in feed.window.days(datetime.now(UTC))
        if not is_set and re.search(rf"(?<!\$)\{{{name}\}}", repr(source)):
            raise SettingsError(f"{feed.path}: [source] uses {{{name}}}: set it under [window]")
    _check_scoped_secrets(feed)
    if isinstance(source, PythonSource):
        return
    if isinstance(source, SqlSource):
        mark, used = ":scope", bool(re.search(r"(?<![:\w\\]):scope\b", source.query))
        used = used or has_scoped_secret(repr(source.params))
    else:
        mark, used = "{scope}", bool(re.search(r"(?<!\$)\{scope\}", repr(source)))
    if used and feed.scopes is None:
        raise SettingsError(f"{feed.path}: [source] uses {mark}, so add a [scopes] table")
    if feed.scopes and not used:
        raise SettingsError(f"{feed.path}: with [scopes], put {mark} where [source] needs it")


def _check_scoped_secrets(feed: Feed) -> None:
    """Refuse a scope's own secret in a setting that is read once for all scopes."""
    settings = msgspec.to_builtins(feed, enc_hook=str)
    source = settings.pop("source") or {}
    own = _READ_FOR_EACH_SCOPE.get(source.get("type", ""), ()) if feed.scopes else ()
    for name, setting in [*settings.items(), *source.items()]:
        if name not in own and has_scoped_secret(repr(setting)):
            advice = f"use it in {', '.join(own)}" if own else "only a source with [scopes] can"
            raise SettingsError(
                f"{feed.path}: `{name}` cannot have a secret for each scope: {advice}"
            )


def declared_scopes(feed: Feed, deadline: Deadline | None = None) -> list[str]:
    """The scopes in a list, a file or a query, each once. The last two are read anew each time."""
    settings = feed.scopes
    if settings is None:
        return [""]
    if settings.file is not None:
        lines = map(str.strip, read_text(feed.folder / settings.file, "the scopes").split("\n"))
        names = [line for line in lines if line and not line.startswith("#")]
    elif settings.query is not None:
        url = settings.url or (feed.source.url if isinstance(feed.source, SqlSource) else None)
        if url is None:
            raise SettingsError(f"{feed.path}: under [scopes], `query` needs its database's `url`")
        from streams.sources.sql import first_column

        names = first_column(feed, url, settings.query, SCOPES_MAX + 1, deadline or Deadline())
    else:
        names = [str(name) for name in settings.list or ()]
    if not 0 < len(names) <= SCOPES_MAX:
        raise SettingsError(f"{feed.path}: [scopes] must name from 1 to {SCOPES_MAX:,} scopes")
    for name in names:
        if not is_scope_name(name):
            raise SettingsError(
                f"{feed.path}: {name[:60]!r} cannot be a scope: "
                f"it takes from 1 to {SCOPE_CHARS_MAX} characters, and no control character"
            )
    return list(dict.fromkeys(names))


def is_scope_name(name: str) -> bool:
    return 0 < len(name) <= SCOPE_CHARS_MAX and not re.search(r"[\x00-\x1f\x7f]", name)
