"""Several readers in one loop, and a blocking loop seen from asyncio."""

import time
from collections.abc import AsyncGenerator, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import TypeVar

from streams.modes.reader import Reader, Runs

Item = TypeVar("Item")
_TURN_SECONDS = 1


def in_turns(readers: Sequence[Reader], size: int) -> Runs:
    """Yield each reader's runs and pauses, until it pauses or has had a second."""
    with ExitStack() as stack:
        waiting = {reader: stack.enter_context(closing(reader.runs(size))) for reader in readers}
        while waiting:
            for reader, runs in list(waiting.items()):
                turn_ends = time.monotonic() + _TURN_SECONDS
                for run in runs:
                    yield run
                    if not run:
                        break
                    if time.monotonic() > turn_ends:
                        reader.finish(run[-1])  # it is not asked for the next until its next turn
                        break
                else:
                    del waiting[reader]


async def off_thread(items: Generator[Item, None, None]) -> AsyncGenerator[Item, None]:
    """Yield a generator's items, each made in another thread, and only when it is asked for."""
    import asyncio

    loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "streams subscriber")
    try:
        while (item := await loop.run_in_executor(thread, next, items, None)) is not None:
            yield item
    finally:
        closed = loop.run_in_executor(thread, items.close)
        thread.shutdown(wait=False)
        await asyncio.shield(closed)
