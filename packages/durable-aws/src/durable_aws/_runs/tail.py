"""The end of an execution's history, read backwards and only as far as each question needs."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from durable_aws._runs.lambda_api import MAX_PAGE_SIZE, LambdaApi
from durable_core.extend.hosts import Kinds

Event = dict[str, Any]

# Most questions are answered by the last few events, so pages start small and then grow.
_FIRST_PAGE_SIZE = 25
_PAGE_GROWTH = 8

_ENDINGS = ("Succeeded", "Failed", "TimedOut", "Stopped", "Cancelled")


class _EventsBackwards(Iterator[Event]):
    """An execution's events, newest first. If a page fails to load, `next` asks for it again.

    A generator would be finished once it had raised, which looks just like the history's start.
    """

    def __init__(self, api: LambdaApi, arn: str) -> None:
        self._api = api
        self._request: dict[str, Any] = {
            "DurableExecutionArn": arn,
            "IncludeExecutionData": True,
            "ReverseOrder": True,
            "MaxItems": _FIRST_PAGE_SIZE,
        }
        self._loaded: deque[Event] = deque()
        self._has_more_pages = True

    def __next__(self) -> Event:
        while not self._loaded:
            if not self._has_more_pages:
                raise StopIteration
            self._load_page()
        return self._loaded.popleft()

    def _load_page(self) -> None:
        page = self._api.call("get_durable_execution_history", **self._request)
        self._loaded.extend(page.get("Events") or ())
        self._has_more_pages = bool(page.get("NextMarker"))
        self._request["Marker"] = page.get("NextMarker")
        self._request["MaxItems"] = min(_PAGE_GROWTH * self._request["MaxItems"], MAX_PAGE_SIZE)


class HistoryTail:
    """Holds an unbroken stretch of events, up to the newest one at the last `refresh`.

    So if it holds an operation's start, it also holds the end, if there is one. A method that
    cannot load a page raises, and may be called again.
    """

    def __init__(self, api: LambdaApi, arn: str) -> None:
        self.arn = arn
        self.has_ended = False
        """Whether the execution has ended."""
        self.starts: dict[str, Event] = {}
        """The events read so far that start an operation, by the operation's id."""
        self.ends: dict[str, Event] = {}
        """The events read so far that end an operation, by the operation's id."""
        self._api = api
        self._events: list[Event] = []  # The newest comes first.
        self._older: Iterator[Event] = iter(())

    def refresh(self) -> None:
        """Read the events that have been added since the last time."""
        if self._events:
            self._read_newer()
        else:
            self._older = _EventsBackwards(self._api, self.arn)
        # Reading an event notes it. The execution's end may not be the newest event, since its last
        # invocation may end later. So we read back to the first event of another type.
        for event in self.newest_first():
            if event["EventType"] != "InvocationCompleted":
                break

    def _read_newer(self) -> None:
        newest_id = self._events[0]["EventId"]
        added: dict[int, Event] = {}
        for event in _EventsBackwards(self._api, self.arn):
            if event["EventId"] <= newest_id:
                break
            added[event["EventId"]] = event
        for event in added.values():
            self._note(event)
        self._events[:0] = added.values()

    def newest_first(self) -> Iterator[Event]:
        """Yield the events, and read older ones only when they are asked for."""
        position = 0
        while position < len(self._events) or self._read_older():
            yield self._events[position]
            position += 1

    def is_abandoned(self, start: Event) -> bool:
        """Return whether a context around the operation that `start` began has ended."""
        parent_id = start.get("ParentId")
        if not parent_id or not self._has_older_context_ended(start):
            return False
        while parent_id:
            if parent_id in self.ends:
                return True
            parent_id = self._find_start(parent_id).get("ParentId")
        return False

    def _has_older_context_ended(self, start: Event) -> bool:
        """Return whether a context that began before this event has ended after it.

        If none has, we need not read back to where the event's own contexts began.
        """
        for event in self._events:
            if event is start:
                break
            is_context_end = event["EventType"] in ("ContextSucceeded", "ContextFailed")
            if is_context_end and event.get("SubType") not in Kinds.RACES:
                context_start = self.starts.get(event["Id"])
                if context_start is None or context_start["EventId"] < start["EventId"]:
                    return True
        return False

    def _find_start(self, operation_id: str) -> Event:
        """Read back to the event that started an operation. It is empty if there is none."""
        while operation_id not in self.starts:
            if not self._read_older():
                return {}
        return self.starts[operation_id]

    def _read_older(self) -> bool:
        """Take in one more event. Return False if the history's start has been reached."""
        for event in self._older:
            # Pages may overlap if the history grows while we read it.
            if not self._events or event["EventId"] < self._events[-1]["EventId"]:
                self._events.append(event)
                self._note(event)
                return True
        return False

    def _note(self, event: Event) -> None:
        event_type = event["EventType"]
        if event_type.startswith("Execution"):
            if event_type.endswith(_ENDINGS):
                self.has_ended = True
        elif event_type.endswith("Started"):
            self.starts[event["Id"]] = event
        elif event_type.endswith(_ENDINGS):
            self.ends[event["Id"]] = event
