"""The one scheduler behind map, parallel and flow. It does not know which workers it has."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from durable_core.extend import Outcome, Strand, Suspend, Update
from durable_parallel._branches import Branch
from durable_parallel._tasks import (
    Ended,
    Halted,
    Lost,
    Report,
    SharedJournal,
    Suspended,
    Woken,
    Workers,
)

MOST_DEATHS = 3


class Scheduler:
    """Runs branches, and tells `settle` of each end, which may `add` more or `stop`."""

    def __init__(
        self,
        strand: Strand,
        max_concurrency: int | None,
        settle: Callable[[Branch, Outcome], None],
    ) -> None:
        self._strand = strand
        self._pace = strand.invocation.pace
        self._settle = settle
        self._free_slots = max_concurrency or math.inf
        self._waiting: deque[Branch] = deque()
        # A branch in any of these three holds one of the max_concurrency slots.
        self._ready: deque[Branch] = deque()
        self._running: dict[int, tuple[Branch, float]] = {}
        self._parked: dict[int, tuple[Branch, Mapping[str, str]]] = {}
        self._is_stopped = False
        self._is_late = False

    def add(self, branch: Branch) -> None:
        if self._may_run(branch):
            self._waiting.append(branch)

    def stop(self) -> None:
        """Start and resume nothing more. What is running is still joined."""
        self._is_stopped = True
        self._free_slots = math.inf
        self._parked.clear()
        unfinished = (*self._ready, *self._waiting)
        self._ready.clear()
        self._waiting = deque(filter(self._may_run, unfinished))

    @property
    def has_work(self) -> bool:
        return bool(self._ready or (self._waiting and self._free_slots > 0))

    def run(self, workers: Workers, journal: SharedJournal) -> None:
        """Return once every branch has ended or been stopped. Otherwise suspend."""
        self._workers, self._journal = workers, journal
        self._pace.progressed |= self._strand.invocation.has_run_step
        workers.drive(self._advance)
        if self.has_work or self._parked:
            awaits = {id: seen for _, each in self._parked.values() for id, seen in each.items()}
            raise Suspend(awaits, out_of_time=self.has_work)

    def _may_run(self, branch: Branch) -> bool:
        """A branch that only rebuilds its result ended before any stop, so it still counts."""
        return branch.only_rebuilds or not self._is_stopped

    def _advance(self, reports: Sequence[Report]) -> bool:
        for report in reports:
            self._take(report)
        self._dispatch()
        return not self._running and (self._is_late or not self.has_work)

    def _dispatch(self) -> None:
        while self.has_work:
            self._is_late = self._is_late or self._pace.is_late()
            queue = self._ready or self._waiting
            branch = queue[0]
            backlog = len(self._ready) + len(self._waiting)
            if self._is_late or not self._workers.has_room(backlog, alone=branch.deaths > 0):
                return
            queue.popleft()
            self._free_slots -= queue is self._waiting
            self._running[branch.index] = branch, time.monotonic()
            self._workers.start(branch.begin(), branch.item, alone=branch.deaths > 0)

    def _take(self, report: Report) -> None:
        event = report.event
        if isinstance(event, Woken):
            if parked := self._parked.pop(event.key, None):
                self._ready.append(parked[0])
            return
        branch, began = self._running.pop(event.key)
        if report.has_written:  # replay alone is not progress, and says nothing of an item's time
            self._pace.progressed = self._strand.has_written = True
            self._pace.longest = max(self._pace.longest, time.monotonic() - began)
        match event:
            case Ended():
                self._finish(branch, event.updates, event.outcome)
            case Suspended(out_of_time=True):
                self._is_late = True
                self._requeue(branch)
            case Suspended() if self._may_run(branch):
                branch.deaths = 0
                self._parked[event.key] = branch, event.awaits
                wake = partial(self._workers.report, Report(Woken(event.key)))
                self._journal.watch(event.awaits, wake)
            case Lost():
                branch.deaths += 1
                self._journal.commit()  # or its replay would miss what it posted, and repeat it
                if branch.deaths < MOST_DEATHS:
                    self._requeue(branch)
                else:
                    self._finish(branch, *branch.give_up(event.cause))
            case Halted():
                raise event.signal

    def _requeue(self, branch: Branch) -> None:
        if self._may_run(branch):
            self._ready.append(branch)

    def _finish(self, branch: Branch, updates: Sequence[Update], outcome: Outcome) -> None:
        self._journal.post(*updates)
        self._free_slots += 1
        self._settle(branch, outcome)
