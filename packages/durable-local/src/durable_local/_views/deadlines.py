"""When the service will next act on an open operation by itself, by this machine's clock."""

import time
from datetime import UTC, datetime
from typing import NamedTuple

from durable_local._service.execution import Execution
from durable_local._views.text import duration_text


class _TimerKind(NamedTuple):
    name: str
    """What `Execution.timers` calls it."""
    words_before_due: str
    words_after_due: str


# The timer that the service keeps for an operation, by the operation's type and status.
_TIMER_KINDS = {
    ("WAIT", "STARTED"): _TimerKind("wait", "waits until", "was due at"),
    ("STEP", "PENDING"): _TimerKind("retry", "waits until", "was due at"),
    ("CALLBACK", "STARTED"): _TimerKind("timeout", "times out at", "timed out at"),
}


def deadline_of(execution: Execution, id: str) -> datetime | None:
    """Return when a wait or a retry delay ends, or a callback times out. Otherwise return None."""
    kind = _timer_kind_of(execution, id)
    if kind is None:
        return None
    due = execution.timers.get((id, kind.name))
    if due is None or execution.is_abandoned(id):
        return None
    return datetime.fromtimestamp((due - execution.clock_skew) / 1000, UTC)


def describe_deadline(execution: Execution, id: str) -> str | None:
    """Return a phrase such as `waits until 2030-01-01 09:00:00, in 3d 2h`."""
    kind = _timer_kind_of(execution, id)
    deadline = deadline_of(execution, id)
    if kind is None or deadline is None:
        return None
    when = f"{deadline.astimezone():%Y-%m-%d %H:%M:%S}"
    seconds_left = deadline.timestamp() - time.time()
    if seconds_left > 0:
        return f"{kind.words_before_due} {when}, in {duration_text(seconds_left)}"
    return f"{kind.words_after_due} {when}, {duration_text(-seconds_left)} ago"


def describe_heartbeat(execution: Execution, id: str) -> str | None:
    """Say how often an open callback needs a heartbeat. A history does not show the last one."""
    if (id, "heartbeat") not in execution.timers:
        return None
    seconds = execution.starts[id]["HeartbeatTimeout"]
    return f"needs a heartbeat every {duration_text(seconds)}"


def _timer_kind_of(execution: Execution, id: str) -> _TimerKind | None:
    operation = execution.operations.get(id)
    if operation is None:
        return None
    return _TIMER_KINDS.get((operation["Type"], operation["Status"]))
