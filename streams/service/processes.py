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
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any, NoReturn, Self, TypeVar

from streams.core.errors import StreamsError, Unavailable
from streams.service.deadline import Deadline, in_thread
from streams.service.log import explain, hushed, log

STOP_SECONDS = 20
_START_SECONDS = 60
_SEND_SECONDS = 10
_LOOK_SECONDS = 0.02
_spares: list[socket.socket] = []
_Result = TypeVar("_Result")

Work = Callable[[Callable[[Any], None], threading.Event], None]
"""What a child does. It is given a way to tell its parent things, and the signal to stop."""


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
