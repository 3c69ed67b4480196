"""The one scheduler behind map, parallel and flow. It starts tasks, and acts on their reports.

    Batch, FlowRun --add, stop--> Scheduler --start, cancel--> Workers (threads, processes, loop)
          ^----------settle---------'  |  ^------reports---------'  ^
                                       '--post, watch--> journal ---' (Woken)

    waiting -> running -> ended
                |  ^
                v  |  a record has changed, or its worker was lost
          parked -> ready

backlog.py keeps the branches that are not running, and decides which of them may still run. The
scheduler does not know which kind of workers it has. They call `_advance` with their reports, one
call at a time, so nothing here needs a lock.

Four different things can cut a batch short:

- Its completion policy calls `stop`. With `cancel_running`, the running tasks are cancelled too.
- The whole run is asked to cancel, and the batch winds up. See winding_up.py.
- The asyncio task that awaits the batch is cancelled, which sets the journal's `is_stopping`.
- A branch meets a fatal error, and the batch winds down: it starts nothing more, stores the steps
  that are running and the finished items of chunks, and then raises the error. Otherwise a retry
  of the run would repeat their effects.

What must stay true:

- From its first start to its end, a branch counts towards `max_concurrency`.
- A branch's opening is posted before its task starts, and its closing before another may start.
  But `QueueingWorkers` may run ahead. They queue a task only if no outcome can end the batch, and
  post its opening in its turn. They go on during the sync of a success only if that cannot end it.
- Where the order matters, ends that rest on answers are settled as those arrived. See end_order.py.
- After `stop`, nothing new starts. A running task is cancelled only once the decision is stored.
- A branch that has begun to undo is still resumed after `stop`, or else logged. See undoing.py.
- While the batch winds up, only the branches that have begun go on.
- A branch that lost its worker runs again only once all that it had posted is stored.
- The batch suspends only when nothing is running, and then waits for every record that a parked
  branch waits for.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from durable_core.extend.operations import (
    Abort,
    Invocation,
    Outcome,
    Suspend,
    Update,
    is_interruption,
)
from durable_core.service import Status
from durable_parallel._batch.backlog import Backlog
from durable_parallel._batch.end_order import EndOrder, Ordering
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
    as_signal,
    is_fatal,
    pace_of,
)

MAX_DEATHS = 3
"""How often a branch's worker may die before the branch is given up."""

# Nobody watches what resting branches wait for. So a batch that runs for this long wakes them.
_LONGEST_REST_SECONDS = 0.5

# These two reports name no branch, since no branch has a negative index.
WAKE_SCHEDULER = Woken(-1)
"""Makes the scheduler look again at what it can start or settle."""
_WAKE_RESTING = Woken(-2)
"""Makes the scheduler build its resting branches."""

Settle = Callable[[Branch, Outcome, bool], None]
"""A function that is called when a branch ends, and may call the scheduler's `add` or `stop`.

It gets the branch, its outcome, and whether that depends on a pure step which is not stored yet.
"""


class Scheduler(Backlog):
    """Runs the branches of one batch or flow on some workers, for one invocation.

    Args:
        invocation: The current invocation, whose deadline limits what may start.
        max_concurrency: How many branches may be unfinished at once, or None for no limit.
        settle: Called as each branch ends.
        feed: Called whenever something has happened. It may `add` more branches.
        limiter: Enforces the map's `rate`.
        ordering: How strictly a resumed batch follows the order in which answers arrived.
        may_cancel_running: Whether `stop` may be told to cancel the running tasks.
        winding_up: Follows the request to cancel the run, if one can reach this batch.
    """

    winds_down = True
    """Whether a fatal error waits until the running steps are stored."""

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
        self._seeks_edits = invocation.runner.note_step is not None
        """Whether this replay only looks for edited steps, and so must start nothing new."""
        capacity = max_concurrency or math.inf
        if self._seeks_edits:
            capacity = math.inf
        super().__init__(capacity, EndOrder(invocation, ordering), winding_up)

        self._settle = settle
        self._feed = feed
        self._limiter = limiter
        self._pace = pace_of(invocation)
        if invocation.has_run_step:
            self._pace.note_progress()
        self._is_out_of_time = False
        self._pause_seconds = 1.0
        """How long to wait before a new invocation goes on, if this one runs out of time."""

        self._running: dict[int, tuple[Branch, float]] = {}
        """Each running branch by its index, with the monotonic time at which it started."""
        self._must_rerun: deque[Branch] = deque()
        """The branches that must run again in this invocation, even if it is out of time.

        Each was killed for a timeout, or has given up an item that kept killing its worker.
        Neither is stored until the branch has run again.
        """
        self._may_cancel_running = may_cancel_running
        self._must_cancel_running = False
        self._finished_items: dict[int, dict[int, Cell]] = {}
        """The `Task.finished_items` of each running chunk, if it may be cancelled."""

        self.fatal_error: BaseException | None = None
        """The error for which the batch is winding down, if any."""

        self.may_queue = False
        """Whether tasks may follow each other closely, as `QueueingWorkers` offer."""
        self._queueing: QueueingWorkers | None = None
        self.most_running = 1
        """The largest number of tasks that have run at once."""
        self.begun: list[Branch] = []
        """The branches that have been started, and the steps into which spans have been cut."""

    def stop(self, cancel_running: bool) -> None:
        """Start and resume nothing more. Running tasks are waited for, unless `cancel_running`."""
        self._wake_resting()
        self._is_stopped = True
        self._must_cancel_running = cancel_running
        self._waits_for_running = not cancel_running
        self._stop_new_work()
        self._waiting.extendleft(reversed(self._ready))
        self._ready.clear()

    def run(self, workers: Workers, journal: SharedJournal) -> None:
        """Return once every branch has ended or been stopped. Otherwise suspend."""
        self._workers = workers
        self._journal = journal
        self._undos.journal = journal
        if self._limiter:
            self._limiter.begin_batch(self._pace, partial(workers.report, WAKE_SCHEDULER))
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
        if self.fatal_error is not None:
            raise self.fatal_error
        if journal.is_stopping:
            raise Abandoned
        if self.next_branch or self._parked or self.resting_awaits():
            self._suspend()

    def _suspend(self) -> NoReturn:
        """Post what the next invocation must know, and raise `Suspend` with all that is awaited."""
        for branch in self._ready:
            for updates in branch.record_deaths():
                self._journal.post(*updates)
        awaits: dict[str, str] = {}
        for _, branch_awaits in self._parked.values():
            awaits.update(branch_awaits)
        awaits.update(self.resting_awaits())
        awaits.update(self.order.prepare_to_suspend(self._journal))
        if self._winding_up:
            awaits.update(self._winding_up.request_awaits())
        if self.next_branch and not self.order.awaits_late_start:
            raise Suspend(awaits, out_of_time=self._pause_seconds)
        raise Suspend(awaits)

    def store_late_results(self) -> None:
        """After `run` has raised, store the results of the tasks with which workers ran ahead."""
        if self._queueing is not None:
            self._post_results(self._queueing.drain())
            self._journal.commit()

    def _post_results(self, reports: Iterable[Report]) -> None:
        """Post what the reported tasks have achieved, and take no further notice of them."""
        for report in reports:
            if isinstance(report, Woken) or report.key not in self._running:
                continue
            branch, _ = self._running.pop(report.key)
            if self._limiter:
                self._limiter.note_end(report.key)
            match report:
                case Ended() if report.updates and not branch.only_undoes:
                    self._journal.post(*report.updates)
                case Ran():
                    with suppress(Abort):  # The batch is ending already, for another reason.
                        pieces, _ = self._cut(branch, report, 0)
                        for piece in pieces:
                            self._journal.post(*piece.updates)
                case Died() | Killed():
                    self._rescue(branch, report.verdicts)
                case Halted():
                    self._rescue(branch, report.finished)
                    if self.fatal_error is not None and is_interruption(report.signal):
                        raise report.signal

    def _cut(
        self, span: Branch, report: Ran, seconds: float
    ) -> tuple[list[Piece], Iterable[Branch]]:
        """Cut a span into steps. If that aborts, still store the items before its last."""
        try:
            return span.cut(report.cells, seconds)
        except Abort:
            # A span stops at a large result, so only its last can be too large.
            self._rescue(span, dict(enumerate(report.cells[:-1], report.key)))
            raise

    def _rescue(self, branch: Branch, finished: Mapping[int, Cell] | None) -> None:
        """Store the `finished` items of a chunk that will not go on, if they can be stored."""
        if self.winds_down and branch.is_chunk and finished is not None:
            self._finished_items[branch.index] = dict(finished)
            with suppress(Abort):  # The error that ends the batch is the one to report.
                self._save_finished_items([branch])

    def _wind_down(self, error: BaseException) -> None:
        """Start nothing more, and have `run` raise `error` once nothing is running."""
        self.fatal_error = error
        if self._running:
            self._workers.wind_down()
        if self._limiter:
            self._limiter.stop()
        for branch in [*self._must_rerun, *self._ready]:
            self._rescue(branch, {})  # It knows which items ended in a worker that was lost.

    def _advance(self, reports: Sequence[Report]) -> bool:
        """Act on reports, start what can start, and return whether nothing is left to wait for."""
        unread = iter(reports)
        if self.fatal_error is None and not self._journal.is_stopping:
            try:
                return self._go_on(unread)
            except BaseException as error:
                if not (self.winds_down and is_fatal(as_signal(error))):
                    raise
                self._wind_down(error)
        # The batch has failed or was cancelled. Store what is running, and no more.
        self._post_results(unread)
        return not self._running

    def _go_on(self, reports: Iterable[Report]) -> bool:
        """Do the work of `_advance` for a batch that has neither failed nor been cancelled."""
        self._undos.refresh()
        if self._winding_up and self._winding_up.notice_request() and not self._is_stopped:
            self._wake_resting()
            self._stop_new_work()
        for report in reports:
            self._take(report)
        if self._feed:
            self._feed()
        if self._must_cancel_running:
            self._cancel_running()
        self._dispatch()
        while self.order.is_first_end_free(self.next_branch, bool(self._running), self._wake):
            end = self.order.take_first_end(self._is_stopped)
            if end is not None:
                self._settle_end(end.branch, end.report)
            if self._must_cancel_running:
                self._cancel_running()
            self._dispatch()
        if self._running or self._must_rerun:
            return False
        return self._is_out_of_time or self.order.awaits_late_start or self.next_branch is None

    def _stop_new_work(self) -> None:
        """Drop all that may no longer run, now that the batch is stopped or is winding up."""
        if self._running:
            self._workers.withdraw()
        if self._limiter:
            self._limiter.stop()
        self.order.note_stop()
        self._drop_refused()

    def _wake(self) -> None:
        self._workers.report(WAKE_SCHEDULER)

    def _settle_end(self, branch: Branch, report: Ended) -> None:
        self.order.note_settled(report)
        self._finish(branch, report.updates, report.outcome, report.has_unstored)

    def _cancel_running(self) -> None:
        """Cancel the running tasks, except those that only rebuild a result which counts."""
        self._must_cancel_running = False
        stopped = list(self._must_rerun)
        stopped += [branch for branch, _ in self._running.values()]
        chunks = [branch for branch in stopped if branch.is_chunk]
        self._must_rerun.clear()
        losers = [key for key, (branch, _) in self._running.items() if not branch.only_rebuilds]
        if losers:
            self._journal.commit()  # If the decision were lost, the losers might be needed.
        for branch in stopped:
            if not branch.only_rebuilds:
                self._undos.abandon(branch)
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
        """Start branches for as long as workers, time and the rate allow."""
        self.order.awaits_late_start = False
        while self._must_rerun:
            if not self._workers.has_room():
                return
            self._start(self._must_rerun.popleft())
        while upcoming := self.next_branch:
            self._is_out_of_time = self._is_out_of_time or self._pace.is_late()
            if self._is_out_of_time or (self._limiter and not self._limiter.has_room):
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
                elif awaits := branch.still_awaits():  # Replaying it would only find that out.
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
            try:
                workers.queue(task, branch.item, opening)
            except BaseException:
                del self._running[branch.index]  # No report of it will come.
                raise

    def _park(self, branch: Branch, awaits: Mapping[str, str]) -> None:
        """Set a suspended branch aside until one of the records in `awaits` changes."""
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
        try:
            if opening:
                self._journal.post(*opening)
            self._workers.start(task, branch.item)
        except BaseException:
            del self._running[branch.index]  # No report of it will come.
            raise

    def _begin(self, branch: Branch) -> tuple[Sequence[Update], Task]:
        """Count a branch as running. Return the updates that open it, and its task."""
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
        """Act on one report from the workers."""
        if isinstance(report, Woken):
            if report == _WAKE_RESTING:
                self._wake_resting()
            if report.key in self._parked:
                branch, _ = self._parked.pop(report.key)
                self._ready.append(branch)
                self.order.note_woken(report.key)
            return
        if report.key not in self._running:  # The task was cancelled.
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
                self._undos.abandon(branch)
            case Suspended() if branch.only_undoes and not (report.awaits or report.out_of_time):
                self._undos.abandon(branch)  # It has come to work that is no undo step.
            case Ended():
                if not self.order.enqueue(branch, report, self._journal):
                    self._settle_end(branch, report)
            case Ran():
                pieces, rest = self._cut(branch, report, report.seconds or time.monotonic() - began)
                self._take_pieces(report.key, pieces, rest)
            case Suspended() if report.out_of_time:
                self._is_out_of_time = True
                self._pause_seconds = max(self._pause_seconds, report.out_of_time)
                self._requeue(branch)
            case Suspended() if self._admit(branch):
                branch.note_suspension()
                self.order.store_lateness(report.key, branch, report.awaits, self._journal)
                self._park(branch, report.awaits)
            case Killed():
                # Without a commit, its replay would miss what it has posted, and repeat that.
                self._journal.commit()
                branch.note_kill(report.attempt, report.verdicts)
                self._must_rerun.append(branch)
            case Died():
                self._take_death(branch, report)
            case Declined():
                self._journal.commit()
                self._requeue(branch)
            case Withdrawn():
                branch.has_begun = False
                self._capacity += 1
                if self._admit(branch):
                    self._waiting.appendleft(branch)
            case Halted():
                self._rescue(branch, report.finished)
                raise report.signal

    def _take_death(self, branch: Branch, report: Died) -> None:
        """Run a branch again after its worker has died, or give up if that keeps happening."""
        self._journal.commit()
        branch.note_death(report.verdicts)
        if branch.deaths < MAX_DEATHS:
            self._requeue(branch)
            return
        if branch.only_undoes:
            self._undos.abandon(branch)
            return
        closing = branch.give_up(report.cause, report.stack)
        if closing is None:  # Only one of its items has failed, and the others go on.
            self._must_rerun.append(branch)
        else:
            self._undos.abandon(branch)
            self._finish(branch, *closing)

    def _take_pieces(self, key: int, pieces: Sequence[Piece], rest: Iterable[Branch]) -> None:
        """Store the steps into which a span was cut, and queue the items that it did not reach."""
        self._capacity += 1 - len(pieces)
        self._waiting.extendleft(filter(self._admit, rest))
        for branch, updates, outcome in pieces:
            self.begun.append(branch)
            if outcome:
                self._finish(branch, updates, outcome)
            else:
                self._journal.post(*updates)
                if self._admit(branch):
                    awaits = {branch.identity.id: Status.PENDING}
                    self.order.store_lateness(key, branch, awaits, self._journal)
                    self._park(branch, awaits)

    def _finish(
        self,
        branch: Branch,
        updates: Sequence[Update],
        outcome: Outcome,
        has_unstored: bool = False,
    ) -> None:
        """Post the updates that close a branch, free its place, and tell the batch."""
        if updates:
            self._journal.post(*updates)
        self._capacity += 1
        if self._resting is not None and len(self._waiting) < self._capacity:
            self._waiting += self._resting.take_unstarted()
        self._settle(branch, outcome, has_unstored)


def _is_progress(report: Report) -> bool:
    """Return whether a report shows work that the next invocation need not repeat.

    Replay alone is not progress, and says nothing of how long an item takes.
    """
    if isinstance(report, Ended | Suspended):
        return report.has_written
    # These are always stored before the invocation pauses.
    return isinstance(report, Ran | Died | Killed)
