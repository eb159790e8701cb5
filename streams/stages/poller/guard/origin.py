"""Which source a scope's rows came from, so that another one under the same name is noticed."""

from pathlib import Path

import msgspec

from streams.core.protocol.records import identity
from streams.feed.file import Feed
from streams.store.tables.scopes import Origin

_ADDRESS = ("type", "path", "url", "function", "command", "stream", "topic")
_SELECTION = ("query", "params", "body", "rows_at", "sheet", "config")


def origin_of(feed: Feed) -> Origin:
    """The source as the feed file spells it. A secret counts by its name, not by its value."""
    settings = msgspec.to_builtins(feed.source, enc_hook=float) or {}
    address, selection = (
        {name: settings[name] for name in names if settings.get(name)}
        for names in (_ADDRESS, _SELECTION)
    )
    if "url" in address:
        address["url"], _, selection["url"] = address["url"].partition("?")
    is_local = "://" not in address.get("path", address.get("url", "")).replace(":///", "")
    folder = (
        str(feed.folder.resolve()).encode(errors="replace").decode()
        if is_local and settings
        else ""
    )
    return Origin(identity(address), identity(selection), folder)


def is_elsewhere(last: Origin | None, now: Origin) -> bool:
    """Whether the rows come from another place. A folder that was moved is the same place."""
    if last is None:
        return False
    return last.address != now.address or (last.folder != now.folder and Path(last.folder).is_dir())


def has_changed(last: Origin | None, now: Origin) -> bool:
    """Whether the rows come from another place, or are selected in another way."""
    return last is not None and (is_elsewhere(last, now) or last.selection != now.selection)
