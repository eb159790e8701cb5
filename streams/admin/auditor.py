"""The auditor: a service that verifies a feed's ledger, writes heads, and reconciles."""

import time
from collections.abc import Callable, Sequence
from itertools import islice

import msgspec

from streams.admin.reconcile import reconcile
from streams.core.errors import PollFailed
from streams.core.health import Finding, moment_text
from streams.core.protocol.chain import Head
from streams.core.protocol.records import PartitionId
from streams.feed.file import AuditSettings, Feed
from streams.modes.mode import Mode
from streams.monitor import verdicts
from streams.runtime.services import Launch, Makers
from streams.service.backoff import Backoff
from streams.service.deadline import Deadline
from streams.service.log import log
from streams.store.audit import heads
from streams.store.audit.heads import current_heads
from streams.store.audit.verify import Break, DecisionChain, Marks, Sweep, check_decisions, marks_of
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs, findings
from streams.store.ledger.findings import Audit

TURN_SECONDS = 2.0
_NEW_ENTRIES_A_TURN = 50_000
_EXAMPLES_MAX = 20
_LEASE_SECONDS = 86_400


class Auditor:
    """Runs a feed's checks while it holds the lease. Any other auditor stands by."""

    def __init__(self, launch: Launch) -> None:
        self.backoff = Backoff(launch.feed.name, "auditor", launch.stop)
        self._launch = launch

    def run(self) -> None:
        self.backoff.retry(self._session)

    def _session(self) -> None:
        launch, running = self._launch, Deadline(stop=self._launch.stop)
        with launch.mode.open_database(create=True) as database:
            for _ in running.tries(TURN_SECONDS):
                self.backoff.end()
                with database.lease(f"audit {launch.feed.name}", _LEASE_SECONDS) as ours:
                    if ours and epochs.latest(database, launch.feed.name):
                        checks = Checks(launch, database)
                        for _ in running.tries(TURN_SECONDS):
                            checks.turn(time.time())


class Checks:
    """Does what is due at each turn. It goes on from where the last auditor had come to."""

    def __init__(self, launch: Launch, database: Database) -> None:
        self._launch = launch
        self._name = name = launch.feed.name
        self._settings = launch.feed.audit or AuditSettings()
        self._database = database
        self._last = findings.last_audits(database, name)
        # Before its first turn, what is there counts as old.
        self._new = Sweep(name, self._marks("new") or marks_of(current_heads(database, name)))
        self._old = Sweep(name, self._marks("old"))
        self._old_ends: dict[PartitionId, Head] | None = None
        self._decisions = DecisionChain()
        self._new_is_sound = True
        self._broken = bool(findings.standing(database, name, "ledger_broken"))

    def turn(self, now: float) -> None:
        settings = self._settings
        caught_up = self._verify_new(now)
        if self._is_due("old", settings.verify_every, now) or self._old.sound:
            self._verify_old(now)
        is_due = settings.heads and self._is_due("head", settings.heads_every, now)
        if is_due and caught_up and not self._broken:
            self._write_head(now)
        if every := float(settings.reconcile_every or 0):
            last = self._last.get("reconcile")
            if last and last.result.get("unconfirmed"):
                every = min(every, verdicts.window(self._launch.feed))
            if self._is_due("reconcile", every, now):
                self._reconcile(now)

    def _verify_new(self, now: float) -> bool:
        database, before = self._database, marks_of(self._new.sound)
        ends = current_heads(database, self._name)
        caught_up = self._new.advance(database, ends, _NEW_ENTRIES_A_TURN)
        self._decisions.read(database, self._name)
        if breaks := [*self._new.result().breaks, *self._decisions.breaks()]:
            self._raise(breaks)
            # Afresh, so that a repair is noticed.
            self._new, self._decisions = Sweep(self._name, before), DecisionChain()
        elif (marks := marks_of(self._new.sound)) != before or "new" not in self._last:
            self._save("new", now, {"marks": marks})
        self._new_is_sound = not breaks
        return caught_up

    def _verify_old(self, now: float) -> None:
        """Make one step of a pass from the first entry up to those that were verified as new."""
        database = self._database
        self._old_ends = self._old_ends or dict(self._new.sound)
        limit = max(1, int(self._settings.entries_per_second * TURN_SECONDS))
        done = self._old.advance(database, self._old_ends, limit)
        verified = self._old.result()
        if done:
            chain = DecisionChain()
            verified.breaks += check_decisions(database, self._name, chain)
            if chain.sound.seq < self._decisions.sound.seq and not verified.breaks:
                verified.breaks.append(Break(0, 0, chain.sound.seq + 1, "it is gone", "decisions"))
        if verified.breaks:
            self._raise(verified.breaks)
        if not done:
            last = self._last.get("old")
            self._save("old", last.at if last else 0, {"marks": marks_of(self._old.sound)})
            return
        if self._broken and verified.ok and self._new_is_sound:
            findings.clear(database, self._name, "ledger_broken")
            self._broken = False
        self._save("old", now, {"ok": verified.ok, "entries": verified.entries})
        self._old, self._old_ends = Sweep(self._name, []), None

    def _write_head(self, now: float) -> None:
        feed, sign = self._launch.feed, self._settings.sign
        taken = heads.take(self._database, feed.name, feed.folder / sign if sign else None)
        try:
            name = heads.write(feed, self._settings, taken)
        except PollFailed as error:
            last = self._last.get("head")
            if not last or last.result.get("error") != str(error):
                log.error("head.not_written", feed=feed.name, reason=str(error))
                self._save("head", last.at if last else 0, {"error": str(error)})
            return
        self._save("head", now, {"place": name})

    def _reconcile(self, now: float) -> None:
        """Compare the source with the ledger. A difference counts once later polls have left it."""
        launch, database = self._launch, self._database
        try:
            compared = reconcile(launch.feed, launch.mode, launch.stop, documents=False)
        except PollFailed as error:
            log.error("reconcile.failed", feed=self._name, reason=str(error))
            return self._save("reconcile", now, {"error": str(error)})
        last = self._last.get("reconcile")
        known = last.result.get("examples", []) if last else []
        since = moment_text(last.at if last else now)
        examples = list(islice(compared.discrepancies(), _EXAMPLES_MAX))
        lasting = [
            example
            for example in examples
            if msgspec.to_builtins(example) in known
            and not (
                example.key
                and entries.knows(database, self._name, example.scope, example.key, since)
            )
        ]
        unconfirmed = (
            bool(examples) and not lasting and not (last and last.result.get("unconfirmed"))
        )
        more = {"examples": msgspec.to_builtins(examples), "unconfirmed": unconfirmed}
        self._save("reconcile", now, compared.summary() | more)
        if not lasting:
            findings.clear(database, self._name, "discrepancy")
            return None
        first = lasting[0]
        message = "the source, the ledger and the differ's state do not agree"
        cause = f"{first.kind} {first.key or ''}: {first.detail}"
        finding = Finding("discrepancy", message, cause, "streams reconcile FEED")
        return findings.store(database, self._name, finding)

    def _raise(self, breaks: Sequence[Break]) -> None:
        if not self._broken:
            self._broken = True
            log.error("ledger.broken", feed=self._name, reason=str(breaks[0]))
            step = "streams ledger verify FEED"
            finding = Finding("ledger_broken", "the ledger was altered", str(breaks[0]), step)
            findings.store(self._database, self._name, finding)

    def _is_due(self, name: str, every: float, now: float) -> bool:
        return name not in self._last or not 0 <= now - self._last[name].at < every

    def _marks(self, name: str) -> Marks:
        stored = self._last[name].result.get("marks", []) if name in self._last else []
        return msgspec.convert(stored, Marks)

    def _save(self, name: str, at: float, result: dict[str, object]) -> None:
        self._last[name] = Audit(at, result)
        findings.save_audit(self._database, self._name, name, self._last[name])


AUDIT_SERVICES: dict[str, Callable[[Feed, Mode], Makers]] = {
    "auditor": lambda feed, mode: {"auditor": Auditor},
    "declared auditor": lambda feed, mode: {"auditor": Auditor} if feed.audit else {},
}
"""Kinds of service beside `SERVICES`: for every feed, or for those with an [audit] table."""
