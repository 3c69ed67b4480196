"""Workers that are threads of this process."""

import contextvars
import threading
from queue import SimpleQueue
from typing import Any

from durable_core.extend import Invocation
from durable_parallel._tasks import Advance, Body, Report, SharedJournal, Task, run_task


class ThreadWorkers:
    """A thread that ends a task advances the scheduler itself, and so finds its own next task.

    Going through the caller's thread would cost two more thread switches for each item.
    """

    def __init__(
        self, count: int, invocation: Invocation, journal: SharedJournal, body: Body
    ) -> None:
        self._count = count
        self._setting = invocation, journal, body
        self._variables = contextvars.copy_context()
        self._threads: list[threading.Thread] = []
        self._busy = 0
        self._is_over = False
        self._advancing = threading.Lock()
        self._tasks: SimpleQueue[tuple[Task, Any] | None] = SimpleQueue()
        self._for_caller: SimpleQueue[Report | BaseException | None] = SimpleQueue()

    def has_room(self, backlog: int, alone: bool) -> bool:
        return self._busy < self._count

    def start(self, task: Task, item: Any, alone: bool) -> None:
        self._busy += 1
        self._tasks.put((task, item))
        if self._busy > len(self._threads):
            thread = threading.Thread(target=self._serve, name="durable-branch", daemon=True)
            thread.start()
            self._threads.append(thread)

    def report(self, report: Report) -> None:
        self._for_caller.put(report)

    def drive(self, advance: Advance) -> None:
        self._advance = advance
        self._hand_in()
        while (news := self._for_caller.get()) is not None:
            if isinstance(news, BaseException):
                raise news
            self._hand_in(news)

    def close(self, at_once: bool) -> None:
        with self._advancing:
            self._is_over = True
        for _ in self._threads:
            self._tasks.put(None)
        # A thread cannot be killed. The poisoned journal stops it at its next operation.
        for thread in () if at_once else self._threads:
            thread.join()

    def _hand_in(self, *reports: Report, freed: int = 0) -> None:
        with self._advancing:
            if self._is_over:
                return
            self._busy -= freed
            try:
                if not self._advance(reports):
                    return
                self._for_caller.put(None)
            except BaseException as signal:
                self._for_caller.put(signal)
            self._is_over = True

    def _serve(self) -> None:
        while job := self._tasks.get():
            self._hand_in(self._variables.copy().run(run_task, *self._setting, *job), freed=1)
