"""Workers for the async functions of a batch in an async handler. All run on the handler's loop.

    the batch's fiber                         one fiber for each running task
    drive: advance(reports) --- start ------> run_task
           pauses until there is a report <-- ends, or reports from any thread

A task here is the scheduler's: one run of a branch. Each writes through a gate of its own, which
cancelling shuts. Only `report` may be called from another thread than the loop's.
"""

import asyncio
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

from durable_core.extend.operations import Invocation
from durable_parallel._asyncio.endings import Ending
from durable_parallel._asyncio.fibers import Fiber, FiberGate, FunctionFiber
from durable_parallel._journal.gate import Abandoned, SharedJournal
from durable_parallel._tasks import Advance, Body, Report, Task, run_task


class _RunningTask(NamedTuple):
    fiber: Fiber
    gate: FiberGate


class LoopWorkers:
    """The `Workers` that run each task of a batch in a fiber."""

    def __init__(
        self,
        max_running: int,
        invocation: Invocation,
        batch_fiber: Fiber,
        body: Body,
        journal: SharedJournal,
    ) -> None:
        """`batch_fiber` is the fiber in which the batch's scheduler runs."""
        self._max_running = max_running
        self._invocation = invocation
        self._batch_fiber = batch_fiber
        self._shared_loop = batch_fiber.shared_loop
        self._body = body
        self._journal = journal
        self._running: dict[int, _RunningTask] = {}
        self._reports: list[Report] = []
        """The reports that the scheduler has not seen yet."""
        self._report_arrived: asyncio.Future[None] | None = None

    def has_room(self) -> bool:
        return len(self._running) < self._max_running

    def start(self, task: Task, item: Any) -> None:
        gate = FiberGate(self._journal)
        run = partial(run_task, self._invocation, gate, self._body, task, item)
        on_end = partial(self._on_task_end, task.key)
        fiber = FunctionFiber(self._shared_loop, run, on_end, copy_context())
        self._running[task.key] = _RunningTask(fiber, gate)
        fiber.resume()

    def withdraw(self) -> None:
        """Do nothing, since every task starts at once and none is ever queued."""

    def wind_down(self) -> None:
        for running in self._running.values():
            running.gate.latch.is_stopping = True

    def cancel(self, key: int) -> None:
        running = self._running.pop(key, None)
        if running is not None:
            running.gate.shut(Abandoned())
            running.fiber.cancel()

    def report(self, report: Report) -> None:
        self._shared_loop.call_from_any_thread(partial(self._add_report, report))

    def drive(self, advance: Advance) -> None:
        """Pass reports to the scheduler's `advance` until it says that the batch is over."""
        while True:
            reports = self._reports
            self._reports = []
            is_over = advance(reports)
            if is_over:
                return
            if not self._reports:  # A task that `advance` started may have ended already.
                self._wait_for_report()

    def close(self, at_once: bool) -> None:
        for key in list(self._running):
            self.cancel(key)

    def _wait_for_report(self) -> None:
        self._report_arrived = self._shared_loop.loop.create_future()
        try:
            self._batch_fiber.wait(self._report_arrived, is_interruptible=True)
        except asyncio.CancelledError:
            was_cancelled_by_task = self._journal.is_stopping and not self._journal.failure
            if not was_cancelled_by_task:
                raise
            # The gates stay open, so that the plain steps which are running are still stored.
            for running in self._running.values():
                running.fiber.cancel()

    def _on_task_end(self, key: int, ending: Ending) -> None:
        self._running.pop(key, None)
        self._add_report(ending.unwrap())

    def _add_report(self, report: Report) -> None:
        self._reports.append(report)
        if self._report_arrived is not None and not self._report_arrived.done():
            self._report_arrived.set_result(None)
