"""Runs the production `ledger erase` on the stand-ins, and checks that the content stays away."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ops.simulation.scheduler import require
from ops.simulation.world import World
from streams.admin.erase import erase, lift
from streams.core.errors import StreamsError
from streams.core.protocol.erasure import Exclusion
from streams.stages.poller.poll import Polled, PollOptions
from streams.stages.poller.poller import Poller
from streams.store.db.database import json_text
from streams.store.ledger import entries, erasures, findings, polls

_NEVER = threading.Event()
_TURNS_ALLOWED = 600


def start_erasure(world: World, scope: str, name: str) -> bool:
    """It needs the scope's lease, and is killed and stalled as a poller is."""
    if not all(process.evicted for process in world.running(f"poller {scope}")):
        return False
    it, mode = Exclusion(scope, {"id": name}), _Mode(world)

    def run() -> None:
        world.erasing.add((scope, name))
        try:
            erase(world.feed, mode, it, _NEVER)
        except StreamsError as error:
            world.scheduler.note("the erasure of", name, "stopped:", error)
            return
        world.scheduler.note("erased", name)
        earlier = {started.poller for started in world.pollers.values()}
        earlier |= {process.name for process in world.scheduler.processes}
        require(not _polls_with_content(world, it), "an erased key's content is in the ledger", it)
        if mode.restores == world.scheduler.faults["ledger restored"]:
            world.erased[scope, name] = earlier, mode.restores

    world.start_poller(scope, PollOptions(erase=it.key_bytes), run)
    return True


def kept_out(world: World) -> list[Exclusion]:
    """Once all is calm: each erasure still stands, and only a poll from before it got past it."""
    excluded = erasures.excluded(world.database, world.feed.name)
    for (scope, name), (earlier, restores) in world.erased.items():
        it = Exclusion(scope, {"id": name})
        require(it.key_bytes in excluded, "an erased key is no longer kept out", it)
        pollers = {world.pollers[poll_id].poller for poll_id in _polls_with_content(world, it)}
        require(not pollers or it in unfinished(world), "content came back in silence", it)
        restored = restores < world.scheduler.faults["ledger restored"]
        require(restored or pollers <= earlier, "a later poll brought an erased key back", it)
    return list(excluded.values())


def unfinished(world: World) -> list[Exclusion]:
    """The erasures that `status` would ask to be run again."""
    database, feed = world.database, world.feed.name
    keys = {it.subject.encode() for it in findings.standing(database, feed, "erasure_unfinished")}
    keys |= {it.key_bytes for it in erasures.still_live(database, feed)}
    excluded = erasures.excluded(database, feed)
    return [Exclusion(it.scope, it.key) for key, it in excluded.items() if key in keys]


def let_in(world: World, it: Exclusion) -> None:
    lift(world.feed, _Mode(world), it, _NEVER)


def _polls_with_content(world: World, it: Exclusion) -> set[str]:
    condition, parameters = entries.at_key(world.feed.name, it.scope, it.key)
    sql = f"SELECT poll_id, before, after FROM entries WHERE {condition}"
    blank = {None, json_text(it.key)}
    return {poll for poll, *rows in world.database.query(sql, *parameters) if set(rows) - blank}


@contextmanager
def open_poller(feed: Any, mode: Any, stop: threading.Event, source: Any) -> Iterator[Poller]:
    world = mode.world
    yield Poller(feed, source, world.epoch, world.database, world, stop)


class _Mode:
    def __init__(self, world: World) -> None:
        self.world = world
        self.restores = world.scheduler.faults["ledger restored"]

    def open_database(self) -> Any:
        return nullcontext(self.world.database)

    def recall_erasures(self, database: Any, epoch: Any) -> None:
        """The stand-in for the ledger writer does that, as it meets each report."""

    def earlier_ledger(self, feed: str) -> None:
        return None

    def copies(self, feed: Any) -> dict[str, float]:
        return {}

    def poll_to_ledger(
        self, poller: Poller, scopes: list[str], options: PollOptions
    ) -> list[Polled]:
        world, scheduler = self.world, self.world.scheduler
        polled = poller.poll(scopes[0], options)
        give_up_at = scheduler.turn + _TURNS_ALLOWED

        def in_ledger() -> bool:
            reports = polls.of_polls(world.database, [polled.poll_id])
            heads = [entries.head(world.database, place).seq for place in world.epoch.partition_ids]
            whole = reports and len(reports) == reports[0].partitions
            return bool(whole) and all(heads[it.partition] >= it.seq for it in reports)

        while not in_ledger():
            if scheduler.turn > give_up_at:
                raise StreamsError("the ledger has not caught up")
            scheduler.sleep(20)
        return [polled]
