"""The poller's database role can follow another feed's keys, and cannot read that feed's rows."""

import threading

import psycopg
import pytest
from harness import ROOT

from streams.core.errors import SettingsError
from streams.core.protocol.delta_batch import batches_of
from streams.stages.poller.scope_list import ScopeList
from streams.store.db.postgres import PostgresServer
from streams.store.ledger import entries, epochs
from streams.store.ledger.epochs import Epoch
from streams.store.migrations import migrated
from streams.store.tables.scopes import ScopeRecord


def test_the_poller_reads_keys_and_no_rows(embedded, own_postgres):
    embedded.configure()  # the other fixture has written its own feed file here
    embedded.poll([{"id": "a"}, {"id": "b"}])
    embedded.poll([{"id": "a"}])
    with migrated(PostgresServer(own_postgres.url).open(), create=True) as database:
        epoch = epochs.begin(database, Epoch(feed=embedded.name, number=1, key_fields=("id",)))
        entries.append(database, epoch.partition_id(0), batches_of(embedded.ledger()))
    with psycopg.connect(own_postgres.url, autocommit=True) as connection:
        connection.execute((ROOT / "ops/grants.sql").read_text())
        connection.execute("CREATE ROLE poller LOGIN PASSWORD 'a-test' IN ROLE streams_poller")
    embedded.configure(f'[scopes]\nfeed = "{embedded.name}"')
    url = f"postgresql://poller:a-test@127.0.0.1:{own_postgres.port}/streams"
    with migrated(PostgresServer(url).open(), create=False) as database:
        assert ScopeList(embedded.feed, database).to_poll(epoch, threading.Event()) == ["a"]
        ScopeRecord(database, epoch, "b").forget()
        with pytest.raises(SettingsError, match="permission denied"):
            database.query("SELECT after FROM entries")
