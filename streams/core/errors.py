"""The conditions that we report. Each message names the cause and, where there is one, the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class StreamsError(Exception):
    """The base of our errors. Only `Unavailable` and `PollFailed` are worth a retry."""

    def __str__(self) -> str:
        """Escape a lone surrogate or a NUL in a source's words: no topic or table takes them."""
        text = super().__str__().replace("\0", "\\x00")
        return text.encode("utf-8", "backslashreplace").decode()


class SettingsError(StreamsError):
    """A feed file, a connection setting or an argument is wrong: fix it, and do not retry."""


class Unavailable(StreamsError):
    """A server does not answer: try again later. Services wait and retry; commands stop."""


class Fenced(Unavailable):
    """The stored checkpoint is not the one that this worker last saw."""


class PollFailed(StreamsError):
    """The source could not be read to its end. The message holds no secret."""


class BadRow(StreamsError):
    """One row cannot be admitted. The message is its reason in quarantine."""


@contextmanager
def needing_extra(extra: str, who: str = "this feed") -> Iterator[None]:
    """Turn the failed import of an optional library into advice."""
    try:
        yield
    except ImportError as error:
        raise SettingsError(
            f"{who} needs {error.name}: pip install 'snapshot-streams[{extra}]'"
        ) from None
