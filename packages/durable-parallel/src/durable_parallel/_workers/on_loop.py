"""Workers for async functions in an async handler: each task is a fiber on the handler's loop."""

import asyncio
from contextvars import copy_context
from functools import partial
from typing import Any

from durable_core.extend.operations import Invocation
from durable_parallel._asyncio.fibers import Ending, Fiber, FiberGate
from durable_parallel._journal.gate import Cancelled, SharedJournal
from durable_parallel._tasks import Advance, Body, Report, Task, run_task


class LoopWorkers:
    def __init__(
        self, count: int, invocation: Invocation, own: Fiber, body: Body, journal: SharedJournal
    ) -> None:
        """`own` is the batch's fiber, in which the scheduler runs."""
        self._count = count
        self._invocation = invocation
        self._own = own
        self._body = body
        self._journal = journal
        self._running: dict[int, tuple[Fiber, FiberGate]] = {}
        self._reports: list[Report] = []
        self._news: asyncio.Future[None] | None = None

    def has_room(self) -> bool:
        return len(self._running) < self._count

    def start(self, task: Task, item: Any) -> None:
        journal = FiberGate(self._journal)
        run = partial(run_task, self._invocation, journal, self._body, task, item)
        fiber = Fiber(self._own.home, run, partial(self._ended, task.key), copy_context())
        self._running[task.key] = fiber, journal
        fiber.resume()

    def withdraw(self) -> None:
        pass

    def cancel(self, key: int) -> None:
        if running := self._running.pop(key, None):
            fiber, journal = running
            journal.shut(Cancelled())
            fiber.cancel()

    def report(self, report: Report) -> None:
        self._own.home.soon(partial(self._take, report))

    def drive(self, advance: Advance) -> None:
        while True:
            reports, self._reports = self._reports, []
            if advance(reports):
                return
            if not self._reports:
                self._news = self._own.home.loop.create_future()
                try:
                    self._own.wait(self._news, is_interruptible=True)
                except asyncio.CancelledError:
                    if self._journal.failure or not self._journal.is_stopping:
                        raise
                    for fiber, _ in self._running.values():  # their plain steps are still stored
                        fiber.cancel()

    def close(self, at_once: bool) -> None:
        for key in list(self._running):
            self.cancel(key)

    def _ended(self, key: int, ending: Ending) -> None:
        self._running.pop(key, None)
        self._take(ending.unwrap())

    def _take(self, report: Report) -> None:
        self._reports.append(report)
        if self._news and not self._news.done():
            self._news.set_result(None)
