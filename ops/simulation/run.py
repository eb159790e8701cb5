"""One seed: polls under faults, then healing, then the checks."""

import math
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from traceback import format_exception
from typing import Any
from unittest.mock import patch

from ops.simulation import erasure
from ops.simulation.broker import Receiver
from ops.simulation.checks import Checks, check_against_source
from ops.simulation.faults import FAULTS, back_up, rebuild_amid_erasure, toggle_hold
from ops.simulation.move import move
from ops.simulation.safeguards import SAFEGUARDS
from ops.simulation.scheduler import Scheduler, Violation, require
from ops.simulation.world import World
from streams.core.errors import StreamsError
from streams.core.protocol import digests
from streams.stages.poller.poll import PollOptions
from streams.store.audit.verify import verify
from streams.store.db.database import Database
from streams.store.db.sqlite import Sqlite
from streams.store.ledger import holds
from streams.store.migrations import migrated

_TURNS_MAX = 8000
_DIRECTED_EVERY = 20
"""One seed in so many begins with `rebuild_amid_erasure`."""
_REWIND_AFTER = (
    *("snapshots lost", "row damaged", "block damaged", "policy changed"),
    *("key erased", "state lost amid an erasure"),
)
_CLOCKS = (
    "streams.sources.formats.items.time",
    "streams.service.deadline.datetime",
    "streams.stages.poller.cursor_poll.time",
    "streams.stages.poller.poll.datetime",
    "streams.stages.poller.poll.time",
)
_CHUNKS = (
    "streams.core.protocol.digests.PAGE_KEYS",
    "streams.core.protocol.digests.SEGMENTS_AT_ONCE",
    "streams.stages.differ.differ.DELETES_AT_ONCE",
    "streams.stages.differ.differ.STEP_DELTAS",
    "streams.stages.differ.partition_log.INHERITED_AT_ONCE",
)
Trace = Callable[[str], None] | None


@dataclass
class Result:
    totals: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    failures: dict[int, str] = field(default_factory=dict)

    def add(self, other: "Result") -> None:
        self.totals += other.totals
        self.faults += other.faults
        self.failures |= other.failures


def run_seeds(
    seeds: range, without: str | None = None, trace: Trace = None, *, stop_early: bool = False
) -> Result:
    result = Result()
    with _rig(without) as database:
        for seed in seeds:
            scheduler = Scheduler(seed, trace)
            # Chunks of a few keys, so that a few rows are enough to need several.
            chunk = scheduler.random.choice([1, 1, 2, 1000])
            for module, name in (size.rsplit(".", 1) for size in _CHUNKS):
                vars(sys.modules[module])[name] = chunk
            vars(digests)["WASTE_MIN"] = scheduler.random.choice([0, 100, 1000])
            for module, name in (clock.rsplit(".", 1) for clock in _CLOCKS):
                vars(sys.modules[module])[name] = scheduler
            database.execute("BEGIN")
            try:
                with closing(World(scheduler, database)) as world:
                    _run(world, result.totals, is_directed=seed % _DIRECTED_EVERY == 5)
            except (Violation, StreamsError) as error:
                result.failures[seed] = str(error)
            except Exception as error:
                result.failures[seed] = f"{error!r}\n{''.join(format_exception(error))}"
            database.execute("ROLLBACK")
            result.totals["seeds"] += 1
            result.faults += scheduler.faults
            if stop_early and result.failures:
                break
    return result


@contextmanager
def _rig(without: str | None) -> Iterator[Database]:
    """Each seed's ledger is a transaction that is rolled back, so it never leaves memory."""
    stand_ins: dict[str, Any] = {
        "streams.stages.differ.partition_log.Receiver": Receiver,
        "streams.admin.erase.open_poller": erasure.open_poller,
        "streams.store.db.sqlite.Sqlite.compact": lambda _: None,  # a seed is one transaction
        **dict.fromkeys((*_CLOCKS, *_CHUNKS, "streams.core.protocol.digests.WASTE_MIN")),
        "streams.stages.poller.batcher._BATCH_SECONDS": math.inf,
        "streams.service.log.hushed": {"sample.not_drawn", "deletes.not_listed"},
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        if without:
            stack.enter_context(SAFEGUARDS[without]())
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        yield stack.enter_context(migrated(Sqlite(Path(folder), create=True), create=True))


def _run(world: World, totals: Counter[str], *, is_directed: bool) -> None:
    def check(*, refused: bool = False) -> list[Checks]:
        world.scheduler.switch_rate = 0
        checks = [Checks(world, number) for number in range(world.epoch.partitions)]
        totals["deltas"] += sum(each.safety() for each in checks)
        for each in [] if refused else checks:
            each.progress()
        return checks

    def drain_for_move() -> None:
        switch_rate = world.scheduler.switch_rate
        _calm(world)
        _catch_up(world)
        world.inherited = [each.model for each in check()]
        world.scheduler.switch_rate = switch_rate

    def move_feed() -> None:
        world.scheduler.fault("feed moved")
        move(world, drain_for_move)

    try:
        if is_directed:
            rebuild_amid_erasure(world, move_feed)
        _storm(world)
        while world.epoch.number < 3 and world.scheduler.chance(0.2):
            move_feed()
            _storm(world)
        _heal(world)
    except StreamsError as error:
        if not (world.scheduler.faults["snapshots lost"] and "that gave it are gone" in str(error)):
            raise
        gaps = [each.has_gap() for each in check(refused=True)]
        require(any(gaps), "the differ stopped without cause")
        totals["refusals"] += 1
    else:
        check_against_source(world, check())
        if world.erasing:
            breaks = verify(world.database, world.feed.name).breaks
            require(not breaks, "the ledger does not verify after an erasure", *breaks)
    totals["polls"] += len(world.pollers)


def _storm(world: World) -> None:
    """Each seed has a mix of its own, since some faults hide others."""
    scheduler, random = world.scheduler, world.scheduler.random
    names = [name for name in FAULTS if scheduler.chance(0.6)] or list(FAULTS)
    weights = [FAULTS[name][1] for name in names]
    fault_rate = random.choice([0.02, 0.04, 0.07]) / scheduler.switch_rate**0.7
    poll_rate = random.choice([0.02, 0.1, 0.5])
    scheduler.error_rate = random.choice([0.005, 0.03, 0.06, 0.15])
    polls_left, turns_left, busy = scheduler.between(3, 7), scheduler.between(10, 80), False
    while polls_left or (turns_left := turns_left - 1):
        if scheduler.chance(fault_rate):
            (name,) = random.choices(names, weights)
            if FAULTS[name][0](world):
                scheduler.fault(name)
            world.start_services()
        if polls_left and (not busy or scheduler.chance(poll_rate)):
            scope = random.choice(world.scopes)
            if all(process.evicted for process in world.running(f"poller {scope}")):
                polls_left -= 1
                if "ledger restored" in names and len(world.table.rows[scope]) == 1:
                    back_up(world)  # the source is about to grow
                world.table.change(scope)
                world.start_poll(scope, PollOptions(allow_deletes=scheduler.chance(0.5)))
        busy = scheduler.step()
        if not busy or scheduler.chance(0.2):
            world.start_services()


def _calm(world: World) -> None:
    """No more faults. All that is stalled goes on, until it rests."""
    scheduler = world.scheduler
    scheduler.note("healing")
    scheduler.error_rate = 0
    vars(world.broker).pop("land", None)
    world.broker.cuts_next_block = world.redis.compacts_amid_read = False
    _drain(world)
    for process in scheduler.processes[:]:
        if process.evicted:
            scheduler.kill(process)
    scheduler.switch_rate = 0


def _heal(world: World) -> None:
    """Once all is calm, each scope gets one sound poll."""
    scheduler = world.scheduler
    _calm(world)
    world.table.commit(math.inf)
    for event in holds.in_force(holds.events(world.database, world.feed.name)).values():
        toggle_hold(world, event.scope, event.key["id"])
    _finish_erasures(world)
    rewind = world.cursor and any(scheduler.faults[name] for name in _REWIND_AFTER)
    # A restore shows only in reports, and a poll that it cut off gets one when the next begins.
    for _ in range(2 if scheduler.faults["ledger restored"] and not world.cursor else 1):
        for scope in world.scopes:
            world.start_poll(scope, PollOptions(allow_deletes=True, rewind=rewind))
        _drain(world)
    _catch_up(world)


def _finish_erasures(world: World) -> None:
    """Repeat those that a finding names, as an operator would. Then let each key in again."""
    erasure.kept_out(world)
    for _ in range(2):  # one that a restore cut off gets its report, and finding, from the next
        for it in erasure.unfinished(world):
            erasure.start_erasure(world, it.scope, it.key["id"])
            _drain(world)
    require(not erasure.unfinished(world), "an erasure cannot be finished")
    for it in erasure.kept_out(world):
        erasure.let_in(world, it)


def _catch_up(world: World) -> None:
    """Restart the differs: one with nothing to read does not notice that its state is gone."""
    for process in world.running("differ"):
        world.scheduler.kill(process)
    for number in range(world.epoch.partitions):
        with world.erasing_if_damaged(number):
            state = world.state(number)
            state.load()
            for scope in world.scopes:
                list(state.segments(scope))
    _drain(world)


def _drain(world: World) -> None:
    scheduler = world.scheduler
    while True:
        require(scheduler.turn < _TURNS_MAX, "the stages never come to rest")
        if not scheduler.step():
            world.start_services()
            for process in scheduler.processes:
                process.wakes_at = 0
            if not scheduler.step():
                return
