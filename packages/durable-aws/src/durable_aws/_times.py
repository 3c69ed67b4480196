"""An operation's timestamps, as the numbers that the invocation event uses."""

from collections.abc import Callable
from typing import Any

_TIMERS = ("StepDetails", "NextAttemptTimestamp"), ("WaitDetails", "ScheduledEndTimestamp")


def in_milliseconds(operation: dict[str, Any], convert: Callable[[Any], int]) -> Any:
    operation = operation.copy()
    for key in ("StartTimestamp", "EndTimestamp"):
        if stamp := operation.get(key):
            operation[key] = convert(stamp)
    for part, key in _TIMERS:
        if (details := operation.get(part)) and (stamp := details.get(key)):
            operation[part] = details | {key: convert(stamp)}
    return operation
