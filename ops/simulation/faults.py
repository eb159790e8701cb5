"""What is done to a running world. Requests that go wrong are in the servers' stand-ins."""

import sys
from collections.abc import Callable
from typing import Literal
from zlib import crc32

from msgspec.structs import replace

from ops.simulation.erasure import start_erasure
from ops.simulation.world import POLICIES, Backup, World
from streams.clients.kafka.snapshot_wire import BLOCK
from streams.core.protocol.erasure import Exclusion
from streams.core.rows.keys import encode_key
from streams.stages.poller.poll import PollOptions
from streams.store.ledger import erasures, holds

Fault = Callable[[World], object]
"""It gives something false if it found nothing to act on."""


def _kill(*kinds: str) -> Fault:
    def kill(world: World) -> object:
        if victims := world.running(*kinds):
            world.scheduler.kill(world.scheduler.random.choice(victims))
        return victims

    return kill


def _evict(kind: str) -> Fault:
    def evict(world: World) -> object:
        """It stalls in mid-work, is replaced, and later goes on where it was."""
        scheduler = world.scheduler
        victims = [process for process in world.running(kind) if not process.awaited]
        if victims:
            victim = scheduler.random.choice(victims)
            victim.evicted = True
            victim.wakes_at = scheduler.turn + scheduler.between(0, scheduler.between(0, 150))
        return victims

    return evict


def _roll_back(world: World) -> object:
    world.redis.roll_back()
    return True


def _empty(world: World) -> object:
    world.redis.empty()
    return True


def _compact(world: World) -> object:
    world.redis.compacts_amid_read = True
    return True


def _delete_hash(world: World) -> object:
    data = world.redis.data
    names = [name for name in data if data[name] and name.split(":")[3] in ("digests", "entries")]
    return names and data.pop(world.scheduler.random.choice(names))


def back_up(world: World) -> object:
    world.database.execute("SAVEPOINT backup")
    world.backup = Backup(dict(world.written), world.table.saved())
    return True


def _restore(world: World) -> object:
    """The ledger goes back, and so may a snapshot source. Those who wrote to it are cut off."""
    if world.backup is None:
        back_up(world)
        return False
    for process in world.running("poller", "writer"):
        world.scheduler.kill(process)
    world.database.execute("ROLLBACK TO backup")
    world.written = dict(world.backup.written)
    if not world.cursor and world.scheduler.chance(0.7):
        world.table.revert(world.backup.source)
        if world.scheduler.chance(0.6):  # before the ledger writer has caught up
            for scope in world.scopes:
                world.start_poll(scope, PollOptions(rewind=True))
    return True


def _change_policy(world: World) -> object:
    world.feed = replace(world.feed, policy=world.scheduler.random.choice(POLICIES))
    return True


def toggle_hold(world: World, scope: str, name: str) -> object:
    held = encode_key(scope, [name]) in holds.in_force(holds.events(world.database, "feed", scope))
    action: Literal["add", "release"] = "release" if held else "add"
    event = holds.HoldEvent(action=action, scope=scope, key={"id": name}, reason="", by="")
    holds.record(world.database, "feed", event)
    return True


def _hold(world: World) -> object:
    choice = world.scheduler.random.choice
    return toggle_hold(world, choice(world.scopes), choice(world.table.ids[:2]))


def _erase(world: World) -> object:
    choice = world.scheduler.random.choice
    return start_erasure(world, choice(world.scopes), choice(world.table.ids[:3]))


def _jump(world: World) -> object:
    world.scheduler.now_ms += world.scheduler.random.choice([3_700_000, 4_300_000])
    return True


def _write_stray(world: World) -> object:
    scheduler = world.scheduler
    topic, number = scheduler.random.choice(list(world.broker.partitions))
    return world.broker.land(topic, number, None, scheduler.random.choice([None, b"stray"]))


def _damage(spoil: Callable[[World, bytes], bytes]) -> Fault:
    def damage(world: World) -> object:
        """The next block to land is spoiled on its way."""
        broker, land = world.broker, type(world.broker).land

        def spoiling(topic: str, number: int, key: bytes | None, value: bytes | None) -> int:
            if value and value.startswith(BLOCK.header):
                vars(broker).pop("land")
                value = spoil(world, value)
            return land(broker, topic, number, key, value)

        vars(broker)["land"] = spoiling
        return True

    return damage


def _with_bad_row(world: World, value: bytes) -> bytes:
    """One row loses its key, in a message that is otherwise sound."""
    block, choice = BLOCK.decode(value), world.scheduler.random.choice
    rows = block["rows"].split(b"\n")
    at = choice(range(len(rows)))
    rows[at] = choice([b"", rows[at][:-1], rows[at][:-2] + b"\xff}", b'{"value":1}'])
    for stamp in block["stamps"]:
        stamp["key"] += b"]" if stamp["index"] == at else b""
    body = BLOCK.encode(block | {"rows": b"\n".join(rows)})[:-4]
    return body + crc32(body).to_bytes(4)


def _with_bad_bytes(world: World, value: bytes) -> bytes:
    """It is cut short, or one of its rows comes to have another key."""
    return world.scheduler.random.choice([value[:-1], value.replace(b'"id": "a"', b'"id": "q"', 1)])


def _kill_in_block(world: World) -> object:
    """The next differ to publish several deltas of one block dies after some of them."""
    world.broker.cuts_next_block = True
    return True


def _expire_handled(world: World) -> object:
    """Retention as it should be: it takes what is reported, and what the ledger's backup has."""
    written = world.backup.written if world.backup else world.written
    scheduler = world.scheduler
    number = scheduler.between(0, world.epoch.partitions - 1)
    ends = {
        "snapshots": _reported(world, number),
        "deltas": min(written["deltas", number], _first_recent_delta(world, number)),
        "polls": written["polls", number],
    }
    for topic, end in ends.items():
        partition = world.broker.partitions[topic, number]
        if scheduler.chance(0.6):
            first = end if scheduler.chance(0.7) else scheduler.between(0, end)
            partition.first = max(partition.first, first)
    return any(ends.values())


def _reported(world: World, number: int) -> int:
    return max((report.resume_offset for report in world.records("polls", number)), default=0)


def _first_recent_delta(world: World, number: int) -> int:
    """A delta that the ledger stores blank outlasts the polls that were under way at the time."""
    partitions = world.broker.partitions
    deltas = partitions["deltas", number]
    is_at_rest = (
        not world.running("poller", "network")
        and _reported(world, number) == len(partitions["snapshots", number].messages)
        and world.written["polls", number] == len(partitions["polls", number].messages)
    )
    erasing = {encode_key(scope, [name]) for scope, name in world.erasing if not is_at_rest}
    recent = (one.offset() for one in deltas.messages[deltas.first :] if one.key() in erasing)
    return min(recent, default=len(deltas.messages))


def _expire_unhandled(world: World) -> object:
    """The differs were away for longer than the snapshots' retention."""
    scheduler = world.scheduler
    for kind in ("differ", "network"):
        for process in world.running(kind):
            scheduler.kill(process)
    partition = world.broker.partitions[
        "snapshots", scheduler.between(0, world.epoch.partitions - 1)
    ]
    partition.first = scheduler.between(partition.first, len(partition.messages))
    return True


def rebuild_amid_erasure(world: World, move: Callable[[], None]) -> None:
    """Lose the state while a key is live, blank in the ledger, and in a poll that is unhandled.

    Chance brings that about in one seed of thousands.
    """
    scheduler, scope, name = world.scheduler, world.scopes[0], world.table.ids[0]

    def run_only(*kinds: str) -> None:
        world.start_services()
        for process in scheduler.processes:
            process.wakes_at = 0 if process.role.startswith(kinds) else sys.maxsize
        while scheduler.step():
            for process in world.running(*kinds):
                process.wakes_at = 0

    def poll(*kinds: str) -> None:
        world.start_poll(scope, PollOptions(allow_deletes=True))
        run_only("poller", *kinds)

    for key in world.table.ids:
        world.table.edit(scope, key)
    poll("differ", "writer")
    if scheduler.chance(0.3):
        move()
    for number in range(world.epoch.partitions):
        world.broker.partitions["deltas", number].first = world.written["deltas", number]
    if scheduler.chance(0.8):
        world.table.edit(scope, name)
        poll("differ")
    _change_policy(world)
    if scheduler.chance(0.5):
        world.table.edit(scope, name)
    elif not world.cursor and scheduler.chance(0.4):
        world.table.remove(scope, name)
    poll()
    world.erasing.add((scope, name))
    erasures.begin(world.database, "feed", Exclusion(scope, {"id": name}), "it is running")
    run_only("writer")
    world.redis.empty()
    scheduler.fault("state lost amid an erasure")
    for process in scheduler.processes:
        process.wakes_at = 0
    start_erasure(world, scope, name)


FAULTS: dict[str, tuple[Fault, float]] = {
    "differ killed": (_kill("differ"), 5),
    "differ killed amid a block's deltas": (_kill_in_block, 4),
    "differ evicted": (_evict("differ"), 8),
    "poller killed": (_kill("poller"), 1),
    "poller overlapped": (_evict("poller"), 2),
    "reader killed": (_kill("writer", "reader"), 1),
    "ledger writer evicted": (_evict("writer"), 0.5),
    "Redis rolled back": (_roll_back, 3),
    "Redis emptied": (_empty, 2),
    "Redis hash deleted": (_delete_hash, 1.5),
    "digests compacted by another differ": (_compact, 2),
    "ledger backed up": (back_up, 0.5),
    "ledger restored": (_restore, 2.5),
    "policy changed": (_change_policy, 2),
    "hold added or released": (_hold, 1.5),
    "key erased": (_erase, 3),
    "clock jumped": (_jump, 0.4),
    "stray message": (_write_stray, 0.5),
    "row damaged": (_damage(_with_bad_row), 0.7),
    "block damaged": (_damage(_with_bad_bytes), 0.7),
    "retention": (_expire_handled, 2.5),
    "snapshots lost": (_expire_unhandled, 0.3),
}
