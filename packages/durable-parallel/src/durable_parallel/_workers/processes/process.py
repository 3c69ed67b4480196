"""The parent's end of one worker process."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import BinaryIO, NamedTuple

from durable_parallel._workers.processes.launch import Launch
from durable_parallel._workers.processes.messages import READ_SIZE, FrameReader

# A fresh interpreter: a fork would share the parent's connections and random state, and
# multiprocessing's spawn would run an unguarded __main__ again.
_BOOT = (
    "import gc, sys; sys.path[:] = sys.argv[4:];"
    "gc.disable();"  # imports make no garbage, and the first batch brings the parent's setting
    "__import__('durable_parallel._workers.processes.worker', fromlist=['main']).main()"
)
_OWN_FRAMES = ("/durable_core/", "/durable_parallel/", '"<string>"')


class Death(NamedTuple):
    cause: str
    stack: str


class Process:
    def __init__(self, launch: Launch) -> None:
        with ExitStack() as theirs, ExitStack() as ours:
            self.socket, their_socket = socket.socketpair()
            ours.enter_context(self.socket)
            theirs.enter_context(their_socket)
            # Never written to. However the parent dies, this closes, and the worker is killed.
            watched, lifeline = os.pipe()
            ours.callback(os.close, lifeline)
            theirs.callback(os.close, watched)
            self._crash_report, reporter = os.pipe()
            ours.callback(os.close, self._crash_report)
            theirs.callback(os.close, reporter)
            descriptors = their_socket.fileno(), watched, reporter
            arguments = ["-c", _BOOT, *map(str, descriptors), *launch.path]
            self._popen = subprocess.Popen(
                [sys.executable, *launch.options, *arguments],
                env=os.environ | launch.thread_variables,
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # so that Ctrl-C reaches the parent alone
            )
            self._descriptors = ours.pop_all()
        self.socket.setblocking(False)
        os.set_blocking(self._crash_report, False)
        self.launch = launch
        self.pid = self._popen.pid
        self.reader = FrameReader()
        self.unsent: deque[tuple[memoryview, Sequence[BinaryIO]]] = deque()
        self.batch: object = None
        """The batch that it was last set up for."""
        self.items_run = 0
        self._killing = threading.Lock()
        self._death: Death | None = None

    def is_alive(self) -> bool:
        return self._popen.poll() is None

    def ask_to_exit(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def await_exit(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(seconds)

    def kill(self) -> Death:
        """End it and its own children, if it has not ended. What it sent can still be read."""
        with self._killing:
            if self._death is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
                self._death = Death(_describe(self._popen.wait()), self._read_stack())
            return self._death

    def close(self) -> None:
        self._descriptors.close()

    def _read_stack(self) -> str:
        """What faulthandler wrote, if native code crashed."""
        try:
            lines = os.read(self._crash_report, READ_SIZE).decode(errors="replace").splitlines()
        except BlockingIOError:
            return ""
        return "\n".join(line for line in lines if not any(own in line for own in _OWN_FRAMES))


def _describe(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    return next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
