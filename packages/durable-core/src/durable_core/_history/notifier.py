"""How the service's replies become events for observers."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from durable_core._basics.errors import DurableError
from durable_core._history.ids import Kinds
from durable_core._history.records import Facts, Record, Update, moment
from durable_core.service import FINISHED, ErrorObject, Operation, OperationUpdate

if TYPE_CHECKING:
    from durable_core._history.observers import Observer


class Notifier:
    """Calls the observers of one invocation. None of their failures reaches the run."""

    def __init__(self, observers: Sequence["Observer"] = (), arn: str = "") -> None:
        self._arn = arn
        self._facts: dict[str, Facts] = {}
        self._failed: set[tuple[str, int]] = set()
        self._listeners: dict[str, list[Any]] = {}
        for observer in observers:
            from durable_core._history.observers import Observer

            for event in vars(Observer):
                if event.startswith("_"):
                    continue
                method = getattr(observer, event, None)
                # A method that is only inherited from `Observer` does nothing, so it is left out.
                if method and getattr(method, "__func__", None) is not getattr(Observer, event):
                    self._listeners.setdefault(event, []).append(method)
        self._follows_operations = any(name.startswith("operation") for name in self._listeners)
        # A job's own observers have no use for each of a large map's successes, which cost time.
        self._may_skip_successes = all(
            getattr(observer, "_may_miss_inner_successes", False) is True for observer in observers
        )

    def wants(self, event: str) -> bool:
        """Return whether any observer has a method for this event."""
        return event in self._listeners

    def tell(self, event: str, info: object) -> None:
        """Call each observer's method for this event, and log it if one raises."""
        for listener in self._listeners.get(event, ()):
            try:
                listener(info)
            except Exception:
                if (event, id(listener)) not in self._failed:  # Each method is logged only once.
                    import logging

                    self._failed.add((event, id(listener)))
                    logging.getLogger("durable").exception("An observer's %s failed.", event)

    def resumed(self, ids: Iterable[str], history: dict[str, Operation]) -> None:
        """Report what the service ended while no invocation was running."""
        if not self._follows_operations:
            return
        for id in ids:
            operation = history.get(id)
            if operation and operation["Status"] in FINISHED and _ends_outside(operation):
                self._report("operation_ended", id, history)

    def stored(
        self, updates: list[Update], before: dict[str, Operation], changed: dict[str, Operation]
    ) -> None:
        """Report what one checkpoint call has stored, and what its reply shows to have ended."""
        if not self._follows_operations:
            return
        after = ChainMap(changed, before)
        self._facts.update({update.wire["Id"]: update.facts for update in updates})
        wants_starts = self.wants("operation_started")
        last_skipped = None
        for update in updates:
            wire = update.wire
            if wire["Id"] not in changed and wire["Id"] not in before:
                continue
            match wire["Action"]:
                case "START" if wants_starts and wire["Id"] not in before:
                    self._report("operation_started", wire["Id"], after, "STARTED")
                case "RETRY":
                    self._report("operation_retried", wire["Id"], after, error=wire.get("Error"))
                case "SUCCEED" if self._may_skip_successes and _is_inner_step(wire, changed):
                    last_skipped = wire["Id"]
                case "SUCCEED" | "FAIL" if wire["Type"] != "EXECUTION":
                    self._report("operation_ended", wire["Id"], after)
        if last_skipped is not None:  # The observers still hear that results have been stored.
            self._report("operation_ended", last_skipped, after)
        for id, operation in changed.items():
            was_open = id not in before or before[id]["Status"] not in FINISHED
            if was_open and operation["Status"] in FINISHED and _ends_outside(operation):
                self._report("operation_ended", id, after)

    def _report(
        self,
        event: str,
        id: str,
        history: Mapping[str, Operation],
        status: str | None = None,
        error: ErrorObject | None = None,
    ) -> None:
        operation = history[id]
        if not self.wants(event) or operation.get("SubType") in Kinds.HIDDEN:
            return
        from durable_core._history.observers import OperationInfo

        record = Record(operation)
        if not (record.facts or id in self._facts):
            # An earlier invocation started it on AWS, which keeps no facts.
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


def _is_inner_step(wire: OperationUpdate, changed: dict[str, Operation]) -> bool:
    """Return whether this is a plain step inside a context. A chunk is not: its items may fail."""
    if wire["Type"] != "STEP" or not wire.get("ParentId") or wire["Id"] not in changed:
        return False
    if wire.get("SubType") in Kinds.HIDDEN:
        return False
    return Record(changed[wire["Id"]]).facts.get("Role") != "chunk"


def _ends_outside(operation: Operation) -> bool:
    """Return whether the service ends this operation, and not an update of ours."""
    return operation["Type"] in ("WAIT", "CALLBACK", "CHAINED_INVOKE")
