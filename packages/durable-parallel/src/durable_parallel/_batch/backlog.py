"""The branches that are not running: which of them may still run, and which one is next.

    waiting    Has not run in this invocation. It needs a free place under `max_concurrency`.
    parked     Has suspended, and waits for a record to change. It keeps its place.
    ready      Has been woken, or has lost its worker. It goes before the waiting ones.
    resting    Is known from the history to be suspended, and was not even built. See resting.py.

Normally every branch may run. Two things change that:

- The batch is stopped, because its completion policy has ended it early. Then a branch runs only to
  finish undo steps that it has begun (see undoing.py), or to be joined, if it is a part.
- The whole run is asked to cancel. Then only branches that have begun go on. See winding_up.py.
"""

import math
from collections import deque
from collections.abc import Mapping

from durable_core.extend.operations import ContextSlot
from durable_parallel._batch.arrivals import first_new_answer_at
from durable_parallel._batch.end_order import EndOrder
from durable_parallel._batch.resting import RestingBranches
from durable_parallel._batch.undoing import UndoTracker
from durable_parallel._batch.winding_up import WindingUp
from durable_parallel._branches.base import Branch


class Backlog:
    """The queues of a `Scheduler`. This half of it knows nothing of workers.

    It is a base class, and not a member, so that an item pays for no extra calls.
    """

    def __init__(self, capacity: float, order: EndOrder, winding_up: WindingUp | None) -> None:
        self.order = order
        self._winding_up = winding_up
        self._capacity = capacity
        """How many more branches `max_concurrency` lets start."""
        self._waiting: deque[Branch] = deque()
        self._ready: deque[Branch] = deque()
        self._parked: dict[int, tuple[Branch, Mapping[str, str]]] = {}
        """Each parked branch by its index, with the records that it waits for."""
        self._resting: RestingBranches | None = None
        self._is_stopped = False
        self._waits_for_running = True
        """Whether a stopped batch lets its running branches end, instead of cancelling them."""
        self._undos = UndoTracker()

    def add(self, branch: Branch) -> None:
        """Queue a branch, unless it may no longer run."""
        if self._admit(branch):
            self._waiting.append(branch)

    def add_resting(self, resting: RestingBranches) -> None:
        """Take on the branches that have not been built. Call this after the last `add`."""
        self._resting = resting
        self._capacity -= resting.resting_count
        if self._is_stopped:
            self._wake_resting()

    @property
    def next_branch(self) -> Branch | None:
        """The branch that would start if a worker were free, and time allowed."""
        if self._ready:
            return self._ready[0]
        if self._waiting and self._capacity > 0:
            return self._waiting[0]
        return None

    @property
    def waiting_items(self) -> int:
        """The number of items in the waiting branches."""
        return sum(branch.size for branch in self._waiting)

    def resting_awaits(self) -> dict[str, str]:
        """Return what would wake the resting branches, or nothing if there are none."""
        if self._resting is None or not self._resting.awaits:
            return {}
        if self._winding_up is None:
            return self._resting.awaits
        return self._resting.awaits | self._winding_up.request_awaits()

    def resumes_from(self) -> float:
        """Return the earliest moment from which a branch goes on, or 0 if one needs no answer."""
        earliest = math.inf
        for branch in self._waiting:
            if not branch.has_begun:
                # Under a limit, it starts only once a branch that has begun has ended.
                if len(self._waiting) > self._capacity:
                    continue
                return 0
            moment = first_new_answer_at(branch)
            if moment:
                earliest = min(earliest, moment)
            elif not branch.only_rebuilds and not branch.still_awaits():
                return 0
        if earliest == math.inf:
            return 0
        return earliest

    def follow_lateness(self, slot: ContextSlot) -> None:
        """Count what the branches of the batch in `slot` start late by its duration."""
        if self._resting is not None and self.order.is_any_late(self._waiting):
            self._wake_resting()
        self.order.follow_lateness(slot, self._waiting)

    def log_abandoned_undos(self) -> None:
        """Log the undo steps that were left unfinished in the branches which were stopped."""
        self._undos.log_abandoned()

    def _admit(self, branch: Branch) -> bool:
        """Decide whether a branch may run, note what follows from that, and return the decision."""
        # A branch that only rebuilds its result ended before any stop, so it still counts.
        if branch.only_rebuilds:
            return True
        if not self._is_stopped:
            return self._winding_up is None or self._winding_up.admit(branch)
        if branch.runs_elsewhere:
            return self._waits_for_running and branch.has_begun
        if not self._undos.is_undoing(branch):
            return False
        if not self._waits_for_running:
            self._undos.abandon(branch)
            return False
        branch.only_undoes = True
        return True

    def _requeue(self, branch: Branch) -> None:
        """Queue a branch that has run and still holds its place, unless it may no longer run."""
        if self._admit(branch):
            self._ready.append(branch)

    def _drop_refused(self) -> None:
        """Remove the branches that may no longer run, and lift the limit for the others."""
        self._capacity = math.inf
        for index, (branch, _) in list(self._parked.items()):
            if not self._admit(branch):
                del self._parked[index]
        self._ready = deque(filter(self._admit, self._ready))
        self._waiting = deque(filter(self._admit, self._waiting))

    def _wake_resting(self) -> None:
        """Build the resting branches, and queue them as if they had been added."""
        resting = self._resting
        if resting is None:
            return
        self._resting = None
        self._capacity += resting.resting_count
        unfinished = [*self._waiting, *filter(self._admit, resting.wake_all())]
        # The branches that have begun go first, since they hold their places already.
        unfinished.sort(key=lambda branch: (not branch.only_rebuilds, not branch.has_begun))
        self._waiting = deque(unfinished)
