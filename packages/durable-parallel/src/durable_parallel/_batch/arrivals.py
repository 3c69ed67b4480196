"""Makes a batch or a flow that is resumed late see its branches end in the order of their answers.

Suppose that branch 1 is answered at 10:00 and branch 0 at 10:05, and that the run is resumed at
noon. Both replay, and either may finish first. So the end of branch 0 is queued, unstored, for as
long as branch 1 may yet end before it: until that ends, parks, or has worked for the five minutes
between the two. An end counts at the time of its answer, plus that of the steps which followed.

All times here are the service's, in epoch milliseconds.
"""

import heapq
import threading
from collections.abc import Callable
from typing import NamedTuple

from durable_core.extend.operations import Invocation, Kinds, Record, hidden_in, lateness_of
from durable_core.service import Status
from durable_parallel._branches.base import Branch
from durable_parallel._tasks import Ended

# A running branch does not tell us when its replay ends and its steps begin. So we wait this much
# longer than its steps may take. Its end then says how long they really took.
_REPLAY_ALLOWANCE_MS = 5000
# Steps count in whole seconds, so those that take less than one do not move a branch's end.
_UNCOUNTED_STEP_MS = 1000
# The clock of the service may be a little ahead of ours.
_CLOCK_SLACK_MS = 100
_ENDED_BY_SDK = ("STEP", "CONTEXT")


class _Start(NamedTuple):
    """How a running branch was started, which limits how early its end can count."""

    as_of: float
    """The moment from which the branch goes on, or 0 if that is not known."""
    started_at: float
    is_resumed: bool
    replays: bool
    """Whether it may first have to replay, as a step never does."""


class _Answer(NamedTuple):
    """The end of something that a branch waited for, and by how much that had started late."""

    ended_at: float
    lateness: int


class QueuedEnd(NamedTuple):
    """The end of a branch that waits for its turn. Ends sort by their moment."""

    moment: float
    key: int
    branch: Branch
    report: Ended
    is_overdue: bool
    """Whether the branch's answer had arrived before the branch was resumed."""


class BranchArrivals:
    """The ends that wait for their turn, and the running branches that may yet come before them."""

    def __init__(self, invocation: Invocation) -> None:
        self.as_of = 0.0
        """The moment of the last end that has been taken, or 0 if none has rested on an answer."""
        self.queue: list[QueuedEnd] = []
        self.starts: dict[int, _Start] = {}
        """By index, the running branches that were resumed, or that follow from an answer."""
        self.held_moments: dict[int, float] = {}
        """By index, the moments of the ends that an earlier invocation has left in the queue."""
        self._invocation = invocation
        self._alarm: threading.Timer | None = None
        self._is_closed = False
        self._alarm_lock = threading.Lock()

    def resumes_from(self, branch: Branch) -> float:
        """Return the moment from which a branch that has begun goes on, or 0 if it is unknown."""
        return self.held_moments.get(branch.index) or first_new_answer_at(branch)

    def note_start(self, branch: Branch) -> None:
        if branch.only_rebuilds:
            return
        as_of = self.as_of
        if branch.has_begun:
            as_of = self.resumes_from(branch)
        replays = branch.identity.kind.type != "STEP"
        self.starts[branch.index] = _Start(as_of, self._now(), branch.has_begun, replays)

    def enqueue(self, branch: Branch, report: Ended, post: Callable[..., None]) -> bool:
        """Queue an end that rests on an answer. Return False for any other."""
        start = self.starts.pop(branch.index, None)
        if branch.only_rebuilds:
            return False
        if branch.index in self.held_moments:
            report = report._replace(answered_at=self.held_moments[branch.index])
        moment = report.answered_at
        if start is not None and not start.is_resumed:
            moment = max(moment, start.as_of + self._now() - start.started_at)
        if not moment:
            return False
        is_overdue = False
        if start is not None:
            answered_at = report.answered_at
            if start.is_resumed and start.as_of:
                answered_at = start.as_of  # The report's time includes that of the steps since.
            is_overdue = 0 < answered_at <= start.started_at + _CLOCK_SLACK_MS
        if branch.identity.kind.type == "STEP":
            # A step has had its effect, so its outcome is stored whatever becomes of the batch.
            post(*report.updates)
            report = report._replace(updates=())
        heapq.heappush(self.queue, QueuedEnd(moment, branch.index, branch, report, is_overdue))
        return True

    def take(self) -> QueuedEnd:
        """Remove and return the earliest queued end."""
        end = heapq.heappop(self.queue)
        self.as_of = max(self.as_of, end.moment)
        return end

    def is_held_back(self, moment: float, wake: Callable[[], None]) -> bool:
        """Return whether a running branch may yet end before `moment`.

        If so, `wake` is called within a second, so that the caller can ask again.
        """
        for start in self.starts.values():
            if start.as_of >= moment:
                continue
            allowed: float = _REPLAY_ALLOWANCE_MS
            if start.as_of and not start.replays:
                allowed = _UNCOUNTED_STEP_MS
            if start.started_at + _CLOCK_SLACK_MS < moment:  # It was running by then.
                if not start.as_of:
                    continue
                allowed = _UNCOUNTED_STEP_MS
            if start.as_of:
                allowed += moment - start.as_of
            delay = start.started_at + allowed - self._now()
            if delay > 0:
                self._set_alarm(min(delay, _UNCOUNTED_STEP_MS) / 1000, wake)
                return True
        return False

    def close(self) -> None:
        """Make sure that no `wake` is called after this returns, for the workers then close."""
        with self._alarm_lock:
            self._is_closed = True
            if self._alarm is not None:
                self._alarm.cancel()

    def _set_alarm(self, seconds: float, wake: Callable[[], None]) -> None:
        """Call `wake` after `seconds`, unless an earlier call is already due to do so."""
        if self._alarm is not None:
            return

        def ring() -> None:
            with self._alarm_lock:
                self._alarm = None
                if not self._is_closed:
                    wake()

        alarm = threading.Timer(seconds, ring)
        alarm.daemon = True
        self._alarm = alarm
        alarm.start()

    def _now(self) -> float:
        return self._invocation.now() * 1000


def first_new_answer_at(branch: Branch) -> float:
    """Return when the first answer came since the branch last stored an end, or 0 if none has."""
    return min((answer.ended_at - answer.lateness for answer in _new_answers(branch)), default=0)


def last_late_end_at(branch: Branch) -> float:
    """Return when the last of its new answers that started late really came, or 0 if none did."""
    return max((answer.ended_at for answer in _new_answers(branch) if answer.lateness), default=0)


def _new_answers(branch: Branch) -> list[_Answer]:
    if not branch.has_begun:
        return []
    journal = branch.scope.routine.journal
    if branch.identity.kind.type != "CONTEXT":
        return _ended_delay(branch, branch.last_delay())
    last_stored = 0.0
    answers = []
    open_contexts = [branch.identity.id]
    while open_contexts:
        id = open_contexts.pop()
        for record in [*journal.children(id), *journal.children(hidden_in(id))]:
            kind = record.operation["Type"]
            if kind not in _ENDED_BY_SDK:
                answers.append(_Answer(record.ended_at, lateness_of(journal, record)))
            elif record.operation.get("SubType") == Kinds.LATENESS.subtype:
                continue
            elif record.ended_at:
                last_stored = max(last_stored, record.ended_at)
            elif kind == "CONTEXT":
                open_contexts.append(record.operation["Id"])
            else:
                answers += _ended_delay(branch, record)
    return [answer for answer in answers if answer.ended_at and answer.ended_at >= last_stored]


def _ended_delay(branch: Branch, record: Record | None) -> list[_Answer]:
    """Return the end of a step's retry delay, or of a part or its delay, if that has come."""
    if record is None:
        return []
    if record.operation["Type"] != "STEP":
        ended_at = record.ended_at
    elif record.status == Status.READY:
        ended_at = round(1000 * (record.due or 0))
    else:
        return []
    if not ended_at:
        return []
    return [_Answer(ended_at, lateness_of(branch.scope.routine.journal, record))]
