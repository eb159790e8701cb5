"""Brings a ledger that has just been opened to today's format, by the scripts in schemas/."""

from importlib.resources import files
from typing import TypeVar

from streams.core.errors import StreamsError
from streams.service.log import log
from streams.store.db.database import Database, NoLedger
from streams.store.ledger.chained_tables import adopt

Opened = TypeVar("Opened", bound=Database)


def migrated(database: Opened, *, create: bool) -> Opened:
    """Migrate a ledger, or with `create` set it up. If that fails, the database is closed."""
    try:
        _migrate(database, create)
    except BaseException:
        database.close()
        raise
    return database


def _migrate(database: Database, create: bool) -> None:
    folder = files("streams.schemas") / database.dialect
    scripts = sorted(folder.iterdir(), key=lambda script: script.name)
    version = database.version()
    if version > len(scripts):
        raise StreamsError(
            f"the ledger has format {version}, and this release knows {len(scripts)}: upgrade it"
        )
    if version == len(scripts):
        return
    if not (create or version):
        raise NoLedger("the ledger is not there yet: `streams run` or `ledger migrate` sets it up")
    with database.transaction("migrate"):
        version = database.version()
        for number, script in enumerate(scripts[version:], version + 1):
            database.apply_migration(script.read_text(encoding="utf-8"), number)
        if version == 1:
            adopt(database)
    if 0 < version < len(scripts):
        log.warning("ledger.migrated", reason="an earlier release can no longer open it")
