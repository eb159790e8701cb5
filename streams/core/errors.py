"""The conditions that we report. Each message names the cause and, where there is one, the cure."""


class StreamsError(Exception):
    """Something failed, and trying again will not mend it."""


class SettingsError(StreamsError):
    """A feed file, a connection setting or an argument is wrong."""


class Unavailable(StreamsError):
    """A server is away. Services wait and try again; commands stop."""


class Fenced(Unavailable):
    """The stored checkpoint is not the one that this worker last saw."""


class PollFailed(StreamsError):
    """The source could not be read to its end. The message holds no secret."""


class BadRow(StreamsError):
    """One row cannot be admitted. The message is its reason in quarantine."""
