"""Documents that are fetched over HTTP, with the source's credentials where they belong."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import httpx2

from streams.clients.http.addresses import Call, address, join, origin
from streams.core.errors import BadRow, PollFailed, SettingsError
from streams.feed.file import Feed
from streams.feed.source_settings import DocumentSettings, HttpSource
from streams.sources.formats.items import ReadRequest, Source
from streams.sources.http import HttpReader, open_client, requesting

Result = TypeVar("Result")


class Downloads:
    def __init__(self, feed: Feed, settings: DocumentSettings, source: Source) -> None:
        self._template = settings.url
        if isinstance(source, HttpReader):
            self._client = source.client
        elif settings.url or settings.origins:
            self._client = open_client(feed, HttpSource(url=settings.url or settings.origins[0]))
        else:
            raise SettingsError(
                f"{feed.path}: under [documents], set `url`, `origins` or `folder`, "
                "to say where documents come from"
            )
        self._origins = {origin(address(text, self._client.secrets)) for text in settings.origins}

    def read(
        self, pointer: str, reading: ReadRequest, use: Callable[[Iterator[bytes]], Result]
    ) -> Result:
        client, values = self._client, reading.placeholders_and_cursor
        try:
            with requesting(reading) as deadline:
                call = Call(self._address(pointer, values), values=values)
                return client.fetch(call, deadline, lambda _, chunks: use(chunks))
        except (PollFailed, BadRow) as error:
            raise BadRow(client.secrets.scrub(str(error))) from None

    def _address(self, pointer: str, values: dict[str, str]) -> httpx2.URL:
        if self._template:
            return address(self._template, self._client.secrets, **values, document=pointer)
        home = self._client.home(values)
        url = join(home, pointer)
        if origin(url) not in {origin(home), *self._origins}:
            raise BadRow(f'to allow its server, add "{origin(url)}" to `origins`')
        return url
