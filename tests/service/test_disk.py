from streams.core.rows.keys import encode_key
from streams.service import disk


def test_it_gives_back_every_key_in_order_across_pages(monkeypatch):
    monkeypatch.setattr(disk, "_PAGE_KEYS", 3)
    stored = disk.DiskMap()
    keys = {
        scope: [encode_key(scope, [str(n)]) for n in range(7)] for scope in ("", "a", 'a"', "é")
    }
    for its in keys.values():
        stored.update((key, b"old") for key in its)
        stored.update((key, key) for key in its)
    assert stored.get([*keys["a"], b"absent"]) == {key: key for key in keys["a"]}
    in_order = sorted(key for its in keys.values() for key in its)
    assert [key for page in stored.pages() for key in page] == in_order
    assert sum(map(len, stored.pages())) == 28
