"""The ledger's connections: shared, never trusted when silent, and holding no lease."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import psycopg
import pytest
from harness import eventually

from ops.servers.proxy import Proxy
from streams.admin.check import check_feed
from streams.core.errors import SettingsError, Unavailable
from streams.stages.poller.poller import PollOptions
from streams.store.db import postgres, postgres_connection
from streams.store.db.postgres import PostgresServer
from streams.store.db.postgres_connection import CONNECTIONS_MAX, READ_ONLY
from streams.store.migrations import migrated


@pytest.fixture
def url(servers):
    return servers["STREAMS_DATABASE_URL"]


@pytest.fixture
def proxy(url):
    with Proxy(urlsplit(url).port) as proxy:
        yield proxy


@pytest.fixture
def name():
    return uuid.uuid4().hex


def opened(url):
    return migrated(PostgresServer(url).open(), create=True)


def is_free(database, name):
    with database.lease(name, 60) as ours:
        return ours


def test_a_hundred_feeds_and_their_leases_share_a_few_connections(url, name):
    server = PostgresServer(f"{url}?application_name={name}")
    count = "SELECT count(*) FROM pg_stat_activity WHERE application_name = ?"
    with opened(url) as onlooker:
        with ExitStack() as stack, ThreadPoolExecutor(50) as threads:
            feeds = [stack.enter_context(migrated(server.open(), create=True)) for _ in range(100)]
            for number, feed in enumerate(feeds):
                assert stack.enter_context(feed.lease(f"{name} {number}", 60))
            assert onlooker.query(count, name) == [(1,)]
            assert not is_free(feeds[1], f"{name} 0")
            list(threads.map(lambda feed: feed.query("SELECT pg_sleep(0.05)"), feeds))
            assert 1 < onlooker.query(count, name)[0][0] <= CONNECTIONS_MAX
        eventually(lambda: onlooker.query(count, name) == [(0,)])


def test_a_silent_connection_is_replaced_and_a_slow_query_is_not(url, proxy, monkeypatch):
    with opened(proxy.url(url)) as database:
        monkeypatch.setattr(postgres_connection, "SILENCE_SECONDS", 1)
        assert database.query("SELECT 7 FROM pg_sleep(1.5)") == [(7,)]
        proxy.silence(new_ones=False)
        with pytest.raises(Unavailable, match=r"STREAMS_DATABASE_URL.*no answer for 1 s"):
            database.query("SELECT 7")
        assert database.query("SELECT 7") == [(7,)]


def test_a_lease_is_renewed_until_its_holder_falls_silent(url, proxy, name, monkeypatch):
    monkeypatch.setattr(postgres, "LIFE_SECONDS", 2)
    with opened(proxy.url(url)) as holder, opened(url) as standby, holder.lease(name, 3600):
        latest = "SELECT max(expires_at) FROM leases WHERE name_sha256 = ?"
        first = standby.query(latest, postgres._hashed(name))
        eventually(lambda: standby.query(latest, postgres._hashed(name)) > first)
        proxy.silence()
        eventually(lambda: is_free(standby, name))
        proxy.cut()


def test_a_dead_holders_lease_is_free_before_it_expires(url, proxy, name, monkeypatch):
    monkeypatch.setattr(postgres, "LIFE_SECONDS", 3600)
    with opened(proxy.url(url)) as holder, opened(url) as standby, holder.lease(name, 3600):
        assert standby.is_leased(name)
        assert not is_free(standby, name)
        proxy.cut()
        eventually(lambda: not standby.is_leased(name))
        assert is_free(standby, name)


def test_a_lease_that_ended_in_an_outage_does_not_block_its_own_process(url, proxy, name):
    with opened(proxy.url(url)) as database:
        with database.lease(name, 3600):
            proxy.cut()
        proxy.heal()
        assert is_free(database, name)


def test_a_writer_that_froze_inside_a_copy_loses_its_lock(url, name, monkeypatch):
    monkeypatch.setattr(postgres, "_END_ABANDONED", postgres._END_ABANDONED.replace("30s", "0s"))
    quick = postgres_connection._SET.replace("'lock_timeout', '30s'", "'lock_timeout', '0.2s'")
    frozen, thaw = threading.Event(), threading.Event()

    def write(database):
        sql = "COPY policies FROM STDIN"
        with database.transaction(name), database._transaction.connection.cursor().copy(sql):
            frozen.set()
            thaw.wait()

    def gets_the_lock(database):
        try:
            with database.transaction(name):
                return True
        except Unavailable:
            return False

    with opened(url) as first, ThreadPoolExecutor() as threads:
        monkeypatch.setattr(postgres_connection, "_SET", quick)
        writing = threads.submit(write, first)
        try:
            assert frozen.wait(60)
            with opened(url) as second:
                assert not gets_the_lock(second)
                eventually(lambda: gets_the_lock(second))
        finally:
            thaw.set()
        assert isinstance(writing.exception(), Unavailable)


def test_a_database_that_cannot_hold_every_row_is_refused(url, name):
    with psycopg.connect(url, autocommit=True) as owner:
        owner.execute(f"CREATE DATABASE x{name} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
        try:
            with pytest.raises(SettingsError, match=r"encoding LATIN1.*UTF8"):
                opened(f"{url.rpartition('/')[0]}/x{name}")
        finally:
            owner.execute(f"DROP DATABASE x{name} WITH (FORCE)")


def test_check_refuses_a_database_that_takes_no_writes_and_a_stage_says_why(kafka, url):
    kafka.database().close()
    kafka.write([{"id": 1}])
    kafka.settings["STREAMS_DATABASE_URL"] = f"{url}?options=-cdefault_transaction_read_only%3Don"
    found = check_feed(kafka.feed, kafka.mode, [], PollOptions(), threading.Event())
    assert [check.detail for check in found.checks if check.error] == [READ_ONLY]
    assert found.summary.counts.new == 1
    with kafka.database() as database, pytest.raises(Unavailable, match="takes no writes"):
        database.execute("DELETE FROM policies WHERE false")
