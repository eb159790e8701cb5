"""`[window]`: dates that leave it are kept, and the guard judges only those inside."""

import sqlite3
import threading
from contextlib import closing
from datetime import UTC, date, datetime, timedelta

import pytest
from harness import counts

from streams.admin.reconcile import reconcile
from streams.core.errors import SettingsError
from streams.core.guard.window import KeyWindow
from streams.core.rows.keys import encode_key
from streams.feed.row_settings import WindowSettings

WINDOW = '[window]\nfield = "night"\nfrom = "today"\nto = "today+59d"\n'


def nights(first, last):
    return [{"night": str(date(2026, 3, 1) + timedelta(n))} for n in range(first, last + 1)]


def on(day):
    return f"{date(2026, 3, 1) + timedelta(day)}T06:00:00.000000Z"


def test_the_guard_counts_only_keys_inside_the_window(project):
    project.configure(WINDOW, key=("night",))
    assert counts(project.poll(nights(0, 59), at=on(0))) == {"new": 60}
    # Half of the known nights have passed, and one that is still to come is gone.
    report = project.poll(nights(31, 89), at=on(30))
    assert counts(report) == {"new": 30, "unchanged": 29, "deleted": 1}
    assert counts(project.poll(nights(31, 50), at=on(30)))["missing"] == 39
    # Nights that come back into the window count again, though no recent poll had them.
    project.configure(WINDOW.replace('"today"', '"today-30d"'), key=("night",))
    assert counts(project.poll(nights(31, 89), at=on(30))) == {"unchanged": 59, "missing": 30}


def test_rows_outside_are_delivered_and_rows_without_a_date_are_not(embedded):
    embedded.configure(WINDOW, key=("night",))
    report = embedded.poll([*nights(-40, 1), {"night": "soon"}, {"night": "03/04/2026"}], at=on(0))
    assert counts(report) == {"new": 42, "quarantined": 2}
    assert "needs a date" in report["reasons"][0]
    assert counts(embedded.poll(nights(0, 0), at=on(0))) == {"unchanged": 1, "deleted": 1}
    embedded.write([])
    assert not list(reconcile(embedded.feed, embedded.mode, threading.Event(), documents=False))


@pytest.mark.parametrize(
    ("night", "inside"),
    [
        ("2026-03-08", True),
        ("20260309", True),
        ("9 Mar 2026", True),
        ("2026-03-07", False),
        ("2026-03-10", False),
        ("2026-03-09 23:59", True),
        ("2026-03-08T04:59:00Z", False),
        ("2026-03-08T05:00:00Z", True),
        ("2026-03-10T03:59:00+00:00", True),
        ("2026-03-10T04:00:00Z", False),  # the clocks went forward in between
    ],
)
def test_days_are_those_of_the_windows_zone(night, inside):
    settings = WindowSettings(
        field="n", first="today", last="today+1d", timezone="America/New_York"
    )
    window = KeyWindow(settings.at(datetime(2026, 3, 9, 2, tzinfo=UTC)), ["n"], None)
    assert window.holds(encode_key("", [night])) is inside


@pytest.mark.parametrize(
    "source",
    [
        'type = "file"\npath = "{from}_{to}.jsonl"',
        'type = "python"\nfunction = "ask:rows"\noptions = { first = "{from}", last = "{to}" }',
        'type = "sql"\nurl = "sqlite:///a.db"\nquery = "SELECT :from AS night UNION SELECT :to"',
    ],
)
def test_a_source_is_given_the_dates(embedded, source, monkeypatch):
    monkeypatch.chdir(embedded.folder)
    embedded.write(nights(0, 0) + nights(59, 59), "2026-03-01_2026-04-29.jsonl")
    (embedded.folder / "ask.py").write_text(
        "def rows(first, last):\n    return [{'night': first}, {'night': last}]"
    )
    with closing(sqlite3.connect("a.db")) as database:
        database.execute("CREATE TABLE t (a)")
    embedded.configure(WINDOW, key=("night",), source=f"[source]\n{source}")
    embedded.poll(at=on(0))
    assert [delta.key["night"] for delta in embedded.ledger()] == ["2026-03-01", "2026-04-29"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ('field = "day"\nfrom = "today"', "must be in the key"),
        ('field = "id"', "set `from`, `to` or both"),
        ('field = "id"\nfrom = "tomorow"', "is no day"),
        ('field = "id"\nfrom = "today"\nto = "today-1w"', "later than"),
        ('field = "id"\nfrom = 2026-03-01\ntimezone = "Lisbon"', "Europe/Lisbon"),
        ('field = "id"\nfrom = "today"', "uses {to}"),
    ],
)
def test_a_bad_setting_is_named(embedded, settings, words):
    embedded.configure(f"[window]\n{settings}", source='[source]\ntype="file"\npath="{to}.csv"')
    with pytest.raises(SettingsError, match=words):
        embedded.poll()
