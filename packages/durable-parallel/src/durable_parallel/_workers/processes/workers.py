"""The parent's side of a batch on processes: it starts tasks, serves them, and sees them end.

    Scheduler --start--> ProcessWorkers --Setup, Start, Answer--> a worker (worker.py)
        ^-----reports-------'   |   ^------Finished, Ask, Post-------'
                                '--borrow, take_back--> the pool (pool.py)

One thread drives all of this, through the selector loop in loop.py. Other threads, such as the
journal's, hand their work to it with `Loop.soon`.
"""

import math
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, cast

from durable_core.extend.operations import (
    Abort,
    DiskError,
    Invocation,
    LeftBlobs,
    Suspend,
    Update,
    Verdict,
    classes,
)
from durable_parallel._journal.gate import Abandoned, SharedJournal, Unawaited
from durable_parallel._rates import ask_turn
from durable_parallel._tasks import (
    Advance,
    Cell,
    Declined,
    Died,
    Ended,
    Halted,
    Killed,
    QueueingWorkers,
    Report,
    Task,
    as_signal,
    pace_of,
)
from durable_parallel._values.launcher import Launcher
from durable_parallel._values.settings import Processes
from durable_parallel._wire import framing, logs, messages
from durable_parallel._wire.exceptions import receive_error
from durable_parallel._workers.machine import is_on_lambda, usable_cores
from durable_parallel._workers.processes.loop import Loop
from durable_parallel._workers.processes.packer import ProcessPacker
from durable_parallel._workers.processes.pool import Borrower, Spares, pool
from durable_parallel._workers.processes.process import Process, plan_launch
from durable_parallel._workers.processes.queueing import MAX_ORDER_BYTES, QueuedTask, TaskQueue
from durable_parallel._workers.processes.surroundings import read_surroundings

IDLE_SECONDS = 300.0
# We must look for dead workers, since a socket stays open if the worker's own child holds it.
_LIVENESS_CHECK_SECONDS = 0.1
# When a batch closes, a busy worker gets this long to stop before it is killed.
_GRACE_SECONDS = 0.25
# A batch keeps a worker this long though another batch wants it, since changing over takes time.
_MIN_LEASE_SECONDS = 0.25
# This many reads take more than a socket holds, but still end if its writer never pauses.
_READS_TO_EMPTY = 256


@dataclass(eq=False)
class _Lease:
    """A process that this batch has borrowed from the pool, and what it is doing."""

    process: Process
    since: float = field(default_factory=time.monotonic)
    key: int | None = None
    """The key of its task, if it has one."""
    was_queued: bool = False
    """Whether that task was queued, so that the worker may yet skip it."""
    queue: TaskQueue = field(default_factory=TaskQueue)
    clock: messages.ClockSet | None = None
    """When the running attempt times out, if it has a timeout."""
    verdicts: dict[int, Verdict] = field(default_factory=dict)
    """How the items of its task have ended so far, in case the process is lost."""
    finished_items: dict[int, Cell] | None = None
    """The `finished_items` of its task."""
    is_spoiled: bool = False
    """Whether it must not get another task."""
    is_leaving: bool = False
    """Whether it has said that it is exiting, having been idle for long."""


class ProcessWorkers(QueueingWorkers):
    """The `Workers` for `Processes`. It borrows processes from the pool as tasks need them."""

    def __init__(
        self,
        settings: Processes,
        invocation: Invocation,
        packer: ProcessPacker,
        journal: SharedJournal,
        launcher: Launcher | None = None,
    ) -> None:
        cores = usable_cores()
        self._count = settings.count or cores
        self._spares = None if settings.count else Spares(cores)
        self._max_items = settings.max_items or math.inf
        self._pace = pace_of(invocation)
        self._packer = packer
        self._journal = journal
        self._storage = invocation.storage
        self._syncs: set[threading.Thread] = set()
        """A thread for each result whose blobs are being synced."""
        self._launch = plan_launch(self._count, invocation.purpose, launcher)
        surroundings = read_surroundings(self._launch.thread_variables)
        idle_seconds = None if is_on_lambda() else IDLE_SECONDS
        body, self._body_files = packer.body
        self._setup = messages.Setup(
            invocation.portable(), body, packer.storage, surroundings, idle_seconds, is_first=True
        )
        self._batch = object()
        self._leases: dict[Process, _Lease] = {}
        self._free: list[_Lease] = []
        self._reports: list[Report] = []
        self._reports_being_handled: list[Report] = []
        self._queueing: _Lease | None = None
        """The lease whose queue is being filled."""
        self._loop = Loop()
        self._borrower = Borrower(max(cores, self._count), self._loop.wake)
        self._has_permit = False
        self._wants_permit = False
        self._is_winding_down = False
        self._check_at = time.monotonic() + _LIVENESS_CHECK_SECONDS

    def overlap_syncs(self) -> None:
        self._setup = self._setup._replace(leaves_blobs=True)

    def has_room(self) -> bool:
        if len(self._syncs) > self._count:  # The disk is behind, and a crash would lose them all.
            return False
        if self._free or self._has_permit:
            return True
        if len(self._leases) < self._count:
            self._has_permit = pool.reserve(self._borrower)
            self._wants_permit = not self._has_permit
        return self._has_permit

    def start(self, task: Task, item: Any) -> None:
        packed, files = self._packer.pack(task.identity, item)
        refusal = self._refusal()
        lease = self._free.pop() if self._free else self._borrow()
        lease.key = task.key
        lease.was_queued = False
        lease.finished_items = task.finished_items
        start = messages.Start(task, packed, self._pace, refusal)
        self._send_order(lease, start, files)

    def can_queue(self) -> bool:
        if self._queueing is not None and self._queueing.queue.has_room():
            return True
        self._send_queued()
        if self._syncs or self._max_items < math.inf:
            return False
        for lease in self._leases.values():
            if lease.key is not None and lease.queue.has_room() and self._may_keep(lease):
                self._queueing = lease
                return True
        return False

    def queue(self, task: Task, item: Any, opening: Sequence[Update]) -> None:
        lease = self._queueing
        assert lease is not None
        packed, files = self._packer.pack(task.identity, item)
        refusal = self._refusal()
        lease.queue.add(QueuedTask(task.key, opening))
        start = messages.Start(task, packed, self._pace, refusal, lease.queue.start_by)
        self._send_order(lease, start, files)

    def count_waiting(self) -> int:
        return len(self._syncs) + sum(len(lease.queue.tasks) for lease in self._leases.values())

    def drain(self) -> Sequence[Report]:
        if self._queueing is not None and self._queueing.queue.unsent:
            self._queueing.queue.withdraw()  # The worker has not heard of these.
        self._poll(0)
        while any(lease.queue.tasks for lease in self._leases.values()):
            self._poll(_LIVENESS_CHECK_SECONDS)
        for thread in self._syncs:
            thread.join()
        self._poll(0)
        return [*self._reports_being_handled, *self._reports]

    def _refusal(self) -> BaseException | None:
        """Return the signal that a task must raise if it starts anything new, or None."""
        try:
            self._journal.check()
        except (Suspend, Abandoned) as signal:
            return signal
        return None

    def _send_order(self, lease: _Lease, start: messages.Start, files: Sequence[BinaryIO]) -> None:
        process = lease.process
        process.items_run += start.task.size
        new_variables = self._packer.pickling.variables.found[process.variables_sent :]
        if new_variables:
            process.variables_sent += len(new_variables)
            self._loop.send(process, framing.frame(messages.Follow(new_variables)))
        order = framing.frame(start)
        if files or len(order) > MAX_ORDER_BYTES:
            lease.queue.close()
        elif start.start_by is not None:
            lease.queue.unsent.append(order)
            return
        self._send_queued()
        self._loop.send(process, order, files)

    def _send_queued(self) -> None:
        """Send the orders that have been gathered for a worker's queue, in one write."""
        lease = self._queueing
        self._queueing = None
        if lease is not None and lease.queue.unsent:
            orders = b"".join(lease.queue.unsent)
            lease.queue.unsent.clear()
            self._loop.send(lease.process, orders)

    def withdraw(self) -> None:
        pass

    def wind_down(self) -> None:
        self._is_winding_down = True

    def cancel(self, key: int) -> None:
        for lease in list(self._leases.values()):
            if lease.key != key:
                continue
            if lease.finished_items is None:
                self._release(lease)
            else:
                self._end(lease)  # This also reads of the last items that it has finished.

    def report(self, report: Report) -> None:
        self._loop.soon(lambda: self._reports.append(report))

    def drive(self, advance: Advance) -> None:
        while True:
            self._reports_being_handled = self._reports
            self._reports = []
            was_waiting = self._wants_permit
            self._wants_permit = False
            if advance(self._reports_being_handled):
                return
            self._send_queued()
            if was_waiting and not self._wants_permit:
                pool.stop_waiting(self._borrower)
            while self._free and not self._syncs:
                self._release(self._free.pop())
            self._poll(_LIVENESS_CHECK_SECONDS)
            failure = self._journal.failure
            if failure:
                raise failure

    def close(self, at_once: bool) -> None:
        pool.leave(self._borrower)
        try:
            # After an abort, a worker that stops soon stays warm. The rest are killed.
            give_up = time.monotonic() + (0 if at_once else _GRACE_SECONDS)
            while len(self._leases) > len(self._free) and time.monotonic() < give_up:
                self._poll(give_up - time.monotonic())
        finally:
            if self._has_permit:
                pool.free_permit()
            for lease in list(self._leases.values()):
                self._release(lease)
            self._loop.close()
            for thread in self._syncs:
                thread.join()

    def _borrow(self) -> _Lease:
        """Borrow a process from the pool, and set it up for this batch if need be."""
        process = pool.borrow(self._launch, self._max_items)
        self._has_permit = False
        lease = _Lease(process)
        self._leases[process] = lease
        self._loop.add(process)
        if process.batch is not self._batch:
            process.batch = self._batch
            process.variables_sent = 0
            self._loop.send(process, framing.frame(self._setup), self._body_files)
            self._setup = self._setup._replace(is_first=False)
        return lease

    def _release(self, lease: _Lease) -> None:
        """Give a process back to the pool, which kills it if it is still busy."""
        process = lease.process
        del self._leases[process]
        if self._body_files and lease.key is None:
            process.batch = None
            self._loop.send(process, framing.frame(messages.Release()))
        self._loop.remove(process)
        try:
            if lease.key is not None or process.unsent:
                pool.discard(process)
            elif lease.is_spoiled or process.items_run >= self._max_items:
                pool.retire(process)
            else:
                pool.take_back(process)
        finally:
            pool.free_permit()

    def _poll(self, seconds: float) -> None:
        """Wait up to `seconds` for messages, then act on expired queues, timeouts and deaths."""
        timed = [lease for lease in self._leases.values() if lease.clock]
        for lease in timed:
            seconds = min(seconds, _time_left(lease))
        queued = [lease for lease in self._leases.values() if lease.queue.tasks]
        for lease in queued:
            seconds = min(seconds, lease.queue.start_by - time.monotonic())
        for process in self._loop.poll(max(0, seconds)):
            self._read(self._leases[process])
        for lease in queued:
            if lease.queue.tasks and time.monotonic() >= lease.queue.start_by:
                self._read(lease, _READS_TO_EMPTY)  # This must come after the look at the clock.
                self._reports += lease.queue.withdraw()
        for lease in timed:
            if _time_left(lease) <= 0:
                self._read(lease, _READS_TO_EMPTY)  # It may have ended while we were busy.
            if _time_left(lease) <= 0:
                self._end(lease, lease.clock)
        if time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + _LIVENESS_CHECK_SECONDS
            dead = [lease for lease in self._leases.values() if not lease.process.is_alive()]
            for lease in dead:
                self._end(lease)

    def _read(self, lease: _Lease, reads: int = 1) -> None:
        """Act on what a worker has sent, and free or release it if it has no task left."""
        try:
            for message in self._loop.read(lease.process, reads):
                self._serve(lease, message)
        except EOFError:
            self._end(lease)
            return
        if lease.is_leaving and lease.key is not None:
            self._decline(lease)
            lease.is_spoiled = True
        if lease.key is None and lease not in self._free:
            if self._may_keep(lease):
                self._free.append(lease)
            else:
                self._release(lease)

    def _decline(self, lease: _Lease) -> None:
        """Report that the worker will begin neither its task nor those that are queued."""
        assert lease.key is not None
        self._reports.append(Declined(lease.key))
        self._reports += lease.queue.withdraw()
        lease.key = None

    def _may_keep(self, lease: _Lease) -> bool:
        """Return whether this batch may give the worker another task."""
        if lease.is_spoiled or lease.process.items_run >= self._max_items:
            return False
        if len(self._leases) > self._count:
            return False
        has_had_turn = time.monotonic() > lease.since + _MIN_LEASE_SECONDS
        return not (has_had_turn and pool.has_others_waiting(self._borrower))

    def _end(self, lease: _Lease, expired: messages.ClockSet | None = None) -> None:
        """End a lease whose process has died, or must be killed since its clock has `expired`."""
        death = lease.process.kill()
        with suppress(EOFError):
            for message in self._loop.read(lease.process, _READS_TO_EMPTY):
                self._serve(lease, message)
        if lease.key is None:
            pass
        elif lease.is_leaving:
            self._reports.append(Declined(lease.key))
        elif expired:
            self._reports.append(Killed(lease.key, expired.attempt, lease.verdicts))
        else:
            self._reports.append(Died(lease.key, death.cause, death.stack, lease.verdicts))
        self._reports += lease.queue.withdraw()
        lease.clock = None
        lease.is_spoiled = True
        if lease in self._free:
            self._free.remove(lease)
        self._release(lease)

    def _serve(self, lease: _Lease, message: messages.ToParent) -> None:
        """Act on one message from a worker."""
        match message:
            case messages.Finished():
                self._finish(lease, message)
            case messages.Ask(number, question):
                self._answer_question(question, partial(self._answer, lease, number))
            case messages.Post(updates) if not self._journal.failure:
                self._journal.post(*updates)
            case messages.ClockSet():
                lease.clock = message
            case messages.ClockStopped():
                lease.clock = None
            case messages.ItemEnded(index, verdict):
                lease.verdicts[index] = verdict
                if lease.finished_items is not None:
                    lease.finished_items[index] = verdict
            case logs.SentRecord():
                logs.handle_forwarded(message)
            case messages.Warned(sent, file, line):
                warning = cast(Warning, receive_error(sent))
                warnings.showwarning(warning, type(warning), file, line)
            case messages.Printed(stream, text):
                getattr(sys, stream).write(text)
            case messages.Skipped() if lease.key is not None and lease.was_queued:
                self._decline(lease)  # Any other is about a task that we have withdrawn.
            case messages.Leaving():
                lease.is_leaving = True

    def _finish(self, lease: _Lease, finished: messages.Finished) -> None:
        """Report a worker's finished task, and move on to the next in its queue."""
        assert lease.key is not None
        report: Report
        if isinstance(finished.report, messages.Raised):
            report = Halted(lease.key, finished.report.signal(), finished.report.finished)
        else:
            report = finished.report
        if finished.left_blobs:
            thread = threading.Thread(
                target=self._sync, args=(finished.left_blobs, report), name="durable-sync"
            )
            thread.start()
            self._syncs.add(thread)
        else:
            self._reports.append(report)
        lease.key = None
        lease.verdicts = {}
        lease.is_spoiled = finished.is_spoiled
        lease.queue.note_task(finished.seconds)
        if not finished.lets_queue_go_on:
            self._reports += lease.queue.withdraw()
        elif lease.queue.tasks:
            lease.key, opening = lease.queue.tasks.popleft()
            lease.was_queued = True
            if opening and not self._journal.failure:
                self._journal.post(*opening)
        spares = self._spares
        if spares and spares.note_task(finished.seconds, finished.seconds_storing):
            spares.judge([process.pid for process in self._leases])
            self._count = spares.wanted
            self._borrower.limit = spares.wanted

    def _sync(self, blobs: LeftBlobs, report: Report) -> None:
        """Report a task once its blobs are safe. This runs on a thread of its own."""
        try:
            self._storage.keep(blobs)
        except DiskError as error:
            if isinstance(report, Ended):  # Any other report refers to no blob.
                message = f"{report.updates[-1].facts['Path']} cannot store its result: {error}"
                report = Halted(report.key, Abort(DiskError(message, error.retryable)))
        except Exception as error:
            report = Halted(report.key, as_signal(error))
        self._loop.soon(partial(self._end_sync, threading.current_thread(), report))

    def _end_sync(self, thread: threading.Thread, report: Report) -> None:
        self._syncs.discard(thread)
        self._reports.append(report)

    def _answer_question(self, question: messages.Question, answer: "partial[None]") -> None:
        """Call `answer` with the reply to a worker's question, now or once that is known."""
        journal = self._journal
        soon = self._loop.soon
        match question:
            case messages.Commit(updates):
                done = Unawaited(soon, lambda: answer(self._lets_tasks_go_on()))
                journal.commit_then(tuple(updates), done)
            case messages.Watch(awaits):
                journal.watch(awaits, partial(soon, lambda: answer(None)))
            case messages.Get(id):
                answer(journal.get(id))
            case messages.Children(id):
                answer(journal.children(id))
            case messages.AskTurn():
                answer(ask_turn(*question))
            case messages.Count():
                answer(journal.count())
            case messages.FindClass(name):
                cls = classes.find(name)
                is_lacking = cls is None or classes.is_imported_late(cls)
                answer(None if is_lacking else self._packer.pickling.try_dumps(cls))
            case messages.AskVariable(variable, route):
                pickling = self._packer.pickling
                answer(pickling.variables.describe(variable, route, pickling.dumps_variable))

    def _lets_tasks_go_on(self) -> bool:
        """Return whether a task may do more once its commit is stored."""
        journal = self._journal
        return not (journal.failure or journal.is_stopping or self._is_winding_down)

    def _answer(self, lease: _Lease, number: int, value: Any) -> None:
        if self._leases.get(lease.process) is lease:
            self._loop.send(lease.process, framing.frame(messages.Answer(number, value)))


def _time_left(lease: _Lease) -> float:
    """Return the seconds until the worker's running attempt times out."""
    if lease.clock is None:
        return math.inf
    return lease.clock.ends - time.monotonic()
