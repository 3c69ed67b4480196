"""Observers, what they are told, and how the service's replies become events for them."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

from durable_core._basics.errors import DurableError
from durable_core._history.ids import Kinds
from durable_core._history.records import Facts, Record, Update, moment
from durable_core.service import FINISHED, ErrorObject, Operation


@dataclass(frozen=True)
class InvocationInfo:
    execution_arn: str
    request_id: str | None
    execution_started: datetime | None
    status: str = "STARTED"
    """At its end: SUCCEEDED, FAILED, PENDING, or RETRY if the invocation raised."""
    error: DurableError | None = None
    trace_header: str | None = None
    """X-Ray's, as Lambda gave it."""


@dataclass(frozen=True)
class OperationInfo:
    execution_arn: str
    id: str
    parent_id: str | None
    path: str
    name: str | None
    type: str
    subtype: str | None
    status: str
    attempts: int
    started: datetime | None
    ended: datetime | None
    error: DurableError | None


@dataclass(frozen=True)
class Progress:
    """How far a map, parallel or flow has come. The counts include replayed items."""

    id: str
    path: str
    total_count: int
    success_count: int
    failure_count: int

    @property
    def finished_count(self) -> int:
        return self.success_count + self.failure_count


class Observer(Protocol):
    """Define any of these methods. They may be called on any thread of the parent process.

    Operations are reported when the service has stored the change, so replay reports nothing.
    """

    def invocation_started(self, invocation: InvocationInfo) -> None:
        return None

    def invocation_ended(self, invocation: InvocationInfo) -> None:
        return None

    def operation_started(self, operation: OperationInfo) -> None:
        return None

    def operation_retried(self, operation: OperationInfo) -> None:
        return None

    def operation_ended(self, operation: OperationInfo) -> None:
        return None

    def progressed(self, progress: Progress) -> None:
        return None


class Notifier:
    """Calls the observers of one invocation. None of their failures reaches the run."""

    def __init__(self, observers: Sequence[Observer] = (), arn: str = "") -> None:
        self._arn = arn
        self._facts: dict[str, Facts] = {}
        self._failed: set[tuple[str, int]] = set()
        self._listeners: dict[str, list[Any]] = {}
        for event in (name for name in vars(Observer) if not name.startswith("_")):
            for observer in observers:
                method = getattr(observer, event, None)
                if method and getattr(method, "__func__", None) is not getattr(Observer, event):
                    self._listeners.setdefault(event, []).append(method)
        self._follows_operations = any(name.startswith("operation") for name in self._listeners)

    def wants(self, event: str) -> bool:
        return event in self._listeners

    def tell(self, event: str, info: object) -> None:
        for listener in self._listeners.get(event, ()):
            try:
                listener(info)
            except Exception:
                if (event, id(listener)) not in self._failed:  # once, not once for each item
                    import logging

                    self._failed.add((event, id(listener)))
                    logging.getLogger("durable").exception("An observer's %s failed.", event)

    def resumed(self, ids: Iterable[str], history: dict[str, Operation]) -> None:
        """Report what the service ended while no invocation was running."""
        for id in ids if self._follows_operations else ():
            operation = history.get(id)
            if operation and operation["Status"] in FINISHED and _ends_outside(operation):
                self._report("operation_ended", id, history)

    def stored(
        self, updates: list[Update], before: dict[str, Operation], changed: dict[str, Operation]
    ) -> None:
        if not self._follows_operations:
            return
        after = ChainMap(changed, before)
        self._facts.update({each.wire["Id"]: each.facts for each in updates})
        for wire in (update.wire for update in updates if update.wire["Id"] in after):
            match wire["Action"]:
                case "START" if wire["Id"] not in before:
                    self._report("operation_started", wire["Id"], after, "STARTED")
                case "RETRY":
                    self._report("operation_retried", wire["Id"], after, error=wire.get("Error"))
                case "SUCCEED" | "FAIL" if wire["Type"] != "EXECUTION":
                    self._report("operation_ended", wire["Id"], after)
        for id, operation in changed.items():
            is_news = id not in before or before[id]["Status"] not in FINISHED
            if is_news and operation["Status"] in FINISHED and _ends_outside(operation):
                self._report("operation_ended", id, after)

    def _report(
        self,
        event: str,
        id: str,
        history: Mapping[str, Operation],
        status: str | None = None,
        error: ErrorObject | None = None,
    ) -> None:
        if not self.wants(event) or history[id].get("SubType") in Kinds.HIDDEN:
            return
        operation = history[id]
        record = Record(operation)
        if not (record.facts or id in self._facts):  # on AWS, an earlier invocation started it
            from durable_core._history.inferring import infer_facts

            self._facts = infer_facts(history, self._facts)
        facts = record.facts or self._facts[id]
        status = status or record.status
        if status in FINISHED and status != "SUCCEEDED":
            error = record.error
        info = OperationInfo(
            execution_arn=self._arn,
            id=id,
            parent_id=operation.get("ParentId") or None,
            path=facts["Path"],
            name=facts.get("Name"),
            type=operation["Type"],
            subtype=operation.get("SubType"),
            status=status,
            attempts=0 if status == "STARTED" else record.attempts,
            started=moment(operation.get("StartTimestamp")),
            ended=moment(operation.get("EndTimestamp")) if status in FINISHED else None,
            error=DurableError.as_raised(error, facts["Path"]) if error else None,
        )
        self.tell(event, info)


def _ends_outside(operation: Operation) -> bool:
    return operation["Type"] in ("WAIT", "CALLBACK", "CHAINED_INVOKE")
