"""Worker processes, started on first use and kept warm between scopes and invocations."""

import atexit
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from durable_parallel._processes.frames import FrameReader
from durable_parallel._processes.pickling import Sources

# A fresh interpreter: a fork would share the parent's connections and random state, and
# multiprocessing's spawn would run an unguarded __main__ again.
_BOOT = (
    "(lambda sys, json: sys.path.__setitem__(slice(None), json.loads(sys.argv[1])))"
    "(__import__('sys'), __import__('json'));"
    "__import__('durable_parallel._processes.worker', fromlist=['main']).main()"
)


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


class Process:
    """The parent's end of one worker."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        # Never written to. However the parent dies, this pipe closes, and the worker is killed.
        watched, self._lifeline = os.pipe()
        descriptors = theirs.fileno(), watched
        flags = ["-O"] * sys.flags.optimize + ["-B"] * sys.dont_write_bytecode
        arguments = ["-P", "-c", _BOOT, json.dumps(import_path()), *map(str, descriptors)]
        try:
            self._popen = subprocess.Popen(
                [sys.executable, *flags, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # so that Ctrl-C reaches the parent alone
            )
        except BaseException:
            self.close()
            raise
        finally:
            theirs.close()
            os.close(watched)
        self.socket.setblocking(False)
        self.reader = FrameReader()
        self.unsent: deque[memoryview] = deque()
        self.scope: object = None
        """The scope that it was last set up for."""
        self._outputs = _outputs()
        self._sources: Sources = {}

    def is_alive(self) -> bool:
        return self._popen.poll() is None

    def take_on(self, sources: Sources) -> bool:
        """False if it has imported other code under those names, or prints to another place."""
        known = self._sources
        if self._outputs != _outputs() or any(known.get(k, v) != v for k, v in sources.items()):
            return False
        known.update(sources)
        return self.is_alive()

    def kill(self) -> str:
        """End it and its own children, and say how it ended."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        code = self._popen.wait()
        self.close()
        if code >= 0:
            return f"exit code {code}"
        return next((each.name for each in signal.Signals if each == -code), f"signal {-code}")

    def close(self) -> None:
        self.socket.close()
        os.close(self._lifeline)


class Pool:
    """Lends workers to scopes. Scopes that run side by side share one limit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._all: set[Process] = set()
        self._idle: list[Process] = []
        self._waiting: set[Callable[[], None]] = set()

    def lend(self, limit: int, sources: Sources, wake: Callable[[], None]) -> Process | None:
        """A worker, or None, in which case `wake` is called when one may be free."""
        with self._lock:
            while self._idle:
                if (process := self._idle.pop()).take_on(sources):
                    return process
                self._all.remove(process)
                process.kill()
            if len(self._all) >= limit:
                self._waiting.add(wake)
                return None
            self._all.add(process := Process())
            process.take_on(sources)
            return process

    def take_back(self, process: Process) -> None:
        with self._lock:
            self._idle.append(process)
            self._wake()

    def kill(self, process: Process) -> str:
        with self._lock:
            if process not in self._all:  # the interpreter is exiting
                return "shutdown"
            self._all.remove(process)
            self._wake()
            return process.kill()

    def shut_down(self) -> None:
        for process in list(self._all):
            self.kill(process)
        self._idle.clear()

    def forget(self) -> None:
        """In a forked child: its copies of the lifelines would keep the workers alive."""
        for process in self._all:
            process.close()
        Pool.__init__(self)

    def _wake(self) -> None:
        while self._waiting:
            self._waiting.pop()()


def _outputs() -> list[tuple[int, int]]:
    found = []
    for descriptor in (1, 2):
        with suppress(OSError):
            status = os.fstat(descriptor)
            found.append((status.st_dev, status.st_ino))
    return found


pool = Pool()
atexit.register(pool.shut_down)
os.register_at_fork(after_in_child=pool.forget)
