"""The HTTP client as a poll uses it: made from a feed's settings, and failing the poll."""

from collections.abc import Iterator
from contextlib import contextmanager

from streams.clients.http.addresses import Call
from streams.clients.http.client import Client
from streams.clients.http.errors import RateLimited, RequestFailed, TransientError
from streams.clients.http.options import ClientOptions
from streams.core.errors import PollFailed
from streams.feed.file import Feed
from streams.feed.secrets import Secrets
from streams.feed.source_settings import HttpSource
from streams.service.deadline import Deadline, Expired
from streams.service.log import log
from streams.sources.formats.items import ReadRequest


def open_client(feed: Feed, settings: HttpSource) -> Client:
    def log_retry(call: Call, error: TransientError) -> None:
        log.warning("source.retry", feed=feed.name, scope=call.values["scope"], reason=str(error))

    secrets = Secrets(feed.folder)
    secrets.fill_all([settings.params, settings.body])
    options = ClientOptions(
        url=settings.url,
        headers=settings.headers,
        # A next link may well leave out the parameters that hold a secret.
        params={name: item for name, item in settings.params.items() if "${" in str(item)},
        auth=settings.auth,
        tls=settings.tls,
        timeout=settings.timeout,
        retries=settings.retries,
        requests_per_second=settings.requests_per_second,
        quotes_errors=not feed.hides_values,
    )
    return Client(options, secrets, log_retry)


def template_values(reading: ReadRequest) -> dict[str, str]:
    """Return what the placeholders in an address, header, parameter or body stand for."""
    return reading.placeholders | {"cursor": reading.cursor or ""}


@contextmanager
def requesting(reading: ReadRequest) -> Iterator[Deadline]:
    """Yield the poll's deadline, and fail the poll if a request does."""
    try:
        yield Deadline(reading.deadline, reading.stop)
    except Expired:
        reading.check()
        raise PollFailed("the poll ran out of time: raise `poll_time` under [limits]") from None
    except RateLimited as error:
        raise PollFailed(f"{error}, which is past `poll_time` under [limits]") from None
    except RequestFailed as error:
        raise PollFailed(str(error)) from None
