"""A batch on a cluster whose workers are threads of this process, as with `processes=False`.

    InProcessWorkers --a ticket--> Dask's scheduler --> run_ticket, on a worker's thread
         |    ^                                              |   |
         |    '-------------------the report-----------------'   |
         '--> _waiting: the task and its item, by ticket <--takes'

Nothing is pickled, because a copy of one of the user's classes would clash with the original in
the same process. So items share this program's objects, and write to its journal, as on threads.

Whoever takes a ticket out of `_waiting` decides its fate: a worker runs it, or the parent withdraws
it. So a task runs at most once, even if Dask schedules it twice.
"""

import contextvars
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from distributed import get_worker

from durable_core.extend.operations import Abort, Invocation, Outage
from durable_parallel._journal.gate import Abandoned, Gate, SharedJournal
from durable_parallel._tasks import Body, Declined, Halted, Ran, Report, Task, run_task
from durable_parallel._workers.dask.cluster import (
    COUNT_EVERY,
    LOOK_EVERY,
    PATIENCE,
    TASKS_PER_THREAD,
    Cluster,
)
from durable_parallel._workers.dask.driving import DrivenWorkers

_waiting: dict[str, Callable[[], None]] = {}
"""By ticket, the tasks that have been given to Dask and have not begun."""


def run_ticket(ticket: str) -> None:
    """Run the task that has this ticket, unless it was withdrawn. Every Dask task calls this."""
    run = _waiting.pop(ticket, None)
    if run is not None:
        run()


class _Started(NamedTuple):
    ticket: str
    gate: Gate


class InProcessWorkers(DrivenWorkers):
    """The `Workers` for a cluster in this process. All but `report` runs on the driving thread."""

    def __init__(
        self, cluster: Cluster, invocation: Invocation, body: Body, journal: SharedJournal
    ) -> None:
        super().__init__()
        self._cluster = cluster
        self._invocation = invocation
        self._body = body
        self._journal = journal
        self._context = contextvars.copy_context()
        self._started: dict[int, _Started] = {}
        self._unsent: list[int] = []
        self._futures: dict[str, Any] = {}
        self._has_cancelled = False
        self._counting: Future[Any] | None = None
        self._count_at = time.monotonic() + COUNT_EVERY

    def has_room(self) -> bool:
        threads = self._cluster.threads or 1  # A cluster may start workers once it has tasks.
        return len(self._started) < TASKS_PER_THREAD * threads

    def start(self, task: Task, item: Any) -> None:
        ticket = self._cluster.new_key()
        gate = Gate(self._journal)
        self._started[task.key] = _Started(ticket, gate)
        _waiting[ticket] = partial(self._run, gate, task, item)
        self._unsent.append(task.key)

    def withdraw(self) -> None:
        for key in list(self._started):
            if self._take_back(key):
                self.report(Declined(key))

    def wind_down(self) -> None:
        self.withdraw()
        for started in self._started.values():
            started.gate.latch.is_stopping = True

    def cancel(self, key: int) -> None:
        if key in self._started and not self._take_back(key):
            self._has_cancelled = True
            self._started[key].gate.shut(Abandoned())

    def _submit_and_wait(self) -> None:
        self._submit()
        self._run_actions(timeout=LOOK_EVERY)
        self._cluster.check_connection()
        self._count_threads()

    def close(self, at_once: bool) -> None:
        for key in list(self._started):
            self._take_back(key)
        if self._counting is not None:
            self._counting.cancel()
        try:
            # A thread cannot be killed. Its journal stops it at its next operation.
            while self._started and not (at_once or self._has_cancelled):
                self._run_actions(timeout=LOOK_EVERY)
        finally:
            while self._futures:
                _, future = self._futures.popitem()
                future.release()

    def _run(self, gate: Gate, task: Task, item: Any) -> None:
        """Run one task. This is called on a thread of Dask's."""
        began = time.monotonic()
        context = self._context.copy()
        # The item sees the driver's context variables, and the one that `get_worker` reads.
        worker = get_worker()
        for variable, value in contextvars.copy_context().items():
            if value is worker:
                context.run(variable.set, worker)
        report = context.run(run_task, self._invocation, gate, self._body, task, item)
        if isinstance(report, Ran):
            report = report._replace(seconds=time.monotonic() - began)
        self._actions.put(partial(self._finish, report))

    def _finish(self, report: Report) -> None:
        del self._started[report.key]
        self._reports.append(report)

    def _take_back(self, key: int) -> bool:
        """Keep a task from beginning. Return False if it has begun already."""
        if _waiting.pop(self._started[key].ticket, None) is None:
            return False
        del self._started[key]
        return True

    def _submit(self) -> None:
        keys = [key for key in self._unsent if key in self._started]
        self._unsent = []
        if not keys:
            return
        tickets = [self._started[key].ticket for key in keys]
        # Dask would take an argument that equals a task's key for a dependency on that task.
        names = [f"{ticket}-task" for ticket in tickets]
        futures = self._cluster.submit(run_ticket, tickets, names)
        for key, ticket, future in zip(keys, tickets, futures, strict=True):
            self._futures[ticket] = future
            future.add_done_callback(partial(self._note_done, key, ticket))

    def _note_done(self, key: int, ticket: str, future: object) -> None:
        self._actions.put(partial(self._release, key, ticket))

    def _release(self, key: int, ticket: str) -> None:
        """Let go of a task that Dask is done with, and stop the map if it never began."""
        self._futures.pop(ticket).release()
        if ticket in _waiting and self._take_back(key):
            self._cluster.check_connection()
            message = "The Dask cluster has dropped a task, or run it outside this process."
            self._reports.append(Halted(key, Abort(Outage(message))))

    def _count_threads(self) -> None:
        """Follow the cluster's size, which also shows whether its scheduler is still there."""
        cluster = self._cluster
        if self._counting is None:
            if time.monotonic() > self._count_at:
                self._counting = cluster.start(cluster.client.nthreads, PATIENCE)
        elif self._counting.done():
            try:
                cluster.threads = sum(self._counting.result().values())
            except Exception as error:
                raise cluster.outage(error) from error
            self._counting = None
            self._count_at = time.monotonic() + COUNT_EVERY
