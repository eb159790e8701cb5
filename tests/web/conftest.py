"""A console in this process, on a free port."""

from contextlib import ExitStack

import httpx2
import pytest

from streams.feed.folder import FeedFolder
from streams.web.access import Access
from streams.web.server import serving

HOSTS = frozenset({"streams.test"})


@pytest.fixture
def console(monkeypatch):
    """Starts a project's console, and gives a client for it. Each answer has a fresh look.

    Unless tokens are given, the client has opened the address that the console printed.
    """
    monkeypatch.setattr("streams.web.feeds.FRESH_SECONDS", 0)
    monkeypatch.setattr("streams.web.pages.LOOK_SECONDS", 60)
    monkeypatch.setattr("streams.web.answers.NET_WAIT_SECONDS", 60)
    with ExitStack() as stack:

        def start(project, tokens=None, files=()):
            folder, access = FeedFolder([project.file, *files]), Access(tokens or {}, HOSTS)
            printed = stack.enter_context(serving(folder, project.mode, "127.0.0.1", 0, access))
            address = printed.partition("/?")[0]
            client = httpx2.Client(base_url=address, timeout=90, trust_env=False, verify=False)
            client.address, client.printed, client.access = address, printed, access
            client.pages, client.api = f"/feeds/{project.name}", f"/api/v1/feeds/{project.name}"
            stack.enter_context(client).get(printed)
            return client

        yield start
