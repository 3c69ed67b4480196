"""One selector loop over the sockets of a batch's workers. It never blocks on any of them."""

import selectors
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

from durable_parallel._wire.framing import READ_SIZE, read_frames
from durable_parallel._wire.messages import ToParent
from durable_parallel._workers.processes.process import Process

_READING = selectors.EVENT_READ
_BOTH = selectors.EVENT_READ | selectors.EVENT_WRITE


class Loop:
    """Sends to and reads from worker processes, and runs actions for other threads."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._actions: deque[Callable[[], object]] = deque()
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(self._wakeup, _READING)
        self._writing: set[Process] = set()

    def add(self, process: Process) -> None:
        self._selector.register(process.socket, _READING, process)

    def remove(self, process: Process) -> None:
        self._selector.unregister(process.socket)
        self._writing.discard(process)

    def soon(self, action: Callable[[], object]) -> None:
        """Have the loop's thread call `action`. Any thread may ask."""
        self._actions.append(action)
        self.wake()

    def wake(self) -> None:
        with suppress(OSError):  # The loop has been woken already, or is closed.
            self._waker.send(b"!")

    def send(self, process: Process, data: bytes, files: Sequence[BinaryIO] = ()) -> None:
        process.unsent.append((memoryview(data), files))
        self._write(process)

    def poll(self, seconds: float) -> list[Process]:
        """Wait for anything to happen, and return the processes that have something to read."""
        readable = []
        for key, events in self._selector.select(seconds):
            if key.data is None:
                self._wakeup.recv(READ_SIZE)
                continue
            if events & selectors.EVENT_WRITE:
                self._write(key.data)
            if events & selectors.EVENT_READ:
                readable.append(key.data)
        while self._actions:
            action = self._actions.popleft()
            action()
        return readable

    def read(self, process: Process, reads: int = 1) -> Iterator[ToParent]:
        """Yield the messages that have arrived. Raise `EOFError` after the worker's last one."""
        for _ in range(reads):
            try:
                data = process.socket.recv(READ_SIZE)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            if not data:
                raise EOFError
            yield from read_frames(process.received, data)

    def close(self) -> None:
        self._selector.close()
        self._wakeup.close()
        self._waker.close()

    def _write(self, process: Process) -> None:
        unsent = process.unsent
        try:
            while unsent:
                data, files = unsent[0]
                if files:
                    descriptors = [file.fileno() for file in files]
                    sent = socket.send_fds(process.socket, [data], descriptors)
                else:
                    sent = process.socket.send(data)
                if sent < len(data):
                    unsent[0] = data[sent:], ()
                else:
                    unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:  # The next read will find that the worker is dead.
            unsent.clear()
        if unsent and process not in self._writing:
            self._writing.add(process)
            self._selector.modify(process.socket, _BOTH, process)
        elif not unsent and process in self._writing:
            self._writing.remove(process)
            self._selector.modify(process.socket, _READING, process)
