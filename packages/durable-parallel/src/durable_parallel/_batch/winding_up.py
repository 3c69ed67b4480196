"""What a batch or a flow does once its run has been asked to cancel.

It starts no new branch and no further attempt at an item. Running steps end and are stored. Each
branch that has begun is resumed, so that it is handed `Cancelled` and can undo its work, and each
part on `Lambdas` is waited for. The completion policy no longer ends the batch, since that would
abandon those branches.

If this has left anything out, or a branch has ended with `Cancelled`, the batch stores `Cancelled`
as its own failure, and raises it. Otherwise it returns as usual, like a step that was running, and
the next operation raises.
"""

from collections.abc import Mapping

from durable_core import Cancelled
from durable_core.extend.operations import (
    ContextSlot,
    Failure,
    Outcome,
    cancel_requested_at,
    is_cancelled_failure,
    or_cancel_request,
    pass_on_cancellation,
)
from durable_core.service import ErrorObject
from durable_parallel._branches.base import Branch


class WindingUp:
    """Follows the request to cancel, for the batch or the flow in one slot."""

    def __init__(self, slot: ContextSlot) -> None:
        """Make one only if the slot's routine is cancellable."""
        self._slot = slot
        self.has_begun = False
        self._error: ErrorObject | None = None
        self.notice_request()

    def notice_request(self) -> bool:
        """Look for the request, and return whether this is the first time that it is seen."""
        if self.has_begun or self._slot.only_rebuilds:
            return False
        self.has_begun = cancel_requested_at(self._slot.routine.journal) is not None
        return self.has_begun

    def leaves_out(self, branch: Branch) -> bool:
        """Return whether a branch may not run, and if so note that the batch is cut short."""
        if not self.has_begun or branch.must_wind_up():
            return False
        if self._error is None:
            self._error = Failure.capture(Cancelled(), self._slot.identity.path).to_wire()
        return True

    def note_end(self, outcome: Outcome) -> None:
        """Note how a branch has ended."""
        if is_cancelled_failure(outcome.error):
            self._error = outcome.error  # Its traceback shows where the user's code stood.

    def or_request(self, awaits: Mapping[str, str]) -> Mapping[str, str]:
        """Return what a suspended batch waits for, given what its branches do."""
        if self.has_begun or self._slot.only_rebuilds:
            return awaits
        return or_cancel_request(self._slot.routine, awaits)

    def raise_if_cut_short(self) -> None:
        """Store `Cancelled` as the batch's failure and raise it, unless all its work was done."""
        if self._error is not None:
            self._slot.close(Outcome(error=self._error))
            raise_if_cancelled(self._slot, self._error)


def winding_up_for(slot: ContextSlot) -> WindingUp | None:
    """Return what follows the request to cancel for this batch, or None if none can reach it."""
    if not slot.routine.is_cancellable:
        return None
    return WindingUp(slot)


def raise_if_cancelled(slot: ContextSlot, stored_error: ErrorObject) -> None:
    """Raise `Cancelled` if that is what a batch or a flow has stored as its failure."""
    if is_cancelled_failure(stored_error):
        slot.hand_over()
        raise slot.blame(pass_on_cancellation(slot.routine, stored_error))
