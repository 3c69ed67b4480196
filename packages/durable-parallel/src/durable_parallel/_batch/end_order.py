"""Decides when a branch may be resumed, and when its end may count, by when its answers arrived.

The scheduler tells it of each start, park and end. It joins two things: arrivals.py makes an end
wait for the running branches that may yet come before it, and late_branches.py for the parked ones.

A batch that ends early only on failures is a race too, but it seldom matters. So it follows the
lateness of its branches only when it is resumed late with several of them under way.

All times here are the service's, in epoch milliseconds.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto

from durable_core.extend.operations import MIN_LATENESS_MS, ContextSlot, Invocation
from durable_parallel._batch.arrivals import BranchArrivals, QueuedEnd, last_late_end_at
from durable_parallel._batch.late_branches import LateBranches
from durable_parallel._branches.base import Branch
from durable_parallel._journal.gate import SharedJournal
from durable_parallel._tasks import Ended

# Lambda resumes a run by itself, but a cold start or a long replay takes seconds. If that counted
# as late, an ordinary map would spend a second operation on most of its waits.
_USUAL_RESUME_MS = 60_000


class Ordering(Enum):
    """How much of a batch follows the order of its answers. More order means less concurrency."""

    NONE = auto()
    ENDS = auto()
    """Branches are resumed together, but their ends are settled in order."""
    RESUMES = auto()
    """Branches are also resumed in order, so one whose answer came too late does nothing more."""


class EndOrder:
    """The order in time of the branches of one batch or flow."""

    def __init__(self, invocation: Invocation, ordering: Ordering) -> None:
        self.ordering = ordering
        self.is_race = ordering is Ordering.RESUMES
        """Whether the batch is meant to pick the first ends, so that branches note lateness."""
        self.answered_at = 0.0
        """When the last answer arrived on which a settled end rests."""
        self.late_end_at = 0.0
        """The latest `Routine.late_end_at` with which a branch has been resumed."""
        self.awaits_late_start = False
        """Whether the next branch may not be resumed until a parked one has gone on."""
        self._invocation = invocation
        self._arrivals = BranchArrivals(invocation)
        self._late_branches: LateBranches | None = None
        self._part_ends: list[float] = []
        """When the parts ended that were over before this invocation, as a race counts that."""

    # Before the branches run.

    def note_ended_part(self, part: Branch) -> None:
        self._part_ends.append(part.ended_as_of())

    def follow_lateness(self, slot: ContextSlot, unfinished: Sequence[Branch]) -> None:
        """Count what the branches of the batch in `slot` start late by its duration."""
        raced_from = slot.routine.moment_in_race()
        if raced_from is None and self.is_race:
            raced_from = 0
        if raced_from is None and slot.record is None:
            return
        late_branches = LateBranches(slot, raced_from)
        self._late_branches = late_branches
        self._arrivals.held_moments = late_branches.moments
        self.answered_at = late_branches.answered_at
        self._part_ends.sort()
        if self.ordering is Ordering.ENDS and self._is_late_race(unfinished):
            late_branches.is_raced = True
            if unfinished[0].identity.kind.type == "STEP":
                # An attempt counts once it has run, so it must not run before its turn.
                self.ordering = Ordering.RESUMES

    def _is_late_race(self, unfinished: Sequence[Branch]) -> bool:
        """Return whether several branches are under way, and any of them is resumed late."""
        begun = [branch for branch in unfinished if branch.has_begun and not branch.runs_elsewhere]
        return len(begun) >= 2 and self.is_any_late(begun)

    def is_any_late(self, branches: Iterable[Branch]) -> bool:
        """Return whether any of these branches goes on from an answer that came long ago."""
        tolerance = _USUAL_RESUME_MS
        if self._invocation.runner.is_local:
            tolerance = MIN_LATENESS_MS
        late_before = self._invocation.now() * 1000 - tolerance
        return any(0 < self._arrivals.resumes_from(branch) <= late_before for branch in branches)

    def place_in_resuming(self, branch: Branch) -> tuple[bool, bool, float]:
        """Return the key by which branches are sorted for resuming.

        Branches that only rebuild come first, then begun ones by their answers, then new ones.
        """
        return not branch.only_rebuilds, not branch.has_begun, self._arrivals.resumes_from(branch)

    # Starting and parking.

    def must_wait_to_resume(self, branch: Branch, wake: Callable[[], None]) -> bool:
        """Return whether an earlier answer may yet end the batch without this branch."""
        moment = self._arrivals.resumes_from(branch)
        if not moment:
            return False
        if self._is_behind_late_start(moment):
            self.awaits_late_start = True
            return True
        queue = self._arrivals.queue
        if queue and queue[0].moment <= moment:
            return True
        return self._arrivals.is_held_back(moment, wake)

    def note_start(self, branch: Branch, free_places: float) -> float | None:
        """Note that a branch is about to run, and return its `Routine.raced_from`.

        `free_places` says how many more may begin, under the batch's limit.
        """
        if self.ordering is not Ordering.NONE and (branch.has_begun or self._arrivals.as_of):
            self._arrivals.note_start(branch)
        late_branches = self._late_branches
        if late_branches is None or not late_branches.is_raced:
            return None
        if branch.has_begun:
            self.late_end_at = max(self.late_end_at, last_late_end_at(branch))
        elif self._part_ends:
            # It takes the place that has been free for longest.
            places = int(min(free_places + 1, len(self._part_ends)))
            late_branches.go_on_from(self._part_ends[-places])
        return late_branches.note_start(branch)

    def note_halt(self, index: int) -> None:
        """Note that a branch is no longer running, and has no end to be ordered."""
        self._arrivals.starts.pop(index, None)

    def store_lateness(
        self, index: int, parked: Branch, awaits: Mapping[str, str], journal: SharedJournal
    ) -> None:
        """Store how late `parked` has started what it awaits, having run as the task `index`."""
        if self._late_branches:
            self._late_branches.store_lateness(index, parked, awaits, journal)

    def note_parked(self, index: int, awaits: Mapping[str, str]) -> None:
        if self._late_branches:
            self._late_branches.note_parked(index, awaits)

    def note_woken(self, index: int) -> None:
        if self._late_branches:
            self._late_branches.forget(index)

    def note_stop(self) -> None:
        if self._late_branches:
            self._late_branches.forget_all()

    # Ending.

    def enqueue(self, branch: Branch, report: Ended, journal: SharedJournal) -> bool:
        """Queue an end that has to wait for its turn. Return False for any other."""
        if self.ordering is Ordering.NONE:
            return False
        return self._arrivals.enqueue(branch, report, journal.post)

    def is_first_end_free(
        self, upcoming: Branch | None, is_any_running: bool, wake: Callable[[], None]
    ) -> bool:
        """Return whether an end is queued, and no other branch may yet come before it."""
        if not self._arrivals.queue:
            return False
        moment = self._arrivals.queue[0].moment
        if self._is_behind_late_start(moment):
            return False
        if not is_any_running:  # Whatever could start has had its chance.
            return True
        if upcoming is not None and upcoming.has_begun:  # It may be waiting for a worker.
            is_sorted = self.ordering is Ordering.RESUMES
            if not is_sorted or self._arrivals.resumes_from(upcoming) < moment:
                return False
        return not self._arrivals.is_held_back(moment, wake)

    def take_first_end(self, is_stopped: bool) -> QueuedEnd | None:
        """Take the first of the queued ends. Return None if it came too late to count."""
        end = self._arrivals.take()
        was_stopped_by_answer = is_stopped and self.answered_at > 0
        # A step has had its effect, and a branch that runs elsewhere is joined, so both count.
        always_counts = end.branch.identity.kind.type == "STEP" or end.branch.runs_elsewhere
        if was_stopped_by_answer and end.is_overdue and not always_counts:
            # Had the run been resumed at once, the batch would have ended with this branch parked.
            # So its end is dropped, and it is reported as STARTED.
            return None
        return end

    def note_settled(self, report: Ended) -> None:
        self.answered_at = max(self.answered_at, report.answered_at)
        if self._late_branches and report.answered_at:
            self._late_branches.go_on_from(self.answered_at)

    def prepare_to_suspend(self, journal: SharedJournal) -> dict[str, str]:
        """Post what the next invocation needs, and return the WAITs that must bring it about."""
        if self._late_branches is None:
            return {}
        moments = {end.key: end.moment for end in self._arrivals.queue}
        updates, alarms = self._late_branches.prepare_to_suspend(self.answered_at, moments)
        if updates:
            journal.post(*updates)
        return alarms

    def close(self) -> None:
        """Make sure that no `wake` is called after this returns."""
        self._arrivals.close()

    def _is_behind_late_start(self, moment: float) -> bool:
        return self._late_branches is not None and self._late_branches.holds_back(moment)
