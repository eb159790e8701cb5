"""The `leases` table: who may poll a scope now. A lease holds no connection.

One thread renews all of a process's leases. A lease is free at once when its process has no
connection left, and after `LIFE_SECONDS` when that process is frozen or cut off.
"""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256

from streams.core.errors import StreamsError
from streams.service.deadline import Deadline
from streams.store.db.postgres_pool import Pool

LIFE_SECONDS = 20.0
_OVERTIME_SECONDS = 30
# A lease that a crash of the server loses is only free sooner, so nothing waits for the disk.
_NO_FLUSH = "RETURNING set_config('synchronous_commit', 'off', true)"
_UNTIL = "clock_timestamp() + make_interval(secs => %(life)s)"
_IS_FREE = """(leases.expires_at < clock_timestamp()
    OR coalesce(leases.process <> %(token)s AND pg_try_advisory_xact_lock(leases.process), false))
"""
_TAKE = f"""
    INSERT INTO leases VALUES (%(name)s, %(holder)s, %(process)s, {_UNTIL})
    ON CONFLICT (name_sha256) DO UPDATE
    SET holder = excluded.holder, process = excluded.process, expires_at = excluded.expires_at
    WHERE {_IS_FREE} {_NO_FLUSH}
"""
_IS_HELD = f"SELECT 1 FROM leases WHERE name_sha256 = %(name)s AND NOT {_IS_FREE}"
_RENEW = f"UPDATE leases SET expires_at = {_UNTIL} WHERE holder = ANY(%(holders)s) {_NO_FLUSH}"
_FREE = f"DELETE FROM leases WHERE name_sha256 = %(name)s AND holder = %(holder)s {_NO_FLUSH}"


class Leases:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._lock = threading.Lock()
        self._held: dict[str, Deadline] = {}
        self._unfreed: dict[str, str] = {}
        """By name, the holders that ended during an outage, and may still be in the table."""
        self._renewer: threading.Thread | None = None

    @contextmanager
    def hold(self, name: str, seconds: float) -> Iterator[bool]:
        """Whether we got the lease. It is not renewed much beyond `seconds`."""
        name = _hashed(name)
        if earlier := self._unfreed.pop(name, None):
            self._change(_FREE, name, earlier)
        holder = uuid.uuid4().hex
        if not self._change(_TAKE, name, holder):
            yield False
            return
        with self._lock:
            self._held[holder] = Deadline.after(seconds + _OVERTIME_SECONDS)
            if self._renewer is None:
                self._renewer = threading.Thread(target=self._renew, name="leases", daemon=True)
                self._renewer.start()
        try:
            yield True
        finally:
            with self._lock:
                del self._held[holder]
            with suppress(StreamsError):
                self._change(_FREE, name, holder)

    def is_held(self, name: str) -> bool:
        return self._run(_IS_HELD, name=_hashed(name))

    def _change(self, sql: str, name: str, holder: str) -> bool:
        try:
            return self._run(sql, name=name, holder=holder)
        except StreamsError:
            self._unfreed[name] = holder
            raise

    def _renew(self) -> None:
        while Deadline().sleep(LIFE_SECONDS / 4):
            with self._lock:
                if not self._held:
                    self._renewer = None
                    return
                holders = [holder for holder, end in self._held.items() if not end.expired]
            with suppress(StreamsError):  # each holder meets the outage in its own work
                self._run(_RENEW, holders=holders)

    def _run(self, sql: str, **given: object) -> bool:
        """Whether the statement met a row."""
        with self.pool.connection() as connection:
            token = self.pool.token
            process = token if connection.is_direct else None
            given |= {"life": LIFE_SECONDS, "token": token, "process": process}
            return bool(connection.execute(sql, given).fetchall())


def _hashed(name: str) -> str:
    return sha256(name.encode()).hexdigest()
