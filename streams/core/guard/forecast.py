"""Ties the guard's verdict to the state that the deletes are made in.

The guard judges a snapshot by a sample of the known keys, which is kept in the ledger's database.
After a restore, that sample may be of an older state. So the end marker says which sampled keys
the guard saw go, and the differ deletes only if its own state bears that out.
"""

from collections.abc import Iterable

from streams.core.guard.guard import EVERY_KEY, Census, Thresholds, key_hashes
from streams.core.protocol.messages import Forecast

UNFORESEEN = (
    "more known keys are missing than the delete guard knew of, as after a restore of the ledger. "
    "The next poll is judged by the differ's state"
)
_HASH_BYTES = 8


def forecast_of(census: Census, thresholds: Thresholds) -> Forecast | None:
    if census.known is None:
        return None
    missing = b"".join(value.to_bytes(_HASH_BYTES) for value in sorted(census.missing))
    return Forecast(bound=census.known.bound, missing=missing, slack=thresholds.min_count)


def holds(forecast: Forecast, unseen: Iterable[bytes], partitions: int) -> bool:
    """Whether the guard foresaw the deletes of one partition's `unseen` keys, or nearly all."""
    packed = forecast.missing
    starts = range(0, len(packed), _HASH_BYTES)
    foreseen = {int.from_bytes(packed[start : start + _HASH_BYTES]) for start in starts}
    surprises = sum(value not in foreseen for value in key_hashes(unseen, forecast.bound))
    return surprises * EVERY_KEY * partitions <= forecast.slack * forecast.bound
