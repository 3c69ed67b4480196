"""What a batch or a flow does once its run has been asked to cancel.

It starts no new branch and no further attempt at an item. Running steps end and are stored. Each
branch that has begun is resumed, so that it is handed `Cancelled` and can undo its work, and each
part on `Lambdas` is waited for. The completion policy no longer ends the batch, since that would
abandon those branches.

If this has left anything out, or a branch has ended with `Cancelled`, the batch stores `Cancelled`
as its own failure, and raises it. Otherwise it returns as usual, like a step that was running, and
the next operation raises.
"""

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
    """Follows the request to cancel the run, for one batch or flow.

    Get one from `winding_up_for`, which leaves out the batches that no request can reach.
    """

    def __init__(self, slot: ContextSlot) -> None:
        self._slot = slot
        self.is_requested = False
        """Whether the request to cancel has been seen."""
        self._error: ErrorObject | None = None
        """The `Cancelled` to store, once the request has cut the batch short."""
        self.notice_request()

    def notice_request(self) -> bool:
        """Look for the request, and return whether this is the first time that it is seen."""
        if self.is_requested or self._slot.only_rebuilds:
            return False
        self.is_requested = cancel_requested_at(self._slot.routine.journal) is not None
        return self.is_requested

    def admit(self, branch: Branch) -> bool:
        """Return whether a branch may run. If it may not, note that the batch is cut short."""
        if not self.is_requested or branch.must_wind_up():
            return True
        if self._error is None:
            self._error = Failure.capture(Cancelled(), self._slot.identity.path).to_wire()
        return False

    def note_end(self, outcome: Outcome) -> None:
        """Note how a branch has ended."""
        if is_cancelled_failure(outcome.error):
            self._error = outcome.error  # Its traceback shows where the user's code stood.

    def request_awaits(self) -> dict[str, str]:
        """Return what a suspended batch must also wait for, so that a request would wake it."""
        if self.is_requested or self._slot.only_rebuilds:
            return {}
        return dict(or_cancel_request(self._slot.routine, {}))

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
