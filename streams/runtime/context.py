"""What a command or a public function works on: one feed, the mode and the ledger."""

import difflib
import os
from functools import cached_property
from pathlib import Path
from typing import Self

from streams.core.errors import SettingsError
from streams.feed.file import NAME, Feed, load_feed
from streams.feed.folder import is_feed_folder
from streams.modes import choose_mode
from streams.modes.mode import Mode
from streams.store.db.database import Database, NoLedger
from streams.store.ledger import epochs
from streams.store.ledger.epochs import Epoch
from streams.store.tables import outlines


def is_name(given: str | Path) -> bool:
    """Tell a feed's name from a path. A file of that name wins, and so does a folder of feeds."""
    text = str(given)
    is_path = text.endswith(".toml") or os.path.isfile(text) or is_feed_folder(Path(text))
    return bool(NAME.fullmatch(text)) and not is_path


class FeedContext:
    """A feed, by its file or its name. Each part is opened when it is first used."""

    def __init__(
        self, given: str | Path | Feed, mode: Mode | None = None, *, needs_file: bool = False
    ) -> None:
        """With `needs_file`, a name serves only for a feed that has no file."""
        self.given = given
        self._mode = mode
        self._needs_file = needs_file

    @cached_property
    def mode(self) -> Mode:
        return self._mode or choose_mode()

    @cached_property
    def database(self) -> Database:
        """The ledger, open until `close`. It is never created here."""
        return self.mode.open_database()

    @cached_property
    def feed(self) -> Feed:
        """The file's settings or, for a name, those that the feed's poller left in the ledger."""
        if isinstance(self.given, Feed):
            return self.given
        if is_feed_folder(Path(self.given)):
            raise SettingsError(f"{self.given} is a folder, and this is for one feed: name that")
        if not is_name(self.given):
            return load_feed(self.given)
        name = str(self.given)
        try:
            outline = outlines.load(self.database, name)
        except NoLedger as error:
            raise SettingsError(f"there is no feed file {name}, and {error}") from None
        if outline is None:
            raise _unknown(name, epochs.feeds(self.database))
        if self._needs_file and outline.has_file:
            raise SettingsError(f"this needs the feed file of {name}, and not only its name")
        return outline.feed(name)

    @property
    def is_one_of_several(self) -> bool:
        """Whether the feed was picked from a folder or a list, instead of given by itself."""
        return isinstance(self.given, Feed)

    @property
    def name(self) -> str:
        """The feed's name. A reader that was given a broker alone has no ledger to look it up."""
        if not isinstance(self.given, Feed) and is_name(self.given) and not self.mode.has_ledger:
            return str(self.given)
        return self.feed.name

    def epoch(self, number: int | None = None) -> Epoch:
        """Return that epoch, or the latest."""
        name = self.name
        return epochs.required(self.database, name, number)

    def close(self) -> None:
        if database := vars(self).pop("database", None):
            database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _unknown(name: str, known: list[str]) -> SettingsError:
    nearest = difflib.get_close_matches(name, known, n=1)
    hint = f": did you mean {nearest[0]}?" if nearest else ""
    return SettingsError(f"{name} is no feed file, and the ledger knows no feed of that name{hint}")
