"""Writes heads to a folder or an fsspec address, each under a name of its own."""

import re
from pathlib import Path

import msgspec

from streams.feed.file import Feed
from streams.feed.ledger_settings import AuditSettings
from streams.feed.places import failing_poll, filesystem, is_remote
from streams.feed.secrets import Secrets, shown
from streams.store.audit.heads import Heads


def write(feed: Feed, settings: AuditSettings, heads: Heads) -> str:
    """Write one new file, so that write-once storage works. Returns its name in the store."""
    secrets, template = Secrets(feed.folder), settings.heads or ""
    name = f"{feed.name}/{re.sub('[-:]', '', heads.taken_at)}.json"
    address, content = secrets.fill(template), msgspec.json.encode(heads) + b"\n"
    with failing_poll(secrets, f"cannot write a head to {shown(template)}"):
        if is_remote(address):
            system, root = filesystem(address, settings.options, secrets)
            system.makedirs(f"{root}/{feed.name}", exist_ok=True)
            system.pipe_file(f"{root}/{name}", content)
        else:
            path = feed.folder / Path(address).expanduser() / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return name
