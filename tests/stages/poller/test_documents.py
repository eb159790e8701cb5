import json
import tracemalloc
from hashlib import sha256
from pathlib import Path

import pytest
from sources.rig import Reply, Server, http_feed, make_feed, reading

from streams.core.errors import BadRow, PollFailed
from streams.feed.file import Feed
from streams.sources.registry import open_source
from streams.stages.poller.documents import Documents, DocumentStore, Stored, open_documents

TABLE = 'auth = {type = "bearer", token = "t"}\n[documents]\nfield = "doc"\nstore = "store"\n'
HASH = sha256(b"deed").hexdigest()
DEED = Stored(HASH, 4, f"sha256/{HASH[:2]}/{HASH}")


def opened(feed: Feed) -> Documents:
    documents = open_documents(feed, open_source(feed))
    assert documents is not None
    return documents


def fetch(feed: Feed, doc: object, cache_key: str = "1", **fields: str) -> Stored | None:
    return opened(feed).fetch(
        json.dumps({"id": 1, "doc": doc, **fields}).encode(), cache_key, reading()
    )


@pytest.mark.parametrize("store", ["store", "file://FOLDER/store"])
def test_a_document_is_fetched_once(tmp_path: Path, server: Server, store: str) -> None:
    store = store.replace("FOLDER", str(tmp_path))
    feed = http_feed(tmp_path, server, TABLE.replace('"store"', f'"{store}"'))
    server.on("/d/1", Reply(b"de", headers={"Content-Length": "4"}), b"deed")
    assert [fetch(feed, "d/1"), fetch(feed, "d/1"), fetch(feed, None)] == [DEED, DEED, None]
    assert [request.headers["Authorization"] for request in server.requests] == ["Bearer t"] * 2
    assert DocumentStore(feed).hash_at(DEED.place) == HASH
    assert list((tmp_path / "store/partial").iterdir()) == []
    (tmp_path / "store" / DEED.place).unlink()
    assert DocumentStore(feed).hash_at(DEED.place) is None
    assert fetch(feed, "d/1") == DEED
    assert (tmp_path / "store" / DEED.place).read_bytes() == b"deed"


def test_the_hash_at_the_source_stores_nothing(tmp_path: Path, server: Server) -> None:
    server.on("/d/a%2Fb", b"deed")
    feed = http_feed(tmp_path, server, TABLE + f'url = "{server.url}/d/{{document}}"')
    assert opened(feed).hash_at_source(b'{"doc":"a/b"}', reading()) == HASH
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("doc", "more", "says"),
    [
        ("/none?signature=x", "", "'/none' was not fetched: the server answered 404"),
        ("/busy", "", "503"),
        ("/d", "[limits]\ndocument_bytes = 3", "document_bytes"),
        ("/d", 'sha256_at = "sum"', "not the row's"),
        ("file:///none", "", "no HTTP address"),
        (["/d"], "", "not a single value"),
    ],
)
def test_a_failed_download(tmp_path: Path, server: Server, doc: str, more: str, says: str) -> None:
    server.on("/d", b"deed")
    server.on("/busy", Reply(status=503))
    with pytest.raises(BadRow, match=says):
        fetch(http_feed(tmp_path, server, TABLE + more), doc, sum="00")
    assert not [path for path in tmp_path.glob("store/**/*") if path.is_file()]


def test_a_store_that_fails_is_not_the_fault_of_a_row(tmp_path: Path, server: Server) -> None:
    (tmp_path / "store").mkdir()
    (tmp_path / "store/partial").touch()
    server.on("/d", b"deed")
    with pytest.raises(PollFailed, match="document store"):
        fetch(http_feed(tmp_path, server, TABLE), "/d")


def test_another_origin_needs_allowing(tmp_path: Path, server: Server, elsewhere: Server) -> None:
    elsewhere.on("/d", b"deed")
    with pytest.raises(BadRow, match="origins"):
        fetch(http_feed(tmp_path, server, TABLE), f"{elsewhere.url}/d")
    feed = http_feed(tmp_path, server, TABLE + f'origins = ["{elsewhere.url}"]')
    assert fetch(feed, f"{elsewhere.url}/d") == DEED
    assert [request.headers["Authorization"] for request in elsewhere.requests] == [None]


def test_documents_in_a_folder(tmp_path: Path) -> None:
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans/1.pdf").write_bytes(b"deed")
    settings = 'source = {type = "file", path = "a.csv"}\n'
    feed = make_feed(tmp_path, settings + 'documents = {field="doc", store="s", folder="scans"}')
    assert fetch(feed, "1.pdf") == DEED
    with pytest.raises(BadRow, match="outside"):
        fetch(feed, "../feed.toml", "2")


def test_a_document_streams(tmp_path: Path, server: Server) -> None:
    server.on("/d", bytes(48 << 20))
    documents = opened(http_feed(tmp_path, server, TABLE))
    tracemalloc.start()
    stored = documents.fetch(b'{"id":1,"doc":"/d"}', "1", reading())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert stored is not None
    assert stored.size == 48 << 20
    assert peak < 12 << 20
