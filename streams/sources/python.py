"""A source that is a Python function: beside the feed file, or in an installed package."""

import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from hashlib import sha256
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

from streams.core.errors import PollFailed, SettingsError
from streams.feed.file import Feed
from streams.feed.secrets import Secrets
from streams.feed.source_settings import PythonSource
from streams.sources.detached import detached
from streams.sources.formats.items import Items, ReadRequest, Source
from streams.sources.given_rows import row_items, why_no_rows

_importing = threading.Lock()


class UserFunction:
    """Loads "module:function", and explains its failures. A bad name is a `SettingsError`."""

    def __init__(self, feed: Feed, name: str, secrets: Secrets) -> None:
        self._feed = feed
        self._name = name
        self._secrets = secrets
        module, _, attribute = name.partition(":")
        try:
            self.call: Callable[..., Any] = getattr(_load(feed.folder, module), attribute)
            self.signature = inspect.signature(self.call)
        except (Exception, SystemExit) as error:
            raise self._unusable(error) from None

    def check_takes(self, *positional: object, named: Mapping[str, object]) -> None:
        try:
            self.signature.bind(*positional, **named)
        except TypeError as error:
            raise self._unusable(error) from None

    def cause(self, error: BaseException) -> str:
        """What a call raised, and where. Its message may quote a value that the feed hides."""
        return self._described(error, with_message=not self._feed.hides_values)

    def _unusable(self, error: BaseException) -> SettingsError:
        cause = self._described(error, with_message=True)
        return SettingsError(f"cannot use {self._name}: {cause}")

    def _described(self, error: BaseException, *, with_message: bool) -> str:
        frames = extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(self._feed.folder)]
        where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        message = f": {self._secrets.describe(error)}" if with_message else ""
        return f"{type(error).__name__}{message}{where}"


def _load(folder: Path, name: str) -> ModuleType:
    """A module beside the feed file, or else an installed one.

    The former is loaded under a name of its folder's own, as two feeds may each have a rows.py.
    """
    with _importing:
        importlib.invalidate_caches()
        if PathFinder.find_spec(name.partition(".")[0], [str(folder)]) is None:
            return importlib.import_module(name)
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        package = f"_feed_{sha256(bytes(folder)).hexdigest()[:12]}"
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules.setdefault(package, module_from_spec(spec))
        return importlib.import_module(f"{package}.{name}")


class PythonReader(Source):
    def __init__(self, feed: Feed, settings: PythonSource) -> None:
        self._feed = feed
        self._settings = settings
        self._secrets = Secrets(feed.folder)
        options = self._secrets.fill_all(settings.options)
        self._function = UserFunction(feed, settings.function, self._secrets)
        self._takes = {"scope", "cursor"} & self._function.signature.parameters.keys()
        if feed.scopes and "{scope}" not in repr(options):
            self._takes.add("scope")
        self._function.check_takes(named=options | dict.fromkeys(self._takes))

    @detached
    def read(self, reading: ReadRequest) -> Items:
        with self._secrets.naming(self._settings.function):
            options = self._secrets.fill_all(self._settings.options, reading.placeholders)
            given = {name: getattr(reading, name) for name in self._takes}
            try:
                rows = self._function.call(**options, **given)
                if why_no_rows(rows):
                    raise TypeError(f"it must yield rows, but returned {type(rows).__name__}")
                yield from row_items(self._feed, rows, reading)
            except PollFailed:
                raise
            except (Exception, SystemExit) as error:
                raise PollFailed(self._function.cause(error)) from None
