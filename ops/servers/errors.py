"""The one exception of this package."""


class StackError(Exception):
    """A server or program could not be provided. The message is written for the user."""
