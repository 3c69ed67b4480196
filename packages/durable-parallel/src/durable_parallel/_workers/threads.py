"""Workers that are threads of this process."""

import contextvars
import threading
from queue import SimpleQueue
from typing import Any

from durable_core.extend.operations import Invocation
from durable_parallel._journal.gate import Abandoned, Gate, SharedJournal
from durable_parallel._tasks import Advance, Body, Report, Task, run_task
from durable_parallel._workers.waiting import take_next


class ThreadWorkers:
    """The `Workers` for `Threads`.

    A thread that ends a task advances the scheduler itself, and so finds its own next task.
    Going through the caller's thread would cost two more thread switches for each item.
    """

    def __init__(
        self, count: int, invocation: Invocation, body: Body, journal: SharedJournal
    ) -> None:
        self._count = count
        self._invocation = invocation
        self._journal = journal
        self._body = body
        self._variables = contextvars.copy_context()
        self._threads: list[threading.Thread] = []
        self._running: dict[int, Gate] = {}
        self._has_cancelled = False
        self._is_over = False
        self._advancing = threading.Lock()
        self._tasks: SimpleQueue[tuple[Gate, Task, Any] | None] = SimpleQueue()
        self._for_caller: SimpleQueue[Report | BaseException | None] = SimpleQueue()
        """What `drive` must pass to the scheduler, or raise. None means that the batch is done."""

    def has_room(self) -> bool:
        return len(self._running) < self._count

    def start(self, task: Task, item: Any) -> None:
        gate = Gate(self._journal)
        self._running[task.key] = gate
        self._tasks.put((gate, task, item))
        if len(self._running) > len(self._threads):
            thread = threading.Thread(target=self._serve, name="durable-branch", daemon=True)
            thread.start()
            self._threads.append(thread)

    def withdraw(self) -> None:
        pass

    def wind_down(self) -> None:
        for gate in self._running.values():
            gate.latch.is_stopping = True

    def cancel(self, key: int) -> None:
        self._has_cancelled = True
        self._running[key].shut(Abandoned())

    def report(self, report: Report) -> None:
        self._for_caller.put(report)

    def drive(self, advance: Advance) -> None:
        self._advance = advance
        self._advance_scheduler()
        while (message := take_next(self._for_caller)) is not None:
            if isinstance(message, BaseException):
                raise message
            self._advance_scheduler(message)

    def close(self, at_once: bool) -> None:
        with self._advancing:
            self._is_over = True
        for _ in self._threads:
            self._tasks.put(None)
        # A thread cannot be killed. Its journal stops it at its next operation.
        if not (at_once or self._has_cancelled):
            for thread in self._threads:
                thread.join()

    def _advance_scheduler(self, *reports: Report, ended: int | None = None) -> None:
        """Pass reports to the scheduler. `ended` is the key of a task that this thread ran."""
        with self._advancing:
            if self._is_over:
                return
            if ended is not None:
                del self._running[ended]
            try:
                if not self._advance(reports):
                    return
                self._for_caller.put(None)
            except BaseException as signal:
                self._for_caller.put(signal)
            self._is_over = True

    def _serve(self) -> None:
        """Run tasks until `close` sends None. This is the body of each thread."""
        while job := self._tasks.get():
            gate, task, item = job
            variables = self._variables.copy()
            report = variables.run(run_task, self._invocation, gate, self._body, task, item)
            self._advance_scheduler(report, ended=task.key)
