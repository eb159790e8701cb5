"""A source that is a Python function, for whatever the other sources cannot reach."""

from collections.abc import Iterator, Mapping
from typing import Any

from streams.core.errors import PollFailed
from streams.feed.file import Feed
from streams.feed.secrets import Secrets
from streams.feed.source_settings import PythonSource
from streams.sources.detached import detached
from streams.sources.formats.content import Allowance
from streams.sources.formats.items import Items, ReadRequest, Source
from streams.sources.formats.values import as_items
from streams.sources.user_code import UserFunction


class PythonReader(Source):
    def __init__(self, feed: Feed, settings: PythonSource) -> None:
        self._feed = feed
        self._settings = settings
        self._secrets = Secrets(feed.folder)
        options = self._secrets.fill_all(settings.options)
        self._function = UserFunction(feed, settings.function, self._secrets)
        self._takes = {"scope", "cursor"} & self._function.signature.parameters.keys()
        if feed.scopes and "{scope}" not in repr(options):
            self._takes.add("scope")
        self._function.check_takes(named=options | dict.fromkeys(self._takes))

    @detached
    def read(self, reading: ReadRequest) -> Items:
        allowance = Allowance(reading, self._feed.limits.source_bytes)
        with self._secrets.naming(self._settings.function):
            yield from as_items(self._rows(reading), allowance, self._feed.cursor is not None)

    def _rows(self, reading: ReadRequest) -> Iterator[Any]:
        options = self._secrets.fill_all(self._settings.options, reading.placeholders)
        given = {name: getattr(reading, name) for name in self._takes}
        try:
            rows = self._function.call(**options, **given)
            if rows is None or isinstance(rows, Mapping | str | bytes):
                raise TypeError(f"it must yield rows, but returned {type(rows).__name__}")
            yield from rows
        except (Exception, SystemExit) as error:
            raise PollFailed(self._function.cause(error)) from None
