"""The parent's side of a process scope: one selector loop, which never blocks on a worker."""

import os
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from durable_core import ServiceError
from durable_core.extend import Abort, Invocation, Update, classes
from durable_parallel._combiner import CombiningJournal
from durable_parallel._processes import logs
from durable_parallel._processes.frames import READ_SIZE, frame
from durable_parallel._processes.pickling import Packer, Parcel
from durable_parallel._processes.pool import Process, import_path, pool
from durable_parallel._processes.worker import Setup
from durable_parallel._settings import usable_cores
from durable_parallel._tasks import Advance, Lost, Report, Task

_MOST_TASKS = 16
_CHECK_EVERY = 0.25  # a dead worker's socket stays open if a child of its own holds it
_GRACE = 0.25


@dataclass(eq=False)
class _Lease:
    process: Process
    tasks: set[int] = field(default_factory=set)
    storing: int = 0
    """How many of its tasks only wait for a result to be stored."""
    is_alone: bool = False
    awaits_writing: bool = False


class ProcessWorkers:
    def __init__(
        self, count: int, invocation: Invocation, parcel: Parcel, journal: CombiningJournal
    ) -> None:
        self._count = count
        self._limit = max(count, usable_cores())
        self._pace = invocation.pace
        self._parcel = parcel
        self._journal = journal
        surroundings = import_path(), os.getcwd(), dict(os.environ), logs.current_levels()
        self._setup = frame("setup", Setup(invocation.portable(), parcel.body, *surroundings))
        self._scope = object()
        self._leases: list[_Lease] = []
        self._reports: list[Report] = []
        self._inbox: deque[Callable[[], object]] = deque()  # what other threads ask of the loop
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._check_at = time.monotonic() + _CHECK_EVERY

    def has_room(self, backlog: int, alone: bool) -> bool:
        if any(not lease.tasks for lease in self._leases):
            return True
        if len(self._leases) < self._count and self._lease():
            return True
        # A further task fills a worker's wait. Near the end it is left for whoever comes free.
        lease = None if alone else self._least_loaded()
        return lease is not None and len(lease.tasks) < min(_MOST_TASKS, backlog // self._count + 1)

    def start(self, task: Task, item: Any, alone: bool) -> None:
        lease = self._least_loaded()
        assert lease
        lease.tasks.add(task.key)
        lease.is_alone = alone
        self._send(lease, frame("task", task, self._parcel.items[task.key], self._pace))

    def report(self, report: Report) -> None:
        self._soon(lambda: self._reports.append(report))

    def drive(self, advance: Advance) -> None:
        reports: list[Report] = []
        while not advance(reports):
            for lease in [each for each in self._leases if not each.tasks]:
                self._let_go(lease)
                pool.take_back(lease.process)
            self._poll(_CHECK_EVERY)
            self._journal.post()  # raises if storing has failed meanwhile
            reports, self._reports = self._reports, []

    def close(self, at_once: bool) -> None:
        try:
            # After an abort, a worker that stops soon stays warm. The rest are killed.
            give_up = time.monotonic() + (0 if at_once else _GRACE)
            while any(lease.tasks for lease in self._leases) and time.monotonic() < give_up:
                self._poll(max(0, give_up - time.monotonic()))
        finally:
            for lease in list(self._leases):
                self._let_go(lease)
                is_dirty = at_once or lease.tasks or lease.process.unsent
                (pool.kill if is_dirty else pool.take_back)(lease.process)
            self._selector.close()
            self._bell.close()
            self._bell_push.close()

    def _least_loaded(self) -> _Lease | None:
        free = (
            lease
            for lease in self._leases
            if not lease.tasks or (lease.storing == len(lease.tasks) and not lease.is_alone)
        )
        return min(free, key=lambda lease: len(lease.tasks), default=None)

    def _lease(self) -> bool:
        process = pool.lend(self._limit, self._parcel.sources, self._ring)
        if process is None:
            return False
        self._leases.append(lease := _Lease(process))
        self._selector.register(process.socket, selectors.EVENT_READ, lease)
        if process.scope is not self._scope:
            process.scope = self._scope
            self._send(lease, self._setup)
        return True

    def _let_go(self, lease: _Lease) -> None:
        self._leases.remove(lease)
        self._selector.unregister(lease.process.socket)

    def _soon(self, action: Callable[[], object]) -> None:
        self._inbox.append(action)
        self._ring()

    def _ring(self) -> None:
        with suppress(OSError):  # it is ringing already, or the scope has ended
            self._bell_push.send(b"!")

    def _poll(self, timeout: float) -> None:
        for key, events in self._selector.select(timeout):
            if (lease := key.data) is None:
                self._bell.recv(READ_SIZE)
                continue
            if events & selectors.EVENT_WRITE:
                self._write(lease)
            if events & selectors.EVENT_READ and self._read(lease) == b"":
                self._bury(lease)
        while self._inbox:
            self._inbox.popleft()()
        if time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + _CHECK_EVERY
            for lease in [each for each in self._leases if not each.process.is_alive()]:
                while self._read(lease):
                    pass
                self._bury(lease)

    def _bury(self, lease: _Lease) -> None:
        self._let_go(lease)
        cause = pool.kill(lease.process)
        self._reports += (Report(Lost(key, cause)) for key in sorted(lease.tasks))

    def _send(self, lease: _Lease, data: bytes) -> None:
        lease.process.unsent.append(memoryview(data))
        self._write(lease)

    def _write(self, lease: _Lease) -> None:
        connection, unsent = lease.process.socket, lease.process.unsent
        try:
            while unsent:
                if rest := unsent[0][connection.send(unsent[0]) :]:
                    unsent[0] = rest
                else:
                    unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:  # reading will find it dead
            unsent.clear()
        if lease.awaits_writing != bool(unsent):
            lease.awaits_writing = bool(unsent)
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if unsent else 0)
            self._selector.modify(connection, events, lease)

    def _read(self, lease: _Lease) -> bytes | None:
        """Serve what has arrived. Returns None if nothing has, and no bytes at the end."""
        try:
            data = lease.process.socket.recv(READ_SIZE)
        except BlockingIOError:
            return None
        except ConnectionError:
            return b""
        for message in lease.process.reader.feed(data):
            self._serve(lease, message)
        return data

    def _serve(self, lease: _Lease, message: tuple[Any, ...]) -> None:
        match message:
            case "report", report:
                lease.tasks.remove(report.event.key)
                self._reports.append(report)
            case "commit", number, updates, gives_way:
                self._commit(lease, number, updates, gives_way)
            case "post", updates if not self._journal.failure:
                self._journal.post(*updates)
            case "get", number, id:
                self._answer(lease, number, self._journal.get(id))
            case "count", number:
                self._answer(lease, number, self._journal.count())
            case "watch", number, awaits:
                wake = partial(self._answer, lease, number)
                self._journal.watch(awaits, partial(self._soon, wake))
            case "class", number, name:
                found = classes.find(name)
                self._answer(lease, number, None if found is None else Packer().try_dumps(found))
            case "log", fields:
                logs.handle_forwarded(fields)

    def _commit(
        self, lease: _Lease, number: int, updates: tuple[Update, ...], gives_way: bool
    ) -> None:
        def answer() -> None:
            lease.storing -= gives_way
            failure = self._journal.failure and Abort(ServiceError("The invocation is ending."))
            self._answer(lease, number, failure)

        lease.storing += gives_way
        self._journal.commit_then(updates, partial(self._soon, answer))

    def _answer(self, lease: _Lease, number: int, value: Any = None) -> None:
        if lease in self._leases:
            self._send(lease, frame("answer", number, value))
