"""The one way to use another core: a function in a child process, which lives no longer than we do.

A new interpreter needs half a second for its imports, and forking is unsafe once there are threads.
So a command that may need children forks a spare process first. The spare only waits, and forks
again for each child. Without one, a child is a new interpreter.
"""

import atexit
import gc
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from itertools import count
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar

import msgspec

from streams.core.errors import StreamsError, Unavailable
from streams.service.deadline import Deadline, in_thread
from streams.service.log import explain, hushed, log

SHARED_FROM = 1 << 20
"""How many bytes a process works on alone, before it starts a child."""
_LENT_MAX = 5
_WAITING_MAX = 10
_QUICK_SECONDS = 0.05
_ANSWER_SECONDS = 10
Item = TypeVar("Item")
Result = TypeVar("Result")
STOP_SECONDS = 20
_START_SECONDS = 60
_SEND_SECONDS = 10
_LOOK_SECONDS = 0.02
_spares: list[socket.socket] = []
_Result = TypeVar("_Result")

Work = Callable[[Callable[[Any], None], threading.Event], None]
"""What a child does. It is given a way to tell its parent things, and the signal to stop."""


class Packed(NamedTuple):
    """Pickles as the list that it holds, several times as fast as that would."""

    texts: list[bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (msgspec.msgpack.encode(self.texts),)


def _unpack(packed: bytes) -> Any:
    return msgspec.msgpack.decode(packed)


def shared_map(
    work: Callable[[Item], Result], items: Iterable[Item], weight: Callable[[Item], int]
) -> Iterator[tuple[Item, Result]]:
    """Give each item with its result, in order. What the child does not take is done here.

    An item's `weight` is its bytes, or 0 if it is not to be sent. A few are read ahead, but only
    while they come quickly. If reading them fails, those before the failure still come out.
    """
    waiting: deque[tuple[Item, Future[Result]]] = deque()
    with closing(_Sharing(work)) as sharing:

        def finished(most_left: int) -> Iterator[tuple[Item, Result]]:
            while len(waiting) > most_left or (waiting and waiting[0][1].done()):
                item, answer = waiting.popleft()
                yield item, sharing.result(item, answer)

        try:
            asked_at = time.monotonic()
            for item in items:
                is_quick = time.monotonic() - asked_at < _QUICK_SECONDS
                waiting.append((item, sharing.start(item, weight(item) if is_quick else 0)))
                yield from finished(_WAITING_MAX if is_quick else 0)
                asked_at = time.monotonic()
        except StreamsError:
            yield from finished(0)
            raise
        yield from finished(0)


@cache
def _free_cores() -> threading.Semaphore:
    return threading.Semaphore(cores() - 1)


class _Sharing(Generic[Item, Result]):
    """Decides where each item is done. A child that dies or is silent costs only time."""

    def __init__(self, work: Callable[[Item], Result]) -> None:
        self._work = work
        self._sandbox = Sandbox(forked=True)
        self._weight = 0
        self._started: Future[Result] | None = None
        self._lent: list[Future[Result]] = []
        self._has_failed = False

    def start(self, item: Item, weight: int) -> Future[Result]:
        job = partial(self._work, item)
        self._weight += weight
        self._lent = [answer for answer in self._lent if not answer.done()]
        if weight and self._is_ready and len(self._lent) < _LENT_MAX:
            self._lent.append(self._sandbox.submit(job))
            return self._lent[-1]
        is_due = weight and self._weight > SHARED_FROM and not self._started
        if is_due and _free_cores().acquire(blocking=False):  # this job has it import what it needs
            self._started = in_thread(lambda: self._sandbox.call(job, _ANSWER_SECONDS))
        answer: Future[Result] = Future()
        answer.set_result(job())
        return answer

    def result(self, item: Item, answer: Future[Result]) -> Result:
        try:
            return answer.result(0 if self._has_failed else _ANSWER_SECONDS)
        except (TimeoutError, StreamsError):
            self._has_failed = True
            return self._work(item)

    def close(self) -> None:
        if self._started:
            self._started.add_done_callback(lambda _: self._sandbox.close())
            _free_cores().release()

    @property
    def _is_ready(self) -> bool:
        started = self._started
        return bool(started and started.done() and not (started.exception() or self._has_failed))


def reportable(error: Exception) -> StreamsError:
    """Give an error as a child may tell it: fit to pickle, and with no library's own words."""
    return error if isinstance(error, StreamsError) else StreamsError(explain(error))


def cores() -> int:
    """How many cores children may use. Inside another program we start none."""
    if not log.owns_process:
        return 1
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def tune() -> None:
    """Suit the interpreter to our work, in a process that is ours."""
    # Our batches are many small objects without cycles, which the default would scan too often.
    gc.set_threshold(100_000)
    # A thread that writes to a database needs the GIL only briefly, and should get it at once.
    sys.setswitchinterval(0.0005)
    # Once glibc has freed so large a piece, it reuses smaller ones instead of mapping each anew.
    bytes(4 << 20)
    # Or the interpreter would search every module for cycles as it ends, several times.
    atexit.register(gc.freeze)


@contextmanager
def spare_process() -> Iterator[None]:
    """Keep a spare, where forking is safe. Enter this before any thread or connection is made."""
    if sys.platform != "linux" or cores() < 2 or threading.active_count() > 1:
        yield
        return
    ours, theirs = socket.socketpair()
    sys.stdout.flush()
    gc.freeze()  # or a collection would copy every page that the processes share
    if not (spare := os.fork()):
        ours.close()
        _exit_after(lambda: _fork_on_request(theirs))
    theirs.close()
    _spares.append(ours)
    try:
        yield
    finally:
        _spares.pop().close()
        Deadline.after(STOP_SECONDS).until(lambda: os.waitpid(spare, os.WNOHANG)[0], 0.002)


class _Line:
    """Carries pickles over a socket, each read by one system call.

    `multiprocessing` reads in pieces, and needs the GIL for each: a busy child stalls its parent.
    """

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self.close = self._socket.close

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._socket.sendall(len(data).to_bytes(8) + data)

    def poll(self, seconds: float) -> bool:
        with selectors.PollSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            return bool(selector.select(seconds))

    def recv(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(8))))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:  # a signal can cut the call short
            if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data


class Child:
    """Runs `work`, which must be fit to pickle. It shares our log.

    The spare waits for its forks to end, so one that lasts as long as we do is not `forked`.
    """

    def __init__(self, work: Work, *, forked: bool = True) -> None:
        spares = _spares if forked else []
        ours, theirs = socket.socketpair()
        self._interpreter: subprocess.Popen[bytes] | None = None
        with theirs:
            try:
                socket.send_fds(spares[-1], [b"!"], [theirs.fileno()])
            except (IndexError, OSError):
                command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
                self._interpreter = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
                )
        self._line = _Line(ours.detach())
        self._pid: int | None = None
        with suppress(OSError, EOFError):
            self._line.send((work, hushed))
            self._pid = self._line.recv() if self._line.poll(_START_SECONDS) else None

    def messages(self, stop: threading.Event) -> Iterator[Any]:
        """What it tells us, until it ends. Once `stop` is set it has `STOP_SECONDS` for that."""
        deadline = None
        try:
            while self._pid and not (deadline and deadline.expired):
                if stop.is_set() and not deadline:
                    deadline = Deadline.after(STOP_SECONDS)
                    self._line.send(None)
                if self._line.poll(_LOOK_SECONDS):
                    yield self._line.recv()
        except (OSError, EOFError):
            self._pid = None

    def send(self, call: tuple[int, Callable[[], Any]]) -> None:
        """Have it call a function, and tell us the number with the result or the error.

        One that takes nothing from a full socket is killed, or we would wait here for good.
        """
        with Deadline.after(_SEND_SECONDS).interrupting(self.kill):
            self._line.send(call)

    def __enter__(self) -> Self:
        return self

    def kill(self) -> None:
        """Kill it, unless it has ended."""
        if pid := self._pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._line.close()
        if self._interpreter:
            self._interpreter.kill()
            self._interpreter.wait()


class Sandbox:
    """Calls functions in a child: on another core, or where a library can abort.

    A child that died is replaced. One that is `forked` must be closed before the command ends.
    """

    def __init__(self, *, forked: bool = False) -> None:
        self._lock, self._numbers, self._forked = threading.Lock(), count(), forked
        self._child: Child | None = None
        self._waiting: dict[int, Future[Any]] = {}

    def submit(self, function: Callable[[], _Result]) -> Future[_Result]:
        """Start `function`, which must be fit to pickle, as must its result."""
        answer: Future[_Result] = Future()
        with self._lock:
            if self._child is None:
                self._child = Child(_wait_for_calls, forked=self._forked)
                in_thread(partial(self._listen, self._child))
            self._waiting[number := next(self._numbers)] = answer
            with suppress(OSError):  # it has died, which `_listen` reports
                self._child.send((number, function))
        return answer

    def call(self, function: Callable[[], _Result], seconds: float) -> _Result:
        """Return what `function` does, or raise its error."""
        try:
            return self.submit(function).result(seconds)
        except TimeoutError:
            raise Unavailable(f"a child process gave no answer in {seconds:g} s") from None

    def close(self) -> None:
        if child := self._child:
            child.kill()

    def _listen(self, child: Child) -> None:
        for number, result, error in child.messages(threading.Event()):
            answer = self._waiting.pop(number)
            answer.set_exception(error) if error else answer.set_result(result)
        with self._lock, child:
            self._child = None
            while self._waiting:
                died = Unavailable("a child process has ended, and is started again")
                self._waiting.popitem()[1].set_exception(died)


def _wait_for_calls(_tell: Callable[[Any], None], stop: threading.Event) -> None:
    stop.wait()


def _fork_on_request(requests: socket.socket) -> None:
    """The spare's work: a child for each socket that it is sent, until the parent has gone."""
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if not os.fork():
            requests.close()
            _exit_after(lambda: _work(descriptors[0]))
        os.close(descriptors[0])
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                continue
    with suppress(ChildProcessError):
        while True:
            os.wait()


def _work(descriptor: int) -> None:
    line, stop, telling = _Line(descriptor), threading.Event(), threading.Lock()
    work, parents_hushed = line.recv()
    hushed.update(parents_hushed)

    def tell(message: Any) -> None:
        with telling, suppress(OSError):
            line.send(message)

    def answer(number: int, function: Callable[[], Any]) -> None:
        try:
            tell((number, function(), None))
        except Exception as error:
            tell((number, None, reportable(error)))

    def mind_parent() -> None:
        with suppress(OSError, EOFError):
            while call := line.recv():  # until it asks us to stop, or has died
                in_thread(partial(answer, *call))
        stop.set()
        Deadline().sleep(STOP_SECONDS)
        os._exit(1)

    tell(os.getpid())
    in_thread(mind_parent)
    work(tell, stop)


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """Run a process's work. The parent alone takes signals, and runs the handlers at exit."""
    try:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        work()
    finally:
        os._exit(0)


if __name__ == "__main__":
    tune()
    log.write_to_standard_error()
    _exit_after(lambda: _work(int(sys.argv[1])))
