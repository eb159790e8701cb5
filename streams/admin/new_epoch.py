"""Moving a feed to a new epoch."""

from msgspec.structs import replace

from streams.core.errors import SettingsError, StreamsError
from streams.feed.file import Feed
from streams.modes.mode import Mode
from streams.stages.poller.schedule import lease
from streams.store.ledger import epochs, erasures, holds
from streams.store.ledger.epochs import Epoch
from streams.store.tables import scopes


def leaving(epoch: Epoch, cluster: str | None) -> Epoch:
    """The epoch without its tie to `cluster`, which a person has named to confirm that."""
    if cluster not in (None, epoch.cluster):
        raise SettingsError(f"--leave-cluster: {epoch.feed} does not run on a cluster {cluster}")
    return replace(epoch, cluster=None) if cluster else epoch


def begin_epoch(feed: Feed, mode: Mode, *, force: bool, leave_cluster: str | None = None) -> Epoch:
    with mode.open_database() as database:
        old = leaving(
            epochs.with_cluster(database, epochs.required(database, feed.name)), leave_cluster
        )
        if feed.key != old.key_fields and holds.in_force(holds.events(database, feed.name)):
            raise StreamsError(
                f"{feed.name} has holds under its old key, which would no longer match. With the "
                "stages stopped, release them, begin the epoch, and add them under the new key"
            )
        if feed.key != old.key_fields and erasures.excluded(database, feed.name):
            raise StreamsError(
                f"{feed.name} keeps erased keys out, which would no longer match. With the stages "
                "stopped, `ledger erase --lift` them, begin the epoch, and erase them under the "
                "new key before the first poll"
            )
        for scope in scopes.polled(database, old):
            with lease(database, feed, scope) as free:
                if not free:
                    raise StreamsError(f"{feed.name} is being polled: stop its stages first")
        return mode.begin_epoch(feed, old, database, force=force)
