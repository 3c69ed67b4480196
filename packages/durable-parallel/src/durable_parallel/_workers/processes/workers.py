"""The parent's side of a batch on processes: it starts tasks, serves them, and sees them end."""

import math
import sys
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from durable_core.extend.operations import Invocation, Suspend, Verdict, classes
from durable_parallel._journal.gate import Abandoned, SharedJournal, Unawaited
from durable_parallel._rates import ask_turn
from durable_parallel._tasks import (
    Advance,
    Cell,
    Declined,
    Died,
    Halted,
    Killed,
    Report,
    Task,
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
from durable_parallel._workers.processes.surroundings import read_surroundings

IDLE_SECONDS = 300.0
_CHECK_EVERY = 0.1  # a dead worker's socket stays open if a child of its own holds it
_GRACE = 0.25
_TURN = 0.25  # how long a batch keeps a worker that another wants, since changing over costs
_READS_TO_EMPTY = 256  # more than a socket holds, but an end if its writer never pauses


@dataclass(eq=False)
class _Lease:
    """A process that this batch has borrowed from the pool, and what it is doing."""

    process: Process
    since: float = field(default_factory=time.monotonic)
    key: int | None = None
    """The key of its task, if it has one."""
    clock: messages.ClockSet | None = None
    verdicts: dict[int, Verdict] = field(default_factory=dict)
    finished_items: dict[int, Cell] | None = None
    """The `finished_items` of its task."""
    is_spoiled: bool = False
    """Whether it must not get another task."""
    is_leaving: bool = False
    """Whether it has said that it is exiting, having been idle for long."""


class ProcessWorkers:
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
        self._loop = Loop()
        self._borrower = Borrower(max(cores, self._count), self._loop.wake)
        self._has_permit = False
        self._wants_permit = False
        self._check_at = time.monotonic() + _CHECK_EVERY

    def has_room(self) -> bool:
        if self._free or self._has_permit:
            return True
        if len(self._leases) < self._count:
            self._has_permit = pool.reserve(self._borrower)
            self._wants_permit = not self._has_permit
        return self._has_permit

    def start(self, task: Task, item: Any) -> None:
        packed, files = self._packer.pack(task.identity, item)
        refusal: BaseException | None = None
        try:
            self._journal.check()
        except (Suspend, Abandoned) as signal:
            refusal = signal
        lease = self._free.pop() if self._free else self._borrow()
        lease.key = task.key
        lease.finished_items = task.finished_items
        lease.process.items_run += task.size
        process = lease.process
        unheard = self._packer.pickling.variables.found[process.variables_sent :]
        if unheard:
            process.variables_sent += len(unheard)
            self._loop.send(process, framing.frame(messages.Follow(unheard)))
        start = messages.Start(task, packed, self._pace, refusal)
        self._loop.send(lease.process, framing.frame(start), files)

    def withdraw(self) -> None:
        pass

    def cancel(self, key: int) -> None:
        for lease in list(self._leases.values()):
            if lease.key != key:
                continue
            if lease.finished_items is None:
                self._let_go(lease)
            else:
                self._end(lease)  # This also reads of the last items that it has finished.

    def report(self, report: Report) -> None:
        self._loop.soon(lambda: self._reports.append(report))

    def drive(self, advance: Advance) -> None:
        while True:
            reports = self._reports
            self._reports = []
            was_waiting = self._wants_permit
            self._wants_permit = False
            if advance(reports):
                return
            if was_waiting and not self._wants_permit:
                pool.stop_waiting(self._borrower)
            while self._free:
                self._let_go(self._free.pop())
            self._poll(_CHECK_EVERY)
            if failure := self._journal.failure:
                raise failure

    def close(self, at_once: bool) -> None:
        pool.leave(self._borrower)
        try:
            # After an abort, a worker that stops soon stays warm. The rest are killed.
            give_up = time.monotonic() + (0 if at_once else _GRACE)
            while len(self._leases) > len(self._free) and time.monotonic() < give_up:
                self._poll(give_up - time.monotonic())
        finally:
            if self._has_permit:
                pool.free_permit()
            for lease in list(self._leases.values()):
                self._let_go(lease)
            self._loop.close()

    def _borrow(self) -> _Lease:
        process = pool.borrow(self._launch, self._max_items)
        self._has_permit = False
        lease = self._leases[process] = _Lease(process)
        self._loop.add(process)
        if process.batch is not self._batch:
            process.batch = self._batch
            process.variables_sent = 0
            self._loop.send(process, framing.frame(self._setup), self._body_files)
            self._setup = self._setup._replace(is_first=False)
        return lease

    def _let_go(self, lease: _Lease) -> None:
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
        timed = [lease for lease in self._leases.values() if lease.clock]
        for lease in timed:
            seconds = min(seconds, _time_left(lease))
        for process in self._loop.poll(max(0, seconds)):
            self._read(self._leases[process])
        for lease in timed:
            if _time_left(lease) <= 0:
                self._read(lease, _READS_TO_EMPTY)  # it may have ended while we were busy
            if _time_left(lease) <= 0:
                self._end(lease, lease.clock)
        if time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + _CHECK_EVERY
            for lease in [each for each in self._leases.values() if not each.process.is_alive()]:
                self._end(lease)

    def _read(self, lease: _Lease, reads: int = 1) -> None:
        try:
            for message in self._loop.read(lease.process, reads):
                self._serve(lease, message)
        except EOFError:
            self._end(lease)
            return
        if lease.is_leaving and lease.key is not None:
            self._reports.append(Declined(lease.key))
            lease.key = None
            lease.is_spoiled = True
        if lease.key is None and lease not in self._free:
            if self._may_keep(lease):
                self._free.append(lease)
            else:
                self._let_go(lease)

    def _may_keep(self, lease: _Lease) -> bool:
        if lease.is_spoiled or lease.process.items_run >= self._max_items:
            return False
        if len(self._leases) > self._count:
            return False
        has_had_turn = time.monotonic() > lease.since + _TURN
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
        lease.clock = None
        lease.is_spoiled = True
        if lease in self._free:
            self._free.remove(lease)
        self._let_go(lease)

    def _serve(self, lease: _Lease, message: messages.ToParent) -> None:
        match message:
            case messages.Finished():
                self._finish(lease, message)
            case messages.Ask(number, question):
                self._consider(question, partial(self._answer, lease, number))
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
            case messages.Leaving():
                lease.is_leaving = True

    def _finish(self, lease: _Lease, finished: messages.Finished) -> None:
        assert lease.key is not None
        report = finished.report
        if isinstance(report, messages.Raised):
            self._reports.append(Halted(lease.key, report.signal()))
        else:
            self._reports.append(report)
        lease.key = None
        lease.verdicts = {}
        lease.is_spoiled = finished.is_spoiled
        spares = self._spares
        if spares and spares.note_task(finished.seconds, finished.seconds_storing):
            spares.judge([process.pid for process in self._leases])
            self._count = self._borrower.limit = spares.wanted

    def _consider(self, question: messages.Question, answer: "partial[None]") -> None:
        journal = self._journal
        soon = self._loop.soon
        match question:
            case messages.Commit(updates):
                done = Unawaited(soon, lambda: answer(not (journal.failure or journal.is_stopping)))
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
                found = classes.find(name)
                is_lacking = found is None or classes.is_imported_late(found)
                answer(None if is_lacking else self._packer.pickling.try_dumps(found))
            case messages.AskVariable(variable, route):
                pickling = self._packer.pickling
                answer(pickling.variables.describe(variable, route, pickling.dumps_variable))

    def _answer(self, lease: _Lease, number: int, value: Any) -> None:
        if self._leases.get(lease.process) is lease:
            self._loop.send(lease.process, framing.frame(messages.Answer(number, value)))


def _time_left(lease: _Lease) -> float:
    return lease.clock.ends - time.monotonic() if lease.clock else math.inf
