"""An interpreter that has imported the package, and forks to run what `python ARGUMENTS` would.

`fork_server.py serve SOCKET` serves until its standard input ends. `fork_server.py SOCKET
ARGUMENTS` is its client for a shell, and so this file imports little at its top.
"""

import marshal
import os
import socket
import sys

_REQUEST_BYTES = 1 << 20
_NUMBER_BYTES = 4
# Slow to import and seldom needed, or with threads of their own, which a fork would lose.
_NOT_PRELOADED = r"__main__|\.web|arrow|parquet|frames|duckdb|mariadb|host_keys|sources\.sql"


def request(address, arguments, cwd, env, descriptors):
    """Start a process with these three standard files. The line gives its id, then its status."""
    line = socket.socket(socket.AF_UNIX)
    line.connect(address)
    socket.send_fds(line, [b"!"], descriptors)
    line.sendall(marshal.dumps((arguments, cwd, env)))
    line.shutdown(socket.SHUT_WR)
    return line


def next_number(line):
    number = line.recv(_NUMBER_BYTES)
    assert number, "the fork server has ended"
    return int.from_bytes(number, signed=True)


def _serve(address):
    import gc
    import select
    import signal
    from contextlib import suppress

    def tell(line, number):
        with suppress(OSError):
            line.sendall(number.to_bytes(_NUMBER_BYTES, signed=True))

    _preload()
    gc.freeze()
    listener, lines = socket.create_server(address, family=socket.AF_UNIX), {}
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    print("ready", flush=True)
    while sys.stdin not in (ready := select.select([sys.stdin, listener, woken], [], [])[0]):
        if listener in ready:
            line = listener.accept()[0]
            descriptors = socket.recv_fds(line, 1, 3)[1]
            wanted = marshal.loads(line.recv(_REQUEST_BYTES, socket.MSG_WAITALL))
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for ours in (listener, woken, waker, line, *lines.values()):
                    ours.close()
                _run(*wanted, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            tell(lines.setdefault(pid, line), pid)
        if woken in ready:
            woken.recv(4096)
            while lines and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with lines.pop(ended[0]) as line:
                    tell(line, os.waitstatus_to_exitcode(ended[1]))


def _preload():
    import importlib
    import pkgutil
    import re

    names = ["rich.console", "rich.table", "runpy", "streams", "structlog"]
    while names:
        try:
            module = importlib.import_module(name := names.pop())
        except ImportError:  # an earlier release used libraries that we no longer install
            continue
        if name.startswith("streams"):
            inner = pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}.")
            names += [one.name for one in inner if not re.search(_NOT_PRELOADED, one.name)]


def _run(arguments, cwd, env, descriptors):
    import atexit
    import runpy
    import threading
    import traceback

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdout = open(1, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    first, status = arguments[0], 0
    sys.argv = arguments[first in ("-c", "-m") :]
    sys.path.insert(0, cwd if first in ("-c", "-m") else os.path.dirname(os.path.abspath(first)))
    try:
        if first == "-c":
            exec(sys.argv[0], {"__name__": "__main__"})
        else:
            (runpy.run_module if first == "-m" else runpy.run_path)(
                sys.argv[0], run_name="__main__"
            )
    except SystemExit as ending:
        status = ending.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    try:  # all that an interpreter does as it ends, but for the slow freeing of its modules
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _serve(sys.argv[2])
    else:
        with request(sys.argv[1], sys.argv[2:], os.getcwd(), dict(os.environ), [0, 1, 2]) as line:
            next_number(line)
            sys.exit(next_number(line))
