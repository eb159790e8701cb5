"""A source that cuts, shifts, drops columns and serves old copies, and then recovers.

The production poller and differ read it under default settings, and are killed in some polls. The
deltas must be those of the honest source: each one brings a known row to the true one.

Example: python -m ops.simulation.lies 200
"""

import json
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from hashlib import sha256
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from streams.feed.connections import Connections
from streams.feed.file import Feed
from streams.feed.source_settings import PythonSource
from streams.modes import choose_mode
from streams.runtime.pipeline import open_poller
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.items import (
    Counted,
    FileVersion,
    Inconsistent,
    Items,
    ReadRequest,
    Source,
)
from streams.stages.poller.poll import PollOptions
from streams.store.db.database import Database
from streams.store.ledger import entries

Row = dict[str, Any]
FILE_LIES = ("cut", "old copy")
PAGE_LIES = ("shift", "short of its count")
LIES = ("column absent", "column empty", "column renamed", "column retyped", "keys respelled")
_ROUNDS = 12
_PAGE_ROWS = 10
_WRITES_MAX = 30
"""About as many as a poll makes."""


class Liar(Source):
    """A file or a paged list. `lie` is how its reads go wrong. Rows shift in only one of them."""

    def __init__(self, random: Random) -> None:
        self.paged = random.random() < 0.5
        self.lie: str | None = None
        self._random = random
        self._last_id = random.choice([80, 200])
        self.rows = [self._row(number) for number in range(self._last_id)]
        self._copies = [list(self.rows)]

    def change(self) -> None:
        random, rows = self._random, self.rows
        for _ in range(random.randrange(4)):
            del rows[random.randrange(len(rows))]
        for at in random.sample(range(len(rows)), random.randrange(1, 6)):
            rows[at] = rows[at] | {"rate": rows[at]["rate"] + 1}
        for _ in range(random.randrange(4)):
            self._last_id += 1
            rows.insert(random.randrange(len(rows) - 20), self._row(self._last_id))
        self._copies.append(list(rows))

    def read(self, reading: ReadRequest) -> Items:
        lie, self.lie = self.lie, None if self.lie == "shift" else self.lie
        version = len(self._copies) - 1
        if lie == "old copy":
            version = self._random.randrange(version - 1)
        rows = self._told(lie, self._copies[version])
        lines = [json.dumps(row).encode() for row in rows]
        if not self.paged:
            digest = sha256(b"".join(lines)).hexdigest()
            yield FileVersion("rows.jsonl", version, sha256=digest, may_be_cut=True)
        yield RowBlock(lines)
        if self.paged:
            yield Inconsistent()
            yield Counted({"total": len(rows) + 5 * (lie == "short of its count")}, len(rows))

    def _row(self, number: int) -> Row:
        return {"id": f"{number:05}", "rate": self._random.randrange(100), "name": f"n{number}"}

    def _told(self, lie: str | None, rows: list[Row]) -> list[Row]:
        if lie == "cut":
            return rows[: -self._random.randrange(15, 40)]
        if lie == "shift":
            at = _PAGE_ROWS * self._random.randrange(1, len(rows) // _PAGE_ROWS)
            return rows[:at] + rows[at + 1 :]
        if lie == "short of its count":
            return rows[:20] + rows[25:]
        if lie == "keys respelled":
            return rows[:-15] + [row | {"id": str(int(row["id"]))} for row in rows[-15:]]
        return [self._reshaped(lie, dict(row)) for row in rows]

    def _reshaped(self, lie: str | None, row: Row) -> Row:
        if lie in ("column absent", "column renamed"):
            rate = row.pop("rate")
            return row | {"price": rate} if lie == "column renamed" else row
        wrong = {"column empty": None, "column retyped": str(row["rate"])}
        return row | {"rate": wrong.get(lie or "", row["rate"])}


class _Killed(BaseException):
    """The poller's process is dead."""


@contextmanager
def _dying(database: Database, random: Random, told: Counter[str]) -> Iterator[None]:
    """Kill the poller before some statement that writes. Nothing is written from then on."""
    execute, writes_left = database.execute, random.randrange(_WRITES_MAX)

    def mortal(sql: str, *parameters: Any) -> int:
        nonlocal writes_left
        if sql != "ROLLBACK" and (writes_left := writes_left - 1) < 0:
            raise _Killed
        return execute(sql, *parameters)

    with patch.object(database, "execute", mortal):
        try:
            yield
        except _Killed:
            told["poller killed"] += 1


def run_seed(seed: int, told: Counter[str]) -> str | None:
    """Poll one lying source, count its lies in `told`, and say what went wrong, if anything."""
    random, crashes = Random(seed), Random(f"crashes {seed}")
    source, known = Liar(random), dict[str, Row]()
    with TemporaryDirectory() as home:
        settings = PythonSource(function="simulated:liar")
        feed = Feed(name="feed", key=("id",), source=settings, path=Path(home, "feed.toml"))
        mode, seq = choose_mode(Connections(home=Path(home))), 0
        with closing(source), open_poller(feed, mode, threading.Event(), source) as poller:
            for number in range(_ROUNDS):
                source.change()
                lies = (*LIES, *(PAGE_LIES if source.paged else FILE_LIES))
                lie = random.choice(lies) if number and random.random() < 0.7 else None
                truth = {row["id"]: row for row in source.rows}
                polls = [(lie, False), (None, False)] if lie else [(None, False)]
                if number and crashes.random() < 0.4:
                    polls.insert(0, (crashes.choice([lie, None]), True))
                for source.lie, is_doomed in polls:
                    with _dying(poller.database, crashes, told) if is_doomed else nullcontext():
                        poller.poll("", PollOptions())
                    for page in entries.deltas_after(
                        poller.database, poller.epoch.partition_id(0), seq
                    ):
                        for delta in page:
                            seq, key = delta.seq, delta.key["id"]
                            after = json.loads(delta.after or "null")
                            if after != truth.get(key):
                                return f"after the lie {lie!r}, a false delta: {delta}"
                            known[key] = after
                if {key: row for key, row in known.items() if row} != truth:
                    return f"after the lie {lie!r}, the honest poll did not bring the rows in"
                told[lie or "no lie"] += 1
    return None


def main(seeds: int) -> int:
    told = Counter[str]()
    failures = {seed: problem for seed in range(seeds) if (problem := run_seed(seed, told))}
    for name, count in told.most_common():
        print(f"{count:12,}  {name}")
    for seed, problem in failures.items():
        print(f"seed {seed}: {problem}")
    print(f"{seeds:,} seeds, {len(failures):,} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
