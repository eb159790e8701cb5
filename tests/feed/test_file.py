"""A wrong feed file is refused with its cause."""

import pytest

from streams.core.errors import SettingsError
from streams.feed.file import load_feed
from streams.feed.folder import load_feeds

HEAD = 'name = "a"\nkey = ["id"]\n'
SOURCE = '[source]\ntype = "file"\npath = "a.csv"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + SOURCE + "[policy]\nignroe = []", "did you mean `ignore`"),
        (HEAD + SOURCE + 'every = "5s"', "it belongs above the first table"),
        (HEAD + 'ignore = ["a"]\n' + SOURCE, r"it belongs under \[policy\]"),
        (HEAD + "every = 60\n" + SOURCE, 'write it like "30s"'),
        (HEAD + SOURCE.replace("file", "ftp"), 'choose from "file", "http"'),
        (HEAD.replace('["id"]', '"id"') + SOURCE, "a list, as in"),
        (HEAD.replace('"a"', '"a b"') + SOURCE, "names the topics"),
        (HEAD + SOURCE + '[policy]\nignore = ["a"]\nonly = ["b"]', "not both"),
        (HEAD + "format_version = 2\n" + SOURCE, "format_version"),
        ("name = ", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        load_feed(tmp_path / "a.toml")


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text(HEAD + SOURCE)
    clean = load_feed(path)
    path.write_text(HEAD + SOURCE, encoding="utf-8-sig", newline="\r\n")
    assert load_feed(path) == clean


def test_two_files_of_one_name_are_refused(tmp_path):
    for name in ("a.toml", "b.toml"):
        (tmp_path / name).write_text(HEAD + SOURCE)
    with pytest.raises(SettingsError, match="both named"):
        load_feeds([tmp_path])
