"""Builds an `Execution` from the history that AWS gives, or that `durable history` prints."""

from datetime import datetime
from typing import Any

from durable_local._errors import RunnerError
from durable_local._runs.run import RunSource
from durable_local._service.execution import Execution


def read_history(saved: Any, needs_payloads: bool = True) -> Execution:
    """Build an execution from a history's events.

    Args:
        saved: The decoded JSON of `durable history` or `aws lambda get-durable-execution-history`,
            or just its list of events.
        needs_payloads: Whether to refuse a history that was saved without its payloads.

    Raises:
        RunnerError: This is no history, or not a whole one.
    """
    execution = Execution()
    try:
        events = saved["Events"] if isinstance(saved, dict) else saved
        events = sorted(events, key=lambda event: event["EventId"])
        _check_whole(saved, events)
        began = None  # This is the earliest time at which the next invocation can have begun.
        for event in events:
            key = f"{event['EventType']}Details"
            details = event.get(key) or {}
            if needs_payloads and any(_is_truncated(detail) for detail in details.values()):
                raise RunnerError(
                    "The history's payloads are left out. Save it with --include-execution-data."
                )
            began = began or event["EventTimestamp"]
            if event["EventType"] == "InvocationCompleted":  # AWS's emulator leaves its times out.
                estimates = {"StartTimestamp": began, "EndTimestamp": event["EventTimestamp"]}
                details = estimates | details
                began = None
            execution.apply(_in_milliseconds(event) | {key: _in_milliseconds(details)})
        execution.invocations = len(execution.invocation_times())
        for id in execution.operations.keys() - {execution.id}:
            execution.path(id).isprintable()  # This raises if a file's path is not text.
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RunnerError(f"This is not an execution's history ({error!r}).") from None
    if not execution.operations or execution.events[0]["EventType"] != "ExecutionStarted":
        raise RunnerError("This is not a whole history: it does not begin with ExecutionStarted.")
    return execution


def _check_whole(saved: Any, events: list[Any]) -> None:
    has_more = isinstance(saved, dict) and (saved.get("NextMarker") or saved.get("NextToken"))
    has_gap = events and events[-1]["EventId"] - events[0]["EventId"] >= len(events)
    if has_more or has_gap:
        raise RunnerError(
            "This is not a whole history: a page of it is missing. Save all the pages, as "
            "aws lambda get-durable-execution-history does without --no-paginate or --max-items."
        )


def _is_truncated(detail: object) -> bool:
    return isinstance(detail, dict) and bool(detail.get("Truncated"))


def _in_milliseconds(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a copy in which each timestamp is in epoch milliseconds."""
    converted = dict(fields)
    for key, value in fields.items():
        if key.endswith("Timestamp"):
            converted[key] = _milliseconds(value)
    return converted


def _milliseconds(stamp: str | float | datetime) -> int:
    if isinstance(stamp, str):
        stamp = datetime.fromisoformat(stamp)
    if isinstance(stamp, datetime):
        stamp = stamp.timestamp()
    return round(1000 * stamp)


class SavedSource(RunSource):
    """A history from a file, which can only be looked at."""

    def __init__(self, saved: Any) -> None:
        self._execution = read_history(saved, needs_payloads=False)

    def read(self, path: str | None = None) -> Execution:
        return self._execution
