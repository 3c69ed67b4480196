"""Works out when an invoked function would have ended, had it been invoked as soon as it was due.

Lambda invokes a function as soon as it has an answer. A local run stands still until somebody
resumes it. If the function is answered at 10:20 and resumed at 15:00, its caller must still see it
end at 10:20, plus the time that it then ran.
"""

from typing import NamedTuple

from durable_core.extend.hosts import Kinds
from durable_local._service.execution import Entry, Execution


class LateEnd(NamedTuple):
    counts_at: int
    """When the end counts in its caller's races, in epoch milliseconds."""
    has_acted: bool
    """Whether it may have had an effect just now, so that no timeout may count from before."""


def find_late_end(
    callee: Execution, answered_at: float, now: int, is_plain: bool
) -> LateEnd | None:
    """Return how the end of the open invocation counts, or None if no answer has led to that.

    `answered_at` is when the last answer arrived that the handler has seen, or 0 if there is none.
    """
    assert callee.invocation is not None
    began = callee.invocation["EventTimestamp"]
    due_at = max(int(answered_at), callee.operations[callee.id]["StartTimestamp"])
    earlier_invocations = callee.invocation_times()
    has_worked_since = bool(earlier_invocations) and earlier_invocations[-1][0] > due_at
    # The end of a late start counts as of a time before the invocation that started it.
    if has_worked_since and not any(map(_is_lateness, callee.events)):
        return None  # It has been at work since, as after a crash or a retry.

    has_acted = (
        is_plain
        or has_worked_since
        or any(
            _is_step_of_handler(entry) and entry["EventTimestamp"] >= began
            for entry in callee.events
        )
    )
    # As in a branch, whole seconds count, so that answers which came together keep their order.
    went_on_at = max(began, due_at)  # The answer may have come while it was running.
    whole_seconds = max(0, now - went_on_at) // 1000
    return LateEnd(due_at + 1000 * whole_seconds, has_acted)


def _is_lateness(entry: Entry) -> bool:
    return entry.get("SubType") == Kinds.LATENESS.subtype


def _is_step_of_handler(entry: Entry) -> bool:
    """Return whether this is an event of a step, other than a marker of the order of events."""
    return entry["EventType"].startswith("Step") and entry.get("SubType") != Kinds.ORDER.subtype
