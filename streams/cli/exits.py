"""How commands end: by a signal, with an error, and with which status."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import NoReturn

import typer

from streams.core.errors import SettingsError, StreamsError
from streams.service.progress import progress

DONE, FAILED, WRONG_USAGE, LOOK = 0, 1, 2, 3
_WORST_FIRST = (WRONG_USAGE, FAILED, LOOK, DONE)


def complain(error: StreamsError) -> int:
    """Say in one line what went wrong. Gives the exit status."""
    from streams.service.log import log, printable

    if sys.stderr.isatty():
        with progress.hidden():
            print(f"error: {printable(str(error))}", file=sys.stderr)
    else:
        log.error("command.failed", reason=str(error))
    return status_of(error)


def of_feed(feed: str, error: StreamsError) -> StreamsError:
    """Make sure that an error names its feed, for a command that runs for several."""
    kind = SettingsError if isinstance(error, SettingsError) else StreamsError
    return error if feed in str(error) else kind(f"{feed}: {error}")


def status_of(error: StreamsError) -> int:
    return WRONG_USAGE if isinstance(error, SettingsError) else FAILED


def exit_with_worst(statuses: Iterable[int]) -> NoReturn:
    raise typer.Exit(min(statuses, key=_WORST_FIRST.index, default=DONE))


def stop_on_signal() -> threading.Event:
    """Make an event that the first SIGTERM or SIGINT sets. A second ends the process at once."""
    stop = threading.Event()

    def handle(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        # In a thread, because the interrupted code may be holding the event's lock.
        threading.Thread(target=stop.set).start()

    signal.signal(signal.SIGTERM, handle)
    signal.signal(signal.SIGINT, handle)
    return stop


def on_reload(action: Callable[[], None]) -> None:
    """Run `action` at each SIGHUP, beside those that were named before."""
    earlier = signal.getsignal(signal.SIGHUP)

    def handle(number: int, frame: FrameType | None) -> None:
        threading.Thread(target=action).start()
        if callable(earlier):
            earlier(number, frame)

    signal.signal(signal.SIGHUP, handle)


def reload_on_signal() -> threading.Event:
    """Make an event that each SIGHUP sets."""
    reload = threading.Event()
    on_reload(reload.set)
    return reload
