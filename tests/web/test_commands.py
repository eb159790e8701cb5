"""`streams console`, `run --console` and the demo, as processes."""

import re
import signal
import sys
from contextlib import contextmanager

import httpx2
import pytest
from harness import ROOT, eventually


@contextmanager
def signed_in(service):
    """A client that has opened the address which the service printed."""
    printed = eventually(lambda: re.search(r"http://\S+\s", service.stdout))[0].strip()
    address = printed.partition("/?")[0]
    with httpx2.Client(base_url=address, timeout=90, trust_env=False, verify=False) as client:
        client.get(printed)
        yield client


def test_the_console_logs_no_token_and_stops_cleanly_under_an_open_stream(embedded):
    embedded.poll([{"id": 1}])
    service = embedded.start("console", "--port", 0)
    events = f"/api/v1/feeds/{embedded.name}/events"
    with signed_in(service) as client, client.stream("GET", events) as answer:
        assert service.stop() == 0
        assert answer.read().startswith(b"retry:")
    assert service.stdout.strip().rpartition("token=")[2] not in service.stderr
    assert not service.events("console.request_failed")


@pytest.mark.parametrize("command", [("console", "--port"), ("run", "--console")])
@pytest.mark.slow
def test_a_token_that_is_removed_ends_at_a_sighup_with_its_stream(embedded, command):
    embedded.configure(top='every = "1h"')
    embedded.poll([{"id": 1}])
    (file := embedded.folder / "tokens").write_text(f"ana:viewer:{'a' * 16} bo:viewer:{'b' * 16}")
    embedded.settings["STREAMS_CONSOLE_TOKENS"] = f"${{file:{file}}}"
    service, feed = embedded.start(*command, 0), f"/api/v1/feeds/{embedded.name}"
    ana, bo = ({"Authorization": f"Bearer {letter * 16}"} for letter in "ab")
    with signed_in(service) as client, client.stream("GET", f"{feed}/events", headers=ana) as live:
        assert client.get(feed, headers=ana).status_code == 200
        file.write_text(f"bo:viewer:{'b' * 16}")
        service.process.send_signal(signal.SIGHUP)
        assert b"its token was removed" in live.read()
        assert [client.get(feed, headers=one).status_code for one in (ana, bo)] == [401, 200]
    assert service.stop() == 0


def test_without_its_extra_it_says_what_to_install(embedded):
    without = "import sys; sys.modules['uvicorn'] = None; import streams.cli as c; c.main()"
    service = embedded.spawn([sys.executable, "-c", without, "console", embedded.file])
    assert service.process.wait(90) == 2
    assert "the console needs uvicorn: pip install" in service.stderr


@pytest.mark.slow
def test_the_demo_keeps_changing_and_has_something_to_review(embedded):
    demo = embedded.spawn([sys.executable, ROOT / "examples/console/demo.py", "0"])
    try:
        feed = "/api/v1/feeds/hotel-rates"
        with signed_in(demo) as client, client.stream("GET", f"{feed}/events?op=changed") as live:
            assert any(line.startswith("data:") for line in live.iter_lines())
            eventually(lambda: client.get(f"{feed}/reviews/deletes").json()["items"])
    finally:
        assert demo.stop() == 0, demo.stderr
