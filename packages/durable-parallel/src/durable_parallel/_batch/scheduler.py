"""The one scheduler behind map, parallel and flow. It does not know which workers it has.

    Batch, FlowRun --add, stop--> Scheduler --start, cancel--> Workers (threads, processes, loop)
          ^----------settle---------'  |  ^------reports---------'  ^
                                       '--post, watch--> journal ---' (Woken)

    waiting -> running -> ended
                |  ^
                v  |  a record has changed, or its worker was lost
          parked -> ready

From its first start to its end, a branch counts towards `max_concurrency`. Workers call `_advance`
with their reports, one call at a time, so nothing here needs a lock.

What must stay true:

- A branch's opening is posted before its task starts, and its closing before another may start.
  But `QueueingWorkers` may run ahead. They queue a task only if no outcome can end the batch, and
  post its opening in its turn. They go on during the sync of a success only if that cannot end it.
- Where the order matters, ends that rest on answers are settled as those arrived. See end_order.py.
- After `stop`, nothing new starts. A branch is cancelled only once the decision is stored.
- A branch that has begun to undo is still resumed after `stop`, or else logged. See undoing.py.
- Once the run is cancelled, only the branches that have begun go on. See winding_up.py.
- A branch that lost its worker runs again only once all that it had posted is stored.
- It suspends only when nothing is running, and then with every record that a parked branch awaits.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from durable_core.extend.operations import (
    ContextSlot,
    Invocation,
    Outcome,
    Suspend,
    Update,
    log_unfinished_undo,
)
from durable_core.service import Status
from durable_parallel._batch.arrivals import first_new_answer_at
from durable_parallel._batch.end_order import EndOrder, Ordering
from durable_parallel._batch.resting import RestingBranches
from durable_parallel._batch.undoing import UndoFinder
from durable_parallel._batch.winding_up import WindingUp
from durable_parallel._branches.base import Branch, Piece
from durable_parallel._journal.gate import Abandoned, SharedJournal
from durable_parallel._rates import Limiter
from durable_parallel._tasks import (
    Cell,
    Declined,
    Died,
    Ended,
    Halted,
    Killed,
    QueueingWorkers,
    Ran,
    Report,
    Suspended,
    Task,
    Withdrawn,
    Woken,
    Workers,
    pace_of,
)

MOST_DEATHS = 3

# Nobody watches what resting branches wait for. So a batch that runs for this long wakes them.
_LONGEST_REST_SECONDS = 0.5
_WAKE_RESTING = Woken(-2)

Settle = Callable[[Branch, Outcome, bool], None]
"""Told of each end, and whether it rests on an unstored pure step. It may `add`, or `stop`."""


class Scheduler:
    def __init__(
        self,
        invocation: Invocation,
        max_concurrency: int | None,
        settle: Settle,
        feed: Callable[[], None] | None = None,
        limiter: Limiter | None = None,
        ordering: Ordering = Ordering.NONE,
        may_cancel_running: bool = False,
        winding_up: WindingUp | None = None,
    ) -> None:
        """`feed` is called whenever something has happened. It may `add`."""
        self._may_cancel_running = may_cancel_running
        self._winding_up = winding_up
        self._finished_items: dict[int, dict[int, Cell]] = {}
        """The `Task.finished_items` of each running chunk, if it may be cancelled."""
        self._feed, self._limiter = feed, limiter
        self._pause = 1.0  # seconds, before a new invocation goes on
        self._pace = pace_of(invocation)
        if invocation.has_run_step:
            self._pace.note_progress()
        self._settle = settle
        self._capacity = max_concurrency or math.inf
        self._seeks_edits = invocation.runner.note_step is not None
        """Whether this replay only looks for edited steps, and so must start nothing new."""
        if self._seeks_edits:
            self._capacity = math.inf
        self._waiting: deque[Branch] = deque()
        self._ready: deque[Branch] = deque()
        # Killed for a timeout, or rid of a deadly item. Neither is stored until it has run again.
        self._timed_out: deque[Branch] = deque()
        self._running: dict[int, tuple[Branch, float]] = {}
        self._parked: dict[int, tuple[Branch, Mapping[str, str]]] = {}
        self._resting: RestingBranches | None = None
        self._is_stopped = False
        self._is_cancelling = False
        self._joins = True
        self._is_late = False
        self._undo_finder = UndoFinder()
        self._abandoned: list[Branch] = []
        """The branches that were stopped for good, whatever they were doing."""
        self._has_journal = False
        self.order = EndOrder(invocation, ordering)
        self.may_queue = False
        """Whether its tasks may follow each other closely, as `QueueingWorkers` offer."""
        self._queueing: QueueingWorkers | None = None
        self.most_running = 1
        self.begun: list[Branch] = []
        """Those that it has started, and the pieces that they have become."""

    def add(self, branch: Branch) -> None:
        if self._may_run(branch):
            self._waiting.append(branch)

    def add_resting(self, resting: RestingBranches) -> None:
        """Take on the branches that have not been built. Call this after the last `add`."""
        self._resting = resting
        self._capacity -= resting.resting_count
        if self._is_stopped:
            self._wake_resting()

    def resting_awaits(self) -> dict[str, str]:
        """Return what would wake the resting branches, or nothing if there are none."""
        if self._resting is None or not self._resting.awaits:
            return {}
        if self._winding_up is None:
            return self._resting.awaits
        return dict(self._winding_up.or_request(self._resting.awaits))

    def _wake_resting(self) -> None:
        resting = self._resting
        if resting is None:
            return
        self._resting = None
        self._capacity += resting.resting_count
        unfinished = [*self._waiting, *filter(self._may_run, resting.wake_all())]
        # Those that have begun hold their places already.
        unfinished.sort(key=lambda branch: (not branch.only_rebuilds, not branch.has_begun))
        self._waiting = deque(unfinished)

    def follow_lateness(self, slot: ContextSlot) -> None:
        """Count what the branches of the batch in `slot` start late by its duration."""
        if self._resting is not None and self.order.is_any_late(self._waiting):
            self._wake_resting()
        self.order.follow_lateness(slot, self._waiting)

    def stop(self, cancel_running: bool) -> None:
        """Start and resume nothing more. What is running is joined, or else cancelled."""
        self._wake_resting()
        self._is_stopped = True
        self._is_cancelling = cancel_running
        self._joins = not cancel_running
        if self._running:
            self._workers.withdraw()
        if self._limiter:
            self._limiter.stop()
        self.order.note_stop()
        self._capacity = math.inf
        self._parked = {key: each for key, each in self._parked.items() if self._may_run(each[0])}
        unfinished = (*self._ready, *self._waiting)
        self._ready.clear()
        self._waiting = deque(filter(self._may_run, unfinished))

    @property
    def next_branch(self) -> Branch | None:
        """The one that would start if a worker were free, and time allowed."""
        if self._ready:
            return self._ready[0]
        if self._waiting and self._capacity > 0:
            return self._waiting[0]
        return None

    @property
    def waiting_items(self) -> int:
        return sum(each.size for each in self._waiting)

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

    def run(self, workers: Workers, journal: SharedJournal) -> None:
        """Return once every branch has ended or been stopped. Otherwise suspend."""
        self._workers, self._journal = workers, journal
        self._has_journal = True
        if self._limiter:
            self._limiter.begin_batch(self._pace, partial(workers.report, Woken(-1)))
        if self.order.ordering is Ordering.RESUMES:
            self._waiting = deque(sorted(self._waiting, key=self.order.place_in_resuming))
        is_race = self.order.is_race or self._may_cancel_running
        if self.may_queue and not is_race and isinstance(workers, QueueingWorkers):
            self._queueing = workers
            workers.overlap_syncs()
        alarm = None
        if self.resting_awaits():
            alarm = threading.Timer(_LONGEST_REST_SECONDS, workers.report, [_WAKE_RESTING])
            alarm.daemon = True
            alarm.start()
        try:
            workers.drive(self._advance)
        finally:
            if alarm is not None:
                alarm.cancel()
                alarm.join()  # It must not report to workers that have closed.
            self.order.close()
        del self._workers  # They may refer to us, and a cycle would keep the items alive.
        self._queueing = None
        if journal.is_stopping:
            raise Abandoned
        if self.next_branch or self._parked or self.resting_awaits():
            for branch in self._ready:
                for updates in branch.record_deaths():
                    journal.post(*updates)
            awaits = {id: seen for _, each in self._parked.values() for id, seen in each.items()}
            awaits.update(self.resting_awaits())
            awaits.update(self.order.prepare_to_suspend(journal))
            if self._winding_up:
                awaits.update(self._winding_up.or_request({}))
            if self.next_branch and not self.order.awaits_late_start:
                raise Suspend(awaits, out_of_time=self._pause)
            raise Suspend(awaits)

    def store_late_results(self) -> None:
        """After `run` has raised, store the results of the tasks with which workers ran ahead."""
        if self._queueing is not None:
            self._post_results(self._queueing.drain())
            self._journal.commit()

    def _post_results(self, reports: Sequence[Report]) -> None:
        """Post what the reported tasks have achieved, and take no further notice of them."""
        for report in reports:
            running = self._running.pop(report.key, None)
            if running and isinstance(report, Ended) and report.updates:
                self._journal.post(*report.updates)
            elif running and isinstance(report, Ran):
                for piece in running[0].cut(report.cells, 0)[0]:
                    self._journal.post(*piece.updates)

    def log_abandoned_undos(self) -> None:
        """Log the undoing that had begun in the branches which could not be let finish it."""
        if self._abandoned:
            self._abandoned[0].scope.routine.commit()  # Some undoing may only just have ended.
        self._undo_finder.refresh()
        for branch in self._abandoned:
            for record in self._undo_finder.unfinished_in(branch):
                branch.scope.routine.journal.check()  # It raises if a history is only checked.
                log_unfinished_undo(branch.scope, record)

    def _may_run(self, branch: Branch) -> bool:
        # A branch that only rebuilds its result ended before any stop, so it still counts.
        if branch.only_rebuilds:
            return True
        if not self._is_stopped:
            return self._winding_up is None or not self._winding_up.leaves_out(branch)
        if branch.runs_elsewhere:
            return self._joins and branch.has_begun
        if not self._is_undoing(branch):
            return False
        if not self._joins:
            self._abandoned.append(branch)
            return False
        branch.only_undoes = True
        return True

    def _is_undoing(self, branch: Branch) -> bool:
        finder = self._undo_finder
        if self._has_journal and finder.unfinished_in(branch):
            self._journal.commit()  # The end of its undoing may only have been posted.
            finder.refresh()
        return bool(finder.unfinished_in(branch))

    def _advance(self, reports: Sequence[Report]) -> bool:
        if self._journal.is_stopping:  # its task was cancelled: store what is running, and no more
            self._post_results(reports)
            return not self._running
        self._undo_finder.refresh()
        if self._winding_up and self._winding_up.notice_request() and not self._is_stopped:
            self._leave_out_new_work()
        for report in reports:
            self._take(report)
        if self._feed:
            self._feed()
        if self._is_cancelling:
            self._cancel_running()
        self._dispatch()
        while self.order.is_first_end_free(self.next_branch, bool(self._running), self._wake):
            end = self.order.take_first_end(self._is_stopped)
            if end is not None:
                self._settle_end(end.branch, end.report)
            if self._is_cancelling:
                self._cancel_running()
            self._dispatch()
        if self._running or self._timed_out:
            return False
        return self._is_late or self.order.awaits_late_start or self.next_branch is None

    def _leave_out_new_work(self) -> None:
        """Drop the branches that may not run, now that the run is cancelled."""
        self._wake_resting()
        if self._running:
            self._workers.withdraw()
        if self._limiter:
            self._limiter.stop()
        self.order.note_stop()
        self._capacity = math.inf
        self._waiting = deque(filter(self._may_run, self._waiting))
        self._ready = deque(filter(self._may_run, self._ready))
        self._parked = {key: each for key, each in self._parked.items() if self._may_run(each[0])}

    def _wake(self) -> None:
        self._workers.report(Woken(-1))

    def _settle_end(self, branch: Branch, report: Ended) -> None:
        self.order.note_settled(report)
        self._finish(branch, report.updates, report.outcome, report.has_unstored)

    def _cancel_running(self) -> None:
        self._is_cancelling = False
        stopped = [*self._timed_out, *(branch for branch, _ in self._running.values())]
        chunks = [branch for branch in stopped if branch.is_chunk]
        self._timed_out.clear()
        losers = [key for key, (branch, _) in self._running.items() if not branch.only_rebuilds]
        if losers:
            self._journal.commit()  # if the decision were lost, the losers might be needed
        self._abandoned += [branch for branch in stopped if not branch.only_rebuilds]
        for key in losers:
            del self._running[key]
            self.order.note_halt(key)
            self._workers.cancel(key)
        self._save_finished_items(chunks)

    def _save_finished_items(self, chunks: list[Branch]) -> None:
        """Store what cancelled chunks had finished, or a retry would repeat those effects."""
        if chunks:
            self._journal.commit()  # A chunk may have posted the end of its attempt itself.
        for chunk in chunks:
            # We take a copy, since a thread may still add the item that it is running.
            finished = self._finished_items.pop(chunk.index, {}).copy()
            for updates in chunk.save_finished_items(finished):
                self._journal.post(*updates)

    def _dispatch(self) -> None:
        self.order.awaits_late_start = False
        while self._timed_out:
            if not self._workers.has_room():
                return
            self._start(self._timed_out.popleft())
        while upcoming := self.next_branch:
            self._is_late = self._is_late or self._pace.is_late()
            if self._is_late or (self._limiter and not self._limiter.has_room):
                return
            if not self._workers.has_room():
                self._fill_queues()
                return
            is_sorted = self.order.ordering is Ordering.RESUMES
            if is_sorted and self.order.must_wait_to_resume(upcoming, self._wake):
                return
            if self._ready:
                self._start(self._ready.popleft())
            else:
                self._capacity -= 1
                branch = self._waiting.popleft()
                if self._seeks_edits and not branch.holds_operations():
                    self._parked[branch.index] = branch, {}
                elif awaits := branch.still_awaits():  # replaying it would only find that out
                    self._park(branch, awaits)
                else:
                    self._waiting.extendleft(branch.plan(self.most_running))
                    self.begun.append(branch)
                    self._start(branch)

    def _fill_queues(self) -> None:
        """Queue new branches behind the running ones, for as long as the workers take them."""
        workers = self._queueing
        may_end_early = self.order.ordering is not Ordering.NONE
        if workers is None or may_end_early or self._ready:
            return
        while (branch := self.next_branch) and not branch.has_begun and workers.can_queue():
            self._capacity -= 1
            self._waiting.popleft()
            self.begun.append(branch)
            opening, task = self._begin(branch)
            workers.queue(task, branch.item, opening)

    def _park(self, branch: Branch, awaits: Mapping[str, str]) -> None:
        self._parked[branch.index] = branch, awaits
        if not self._is_stopped:
            self.order.note_parked(branch.index, awaits)
        self._journal.watch(awaits, partial(self._workers.report, Woken(branch.index)))

    def _start(self, branch: Branch) -> None:
        opening, task = self._begin(branch)
        running = len(self._running)
        if self._queueing is not None and running > self.most_running:
            running -= self._queueing.count_waiting()
        self.most_running = max(self.most_running, running)
        if opening:
            self._journal.post(*opening)
        self._workers.start(task, branch.item)

    def _begin(self, branch: Branch) -> tuple[Sequence[Update], Task]:
        self._running[branch.index] = branch, time.monotonic()
        if self._limiter:
            self._limiter.note_start(branch.index)
        raced_from = self.order.note_start(branch, self._capacity)
        opening, task = branch.begin()
        if raced_from is not None:
            task = task._replace(raced_from=raced_from)
        if self._may_cancel_running and branch.is_chunk:
            self._finished_items[branch.index] = {}
            task = task._replace(finished_items=self._finished_items[branch.index])
        return opening, task

    def _take(self, report: Report) -> None:
        if isinstance(report, Woken):
            if report == _WAKE_RESTING:
                self._wake_resting()
            if parked := self._parked.pop(report.key, None):
                self._ready.append(parked[0])
                self.order.note_woken(report.key)
            return
        if report.key not in self._running:  # it was cancelled
            return
        branch, began = self._running.pop(report.key)
        self._finished_items.pop(report.key, None)
        if self._limiter:
            self._limiter.note_end(report.key)
        if _is_progress(report):
            self._pace.note_progress(time.monotonic() - began)
        if not isinstance(report, Ended):
            self.order.note_halt(report.key)
        match report:
            case Ended() if branch.only_undoes:
                self.order.note_halt(report.key)
                self._abandoned.append(branch)
            case Suspended() if branch.only_undoes and not (report.awaits or report.out_of_time):
                self._abandoned.append(branch)  # It has come to work that is no undo step.
            case Ended():
                if not self.order.enqueue(branch, report, self._journal):
                    self._settle_end(branch, report)
            case Ran():
                pieces, rest = branch.cut(report.cells, report.seconds or time.monotonic() - began)
                self._take_pieces(report.key, pieces, rest)
            case Suspended() if report.out_of_time:
                self._is_late, self._pause = True, max(self._pause, report.out_of_time)
                self._requeue(branch)
            case Suspended() if self._may_run(branch):
                branch.note_suspension()
                self.order.store_lateness(report.key, branch, report.awaits, self._journal)
                self._park(branch, report.awaits)
            case Killed():
                self._journal.commit()  # or its replay would miss what it posted, and repeat it
                branch.note_kill(report.attempt, report.verdicts)
                self._timed_out.append(branch)
            case Died():
                self._journal.commit()
                branch.note_death(report.verdicts)
                if branch.deaths < MOST_DEATHS:
                    self._requeue(branch)
                elif branch.only_undoes:
                    self._abandoned.append(branch)
                elif closing := branch.give_up(report.cause, report.stack):
                    self._abandoned.append(branch)
                    self._finish(branch, *closing)
                else:
                    self._timed_out.append(branch)
            case Declined():
                self._journal.commit()
                self._requeue(branch)
            case Withdrawn():
                branch.has_begun = False
                self._capacity += 1
                if self._may_run(branch):
                    self._waiting.appendleft(branch)
            case Halted():
                raise report.signal

    def _take_pieces(self, key: int, pieces: Sequence[Piece], rest: Iterable[Branch]) -> None:
        self._capacity += 1 - len(pieces)
        self._waiting.extendleft(filter(self._may_run, rest))
        for branch, updates, outcome in pieces:
            self.begun.append(branch)
            if outcome:
                self._finish(branch, updates, outcome)
            else:
                self._journal.post(*updates)
                if self._may_run(branch):
                    awaits = {branch.identity.id: Status.PENDING}
                    self.order.store_lateness(key, branch, awaits, self._journal)
                    self._park(branch, awaits)

    def _requeue(self, branch: Branch) -> None:
        if self._may_run(branch):
            self._ready.append(branch)

    def _finish(
        self,
        branch: Branch,
        updates: Sequence[Update],
        outcome: Outcome,
        has_unstored: bool = False,
    ) -> None:
        if updates:
            self._journal.post(*updates)
        self._capacity += 1
        if self._resting is not None and len(self._waiting) < self._capacity:
            self._waiting += self._resting.take_unbegun()
        self._settle(branch, outcome, has_unstored)


def _is_progress(report: Report) -> bool:
    """Replay alone is not progress, and says nothing of an item's time."""
    if isinstance(report, Ended | Suspended):
        return report.has_written
    return isinstance(report, Ran | Died | Killed)  # these are stored before the invocation pauses
