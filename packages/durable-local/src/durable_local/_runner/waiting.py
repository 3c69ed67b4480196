"""Decides how long a job sleeps in a short wait or retry delay, which a test would skip."""

import time
from collections.abc import Callable, Mapping

from durable_core.extend.clients import CANCEL_REQUEST_ID
from durable_local._service.execution import Execution
from durable_local._service.service import LocalService

LONGEST_SECONDS = 15 * 60
# A sleeping job wakes this often, to see an answer from another terminal and show the time left.
_POLL_SECONDS = 1.0
_CANCELLATION_POLL_SECONDS = 0.1
_SHORT_SLEEP_SECONDS = 0.01
_DEADLINE_MARGIN = 1.5

ShowWait = Callable[[str, float], None]
"""Shows a wait to the user, given its path and how many seconds are left."""


def time_to_wait_in_place(
    service: LocalService,
    execution: Execution,
    deadline: float,
    show: ShowWait,
    is_alone: Callable[[], bool],
    awaits: Mapping[str, str],
) -> float | None:
    """Return how many seconds an invocation should sleep before it asks again, or None to suspend.

    `awaits` maps the id of each operation that it awaits to the status that it last saw.
    """
    operations = execution.operations
    for id, seen_status in awaits.items():
        if id in operations and operations[id]["Status"] != seen_status:
            return _SHORT_SLEEP_SECONDS  # The change is on its way to the handler.
    if any(other.is_due and other is not execution for other in service.executions):
        return None  # Only one invocation runs at a time.
    if not is_alone():
        return None

    # It sleeps until a timeout only if no answer from outside could come first.
    awaited_ids = [id for id in awaits if id in operations and id != CANCEL_REQUEST_ID]
    are_all_waits = all(operations[id]["Type"] == "WAIT" for id in awaited_ids)
    timer = min(execution.awaited_timers(awaits, with_timeouts=are_all_waits), default=None)
    if timer is None:
        return None
    due, id = timer
    seconds_left = (due - service.now()) / 1000
    if time.monotonic() + seconds_left + _DEADLINE_MARGIN > deadline:
        return None
    return pause_for(service, execution, due, id, show)


def pause_for(
    service: LocalService, execution: Execution, due: int, id: str, show: ShowWait
) -> float | None:
    """Show a timer and return how many seconds to sleep now, or None if it is too far off."""
    seconds_left = max(0, (due - service.now()) / 1000)
    if seconds_left > LONGEST_SECONDS:
        return None
    show(execution.path(id), seconds_left)
    longest = _CANCELLATION_POLL_SECONDS if service.root.is_cancellable else _POLL_SECONDS
    return min(seconds_left + _SHORT_SLEEP_SECONDS, longest)
