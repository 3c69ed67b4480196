"""A job sits out short waits and retry delays in real time, where a test would skip them."""

import time
from collections.abc import Callable, Mapping

from durable_core.extend.clients import CANCEL_REQUEST_ID
from durable_local._service.execution import Execution
from durable_local._service.service import LocalService

LONGEST_SECONDS = 15 * 60
_LOOK_EVERY = 1.0  # for an answer from another terminal, and to show the time left
_LOOK_FOR_CANCELLATION_EVERY = 0.1
_SOON = 0.01
_DEADLINE_MARGIN = 1.5

ShowWait = Callable[[str, float], None]
"""Told what is awaited, by its path, and how many seconds are left."""


def time_to_wait_in_place(
    service: LocalService,
    execution: Execution,
    deadline: float,
    show: ShowWait,
    is_alone: Callable[[], bool],
    awaits: Mapping[str, str],
) -> float | None:
    """How long an invocation should sleep before it asks again, or None if it should suspend."""
    operations = execution.operations
    if any(id in operations and operations[id]["Status"] != seen for id, seen in awaits.items()):
        return _SOON  # the change is on its way to the handler
    if any(each.is_due and each is not execution for each in service.executions):
        return None  # only one invocation runs at a time
    if not is_alone():
        return None
    # A timeout is sat out only if no answer from outside could come first.
    answers = [id for id in awaits if id in operations and id != CANCEL_REQUEST_ID]
    are_all_waits = all(operations[id]["Type"] == "WAIT" for id in answers)
    if (timer := min(execution.awaited_timers(awaits, are_all_waits), default=None)) is None:
        return None
    if time.monotonic() + (timer[0] - service.now()) / 1000 + _DEADLINE_MARGIN > deadline:
        return None
    return pause_for(service, execution, *timer, show)


def pause_for(
    service: LocalService, execution: Execution, due: int, id: str, show: ShowWait
) -> float | None:
    """None if the timer is too far off."""
    if (left := (due - service.now()) / 1000) > LONGEST_SECONDS:
        return None
    show(execution.path(id), max(0, left))
    longest = _LOOK_FOR_CANCELLATION_EVERY if service.root.is_cancellable else _LOOK_EVERY
    return min(max(0, left) + _SOON, longest)
