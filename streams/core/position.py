"""How far a subscriber has come on one partition."""

import msgspec


class ReaderPosition(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """As JSON: the note on its committed offset or, embedded, its record in `positions`."""

    format: int
    epoch: int
    seq: int
    """The last delta that it has finished."""
    replay_to: int | None = None
    """After `streams replay`, the `seq` that it must reach again; until then, lag is intended."""
