"""A key as a person types it."""

import re

from streams.core.errors import SettingsError
from streams.core.rows.reshaping import masked
from streams.feed.file import Feed
from streams.stages.poller.transform import mask_key


def named_key(feed: Feed, scope: str, parts: list[str]) -> dict[str, str]:
    if bool(scope) != (feed.scopes is not None):
        need = "has scopes: name one with --scope" if feed.scopes else "has no scopes"
        raise SettingsError(f"{feed.name} {need}")
    return as_stored(feed, named_parts(feed.key, parts))


def as_stored(feed: Feed, key: dict[str, str]) -> dict[str, str]:
    """The key with each part masked that the feed masks, unless it was typed as its hash."""
    return {
        name: masked(text, mask_key(feed))
        if feed.transform and feed.transform.masks(name) and not re.fullmatch("[0-9a-f]{64}", text)
        else text
        for name, text in key.items()
    }


def named_parts(fields: tuple[str, ...], parts: list[str]) -> dict[str, str]:
    if len(parts) != len(fields):
        raise SettingsError(f"give one value for each key field: {', '.join(fields)}")
    given = {name: text for name, equals, text in (p.partition("=") for p in parts) if equals}
    if given.keys() == set(fields):
        return {name: given[name] for name in fields}
    return dict(zip(fields, parts, strict=True))


def some_parts(fields: tuple[str, ...], parts: list[str]) -> dict[str, str]:
    """A whole key, or some of its fields as name=value."""
    given = {name: text for name, equals, text in (p.partition("=") for p in parts) if equals}
    if len(given) == len(parts) and given.keys() <= set(fields):
        return given
    return named_parts(fields, parts)
