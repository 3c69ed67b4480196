"""Workers that are threads of this process."""

import contextvars
import threading
from queue import SimpleQueue
from typing import Any

from durable_core.extend import Invocation
from durable_parallel._tasks import Body, Report, SharedJournal, Task, Woken, run_task


class ThreadWorkers:
    def __init__(
        self, count: int, invocation: Invocation, journal: SharedJournal, body: Body
    ) -> None:
        self._count = count
        self._setting = invocation, journal, body
        self._threads: list[threading.Thread] = []
        self._busy = 0
        self._tasks: SimpleQueue[tuple[contextvars.Context, Task, Any] | None] = SimpleQueue()
        self._reports: SimpleQueue[Report] = SimpleQueue()

    def has_room(self, backlog: int, alone: bool) -> bool:
        return self._busy < self._count

    def start(self, task: Task, item: Any, alone: bool) -> None:
        self._busy += 1
        self._tasks.put((contextvars.copy_context(), task, item))
        if self._busy > len(self._threads):
            thread = threading.Thread(target=self._serve, name="durable-branch", daemon=True)
            thread.start()
            self._threads.append(thread)

    def report(self, report: Report) -> None:
        self._reports.put(report)

    def wait(self) -> list[Report]:
        reports = [self._reports.get()]
        while not self._reports.empty():
            reports.append(self._reports.get())
        self._busy -= sum(not isinstance(report.event, Woken) for report in reports)
        return reports

    def close(self, at_once: bool) -> None:
        for _ in self._threads:
            self._tasks.put(None)
        # A thread cannot be killed. The poisoned journal stops it at its next operation.
        for thread in () if at_once else self._threads:
            thread.join()

    def _serve(self) -> None:
        while job := self._tasks.get():
            context, task, item = job
            self._reports.put(context.run(run_task, *self._setting, task, item))
