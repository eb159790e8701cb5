"""A secret for each scope."""

from contextlib import closing

import pytest
from sources.rig import Reply, drain, http_feed, make_feed

from streams.core.errors import PollFailed, SettingsError
from streams.sources.registry import open_source

SCOPES = '\n[scopes]\nlist = ["a", "b"]'


@pytest.mark.parametrize(
    "setting",
    [
        'headers = { Authorization = "Bearer ${file:tokens/{scope}}" }',
        'auth = { type = "bearer", token = "${TOKEN_{scope}}" }',
        'auth = { type = "oauth2", token_url = "URL/token", client_id = "c", send_in = "body", '
        'client_secret = "${TOKEN_{scope}}" }',
    ],
)
def test_each_scope_sends_its_own(tmp_path, server, monkeypatch, setting):
    (tmp_path / "tokens").mkdir()
    for scope in "ab":
        (tmp_path / "tokens" / scope).write_text(f"secret-{scope}\n")
        monkeypatch.setenv(f"TOKEN_{scope}", f"secret-{scope}")
    server.on("/rows", [{"id": 1}])
    server.on("/token", lambda request: Reply({"access_token": request.body.decode()[-8:]}))
    feed = http_feed(tmp_path, server, setting.replace("URL", server.url) + SCOPES)
    with closing(open_source(feed)) as source:
        for scope in "aba":
            drain(source, scope=scope)
        with pytest.raises(PollFailed, match=r"tokens/c|TOKEN_c"):
            drain(source, scope="c")
    sent = [one.headers["Authorization"] for one in server.requests if one.target == "/rows"]
    assert sent == ["Bearer secret-a", "Bearer secret-b", "Bearer secret-a"]


@pytest.mark.parametrize(
    ("secret", "scope"),
    [("file:tokens/{scope}", "../other"), ("file:{scope}/other", "."), ("{scope}", "file:other")],
)
def test_a_scope_cannot_choose_another_file(tmp_path, server, secret, scope):
    (tmp_path / "tokens").mkdir()
    (tmp_path / "other").write_text("not-for-this-scope")
    feed = http_feed(tmp_path, server, f'headers = {{ Key = "${{{secret}}}" }}{SCOPES}')
    with closing(open_source(feed)) as source, pytest.raises(PollFailed):
        drain(source, scope=scope)
    assert server.requests == []


def test_a_setting_that_all_scopes_share_is_refused(tmp_path):
    source = '[source]\ntype = "sql"\nurl = "${URL_{scope}}"\nquery = "SELECT :scope"'
    with pytest.raises(SettingsError, match="`url` cannot have a secret for each scope"):
        open_source(make_feed(tmp_path, source + SCOPES))


def test_a_scope_can_have_its_own_address(tmp_path, server, monkeypatch):
    monkeypatch.setenv("URL_b", f"{server.url}/rows")
    server.on("/rows", [{"id": 1}])
    feed = make_feed(tmp_path, '[source]\ntype = "http"\nurl = "${URL_{scope}}"' + SCOPES)
    with closing(open_source(feed)) as source:
        assert drain(source, scope="b").ids == [1]
