"""One execution, as the events in its log have made it.

An entry of the log is a history event in the service's shape, with a timestamp in milliseconds.
`Facts` holds what the SDK knew as it wrote the operation. `Local` holds what the service keeps to
itself, and so do the entries of the PRIVATE types.
Entries are a stored format: add to it, never change it.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from durable_core.extend.clients import (
    CANCEL_REQUEST_ID,
    EVENT_MEANINGS,
    INHERITED_STATE_ID,
    Succession,
    continued_as,
)
from durable_core.extend.clients import EVENT_PREFIXES as EVENT_PREFIXES
from durable_core.extend.clients import RunStatus as RunStatus
from durable_core.extend.hosts import (
    DEFAULT_STORAGE,
    Facts,
    Kinds,
    Record,
    Storage,
    infer_facts,
    latest_state,
    short_id,
)
from durable_core.limits import ALL_SEEN
from durable_core.service import DETAILS, FINISHED, ErrorObject, Operation
from durable_local._service import format1

Entry = dict[str, Any]

PRIVATE = {
    "StepsKept",
    "InvocationStarted",
    "StepReady",
    "CallbackHeartbeat",
    "Progress",
    "PartRestarted",
}
_ENDING_FACTS = ("Causes", "Escaped", "Fault", "Statuses", "Branches", "IsCutShort")


def event(
    name: str, about: Any, now: int, local: Any = None, facts: Facts | None = None, **details: Any
) -> Entry:
    """An entry about an operation, or about the update that creates it."""
    entry: Entry = {"EventType": name, "EventTimestamp": now, f"{name}Details": details}
    for key in ("Id", "Name", "SubType", "ParentId"):
        if key in about:
            entry[key] = about[key]
    if local:
        entry["Local"] = local
    if facts:
        entry["Facts"] = facts
    return entry


def payload(content: Any) -> dict[str, Any]:
    return {"Truncated": False} if content is None else {"Payload": content, "Truncated": False}


class Execution:
    def __init__(self, index: int = 0, reader: Storage = DEFAULT_STORAGE) -> None:
        self.index = index
        self.reader = reader
        self.id = self.arn = self.function = ""
        self.tenant_id: str | None = None
        self.trace_header: str | None = None
        self.caller: tuple[int, str] | None = None
        self.depth = 0
        """How many invokes lie above it."""
        self.callees: dict[str, Execution] = {}
        """By the id of the invoke that started each."""
        self.is_part = False
        """Whether it runs some items of its caller's map."""
        self.has_input_messages = False
        """Whether its caller is a `recurse` that put messages into its input."""
        self.is_cancellable: bool | None = None
        """What its last invocation has recorded of its handler, or None if there was none."""
        self.has_queued_cancellation = False
        """Whether the service holds a request to cancel, which no handler may have seen yet."""
        self.status = RunStatus.RUNNING
        self.result: str | None = None
        self.error: ErrorObject | None = None
        self.events: list[Entry] = []
        self.operations: dict[str, Operation] = {}
        self.starts: dict[str, dict[str, Any]] = {}
        """The details with which each wait, callback and invoke began."""
        self.facts: dict[str, Facts] = {}
        """As they are stored, also of the operations that a retry has taken out."""
        self._inferred: dict[str, Facts] = {}
        self.progress: dict[str, list[int]] = {}
        self.timers: dict[tuple[str, str], int] = {}
        """When each is due, by operation id and by what it ends."""
        self.clock_skew = 0
        """How many milliseconds its timestamps are ahead of this machine's clock."""
        self.unseen: dict[str, None] = {}
        """The ids whose changes the handler has yet to be shown."""
        self.awaited: set[str] = set()
        """The callbacks for which its last invocation suspended."""
        self._awaited_timers: set[str] | None = None
        self.queued: dict[str, dict[int, str]] = {}
        """The run's messages that no inbox has taken yet, as in `Mail`."""
        self._first_ends: dict[str, float] = {}
        """By id, when each operation had ended before a retry first reopened it."""
        self.reopened: set[str] = set()
        """The ids that retries have taken out, or opened again."""
        self.invocation: Entry | None = None
        """The start of the invocation that is open."""
        self.invocations = self.crashes = self.counted = self.stored_bytes = 0
        self.earlier_errors: list[ErrorObject] = []
        """What it had ended with before each retry."""
        self.reruns: Counter[str] = Counter()
        self._local: dict[str, Any] = {}
        """What the local service noted as it started the execution."""
        self._needs_invocation = True
        self._is_held = False  # a part that was retried waits for its new event
        self._stopped_timers: dict[tuple[str, str], int] = {}

    @property
    def can_go_on(self) -> bool:
        return self.status == RunStatus.RUNNING and not self._is_held

    @property
    def is_due(self) -> bool:
        return self.can_go_on and (self._needs_invocation or bool(self.unseen))

    @property
    def name(self) -> str:
        return self.operations[self.id].get("Name", "")

    @property
    def input_text(self) -> str:
        return Record(self.operations[self.id]).details["InputPayload"] or ""

    @property
    def custom_state(self) -> Any:
        """The latest value of `ctx.set_state`, or None."""
        if INHERITED_STATE_ID not in self.operations:
            # A successor has the state in its input alone, until its first invocation stores it.
            succession = self.succession
            if succession is not None and succession.state is not None:
                return succession.state
        # The list is a copy, since another thread may be adding operations.
        return latest_state(list(self.operations.values()))

    @property
    def succession(self) -> Succession | None:
        """What it was told of its chain, if `continue_as_new` has started it."""
        return Succession.read(self.input_text, self.name)

    @property
    def run_name(self) -> str:
        """The name by which users know its run. In a chain, that is the first execution's."""
        if "Chain" in self._local:
            return str(self._local["Chain"]["run_name"])
        succession = self.succession
        if succession is None or self._local:
            return self.name
        return succession.first_name

    @property
    def successor_name(self) -> str | None:
        """The name of the execution that it has handed over to, if it has ended so."""
        return continued_as(self.result)

    @property
    def is_asked_to_cancel(self) -> bool:
        request = self.operations.get(CANCEL_REQUEST_ID)
        return self.has_queued_cancellation or (
            request is not None and request["Status"] in FINISHED
        )

    def facts_of(self, id: str) -> Facts:
        stored = self.facts.get(id, {})
        if "After" in stored:
            return stored
        if id not in self._inferred:  # it is from AWS, or of format 1
            self._inferred = infer_facts(self.operations, self.facts)
        return self._inferred[id] | stored

    def path(self, id: str) -> str:
        return self.facts_of(id)["Path"]

    def apply(self, entry: Entry) -> list[tuple[str, str]]:
        """Take in an entry, and return the timers that it sets."""
        name, id, local = entry["EventType"], entry.get("Id", ""), entry.get("Local") or {}
        details = entry.get(f"{name}Details") or {}
        if name not in PRIVATE:
            self.events.append(entry)
        if name in EVENT_MEANINGS:
            return self._change(entry, *EVENT_MEANINGS[name], details, local)
        match name:
            case "InvocationStarted":
                self.invocation, self.unseen, self._awaited_timers = entry, {}, None
                self.invocations += 1
                self.is_cancellable = entry.get("IsCancellable", False)
            case "InvocationCompleted":
                self.invocation = None
                self.unseen = dict.fromkeys(local.get("Unseen", ()))
                self._needs_invocation = local.get("Again", False)
                self.awaited = set(local.get("Awaited", ()))
                if "AwaitedTimers" in local:
                    self._awaited_timers = set(local["AwaitedTimers"])
                self.crashes = local.get("Crashes", 0)
                self.counted += "Error" in details
            case "StepReady":
                self.operations[id] = {**self.operations[id], "Status": "READY"}
                self.unseen[id] = None
                del self.timers[id, "retry"]
            case "CallbackHeartbeat":
                heartbeat = self.starts[id].get("HeartbeatTimeout")
                return self._set_timers(id, entry["EventTimestamp"], heartbeat=heartbeat)
            case "ExecutionRetried":
                return self._reopen(details, entry["EventTimestamp"])
            case "PartRestarted":
                self._reset(self.id, "STARTED", {"InputPayload": details["Input"]})
                self._is_held = False
            case "StepsKept":
                for step_id, fact in local["Steps"].items():
                    self.facts[step_id] = self.facts.get(step_id, {}) | {"Step": fact}
            case "Progress":
                self.progress[id] = local["Counts"]
        return []

    def as_retried(self, changes: dict[str, Any]) -> "Execution":
        """Return a copy to which the details of an `ExecutionRetried` event have been applied."""
        retried = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, dict | list | set):
                setattr(retried, name, value.copy())
        retried.apply(event("ExecutionRetried", {}, 0, **changes))
        return retried

    def reopened_keys(self) -> frozenset[str]:
        """Return the `short_id` of each operation that retries have taken out, or opened again."""
        return frozenset(short_id(id) for id in self.reopened)

    def reopened_after(self) -> dict[str, dict[str, float]]:
        """Return which reopened operations each of them had seen, and when those had first ended.

        All are given by their `short_id`.
        """
        by_key = {}
        for id in self.reopened:
            seen = self.facts.get(id, {}).get("After", {})
            first_ends = {
                short_id(other): self._first_ends[other]
                for other, amount in seen.items()
                if amount == ALL_SEEN and other in self._first_ends
            }
            if first_ends:
                by_key[short_id(id)] = first_ends
        return by_key

    def invocation_times(self) -> list[tuple[int, int]]:
        """When each that has ended began and ended."""
        ended = (entry.get("InvocationCompletedDetails") for entry in self.events)
        return [(each["StartTimestamp"], each["EndTimestamp"]) for each in ended if each]

    def adopt(self, id: str, callee: "Execution") -> None:
        self.callees[id] = callee
        callee.depth = self.depth + 1
        callee.is_part = self.operations[id].get("SubType") == Kinds.PART.subtype
        callee.has_input_messages = self.facts.get(id, {}).get("HasMessages", False)

    def visible_operations(self) -> list[Operation]:
        """All but the children of contexts that finished without ReplayChildren."""
        pruned: set[str | None] = set()
        visible = []
        for id, operation in self.operations.items():
            if operation.get("ParentId") in pruned:
                pruned.add(id)
                continue
            visible.append(operation)
            is_closed = operation["Type"] == "CONTEXT" and operation["Status"] in FINISHED
            if is_closed and not operation["ContextDetails"].get("ReplayChildren"):
                pruned.add(id)
        return visible

    def ancestors(self, id: str) -> Iterator[Operation]:
        while parent := self.operations.get(self.operations[id].get("ParentId", "")):
            yield parent
            id = parent["Id"]

    def awaited_timers(
        self, ids: Iterable[str] | None = None, with_timeouts: bool = False
    ) -> Iterator[tuple[int, str]]:
        """When each wait and retry delay ends that the handler has not abandoned, with its id."""
        for id in [id for id, _ in self.timers] if ids is None else ids:
            due = self.timers.get((id, "wait")) or self.timers.get((id, "retry"))
            # That of a cancelled task is left open, since AWS cannot cancel it safely.
            is_awaited = self._awaited_timers is None or id in self._awaited_timers
            if (
                due
                and is_awaited
                and not self.is_abandoned(id)
                and (with_timeouts or not self._is_timeout(id))
            ):
                yield due, id

    def _is_timeout(self, id: str) -> bool:
        """That of a race or of asyncio, which like a callback's is not skipped to."""
        if self.operations[id].get("SubType") == Kinds.TIMEOUT.subtype:
            return True
        return any(each.get("SubType") in Kinds.RACES for each in self.ancestors(id))

    def has_given_up(self, callback_id: str, context_id: str) -> bool:
        """Return whether the `wait_for_callback` with this callback and context was cancelled.

        That is never stored. But until then, it is among what the last suspension awaited.
        """
        has_suspended = self._awaited_timers is not None and not self.invocation
        if not has_suspended or callback_id in self.awaited:
            return False
        # While its submitter waits to be tried again, it awaits that and not the callback.
        return all(
            operation["Status"] == "SUCCEEDED"
            for operation in list(self.operations.values())
            if operation.get("ParentId") == context_id and operation["Type"] == "STEP"
        )

    def is_abandoned(self, id: str) -> bool:
        return any(each["Status"] in FINISHED for each in self.ancestors(id))

    def _reopen(self, changes: dict[str, Any], now: int) -> list[tuple[str, str]]:
        for kind in ("Removed", "Reopened", "Carried", "Ready"):
            for id in changes.get(kind, ()):
                self.reopened.add(id)
                if ended_at := self.operations[id].get("EndTimestamp"):
                    self._first_ends.setdefault(id, ended_at)
        for id in changes["Removed"]:
            del self.operations[id]
            self.callees.pop(id, None)
        for id in changes["Reopened"]:
            self._reset(id, "STARTED", {})
        self._reset(self.id, "STARTED", {"InputPayload": changes.get("Input", self.input_text)})
        for id, text in changes["Carried"].items():
            self._reset(id, "READY", {"Attempt": 0, "Result": text})
        for id, facts in changes.get("Ready", {}).items():
            self.facts[id] = self.facts.get(id, {}) | facts
            self._reset(id, "READY", {})
        self._is_held, self._inferred = changes.get("Held", False), {}
        timers = self.timers if self.status == RunStatus.RUNNING else self._stopped_timers
        kept = self.operations.keys() - changes["Carried"].keys()
        self.timers = {key: due for key, due in timers.items() if key[0] in kept}
        self._awaited_timers = None
        self.reruns.update(changes["Rerun"])
        if self.error:
            self.earlier_errors.append(self.error)
        self.status, self.result, self.error = RunStatus.RUNNING, None, None
        self.unseen, self.crashes, self._needs_invocation = {}, 0, True
        self.counted = len(self.operations)
        self.stored_bytes = sum(len(Record(each).result) for each in self.operations.values())
        self._set_timers(self.id, now, timeout=self.starts[self.id].get("ExecutionTimeout"))
        return list(self.timers)

    def _reset(self, id: str, status: str, details: dict[str, Any]) -> None:
        operation: Any = dict(self.operations[id])
        operation.pop("EndTimestamp", None)
        if facts := self.facts.get(id):
            kept: Any = {key: each for key, each in facts.items() if key not in _ENDING_FACTS}
            self.facts[id] = operation["Facts"] = kept
        self.operations[id] = operation | {"Status": status, DETAILS[operation["Type"]]: details}

    def _change(
        self, entry: Entry, kind: str, status: str, given: dict[str, Any], local: dict[str, Any]
    ) -> list[tuple[str, str]]:
        id, now = entry.get("Id") or self.id, entry["EventTimestamp"]
        before: Any = self.operations.get(id)
        operation: Any = dict(before) if before else self._new_operation(entry, kind)
        operation["Id"] = id
        facts = format1.facts_in(entry) or entry.get("Facts")
        if facts:
            earlier = self.facts.get(id, {}) if before else {}
            operation["Facts"] = self.facts[id] = earlier | facts
        details = dict(operation.get(DETAILS[kind]) or {})
        timers: dict[str, int | None] = {}
        if status == "STARTED":
            details, timers = self._start(id, kind, now, details, given, local)
        else:
            for name in ("wait", "retry", "timeout", "heartbeat"):
                self.timers.pop((id, name), None)
            for key in ("Result", "Error"):
                if content := (given.get(key) or {}).get("Payload"):
                    details[key] = content
            self.stored_bytes += len(details.get("Result", "").encode())
            if local.get("ReplayChildren"):
                details["ReplayChildren"] = True
            retry = given.get("RetryDetails") or {}
            if kind == "STEP":
                details["Attempt"] = details.get("Attempt", 0) + 1
            if delay := retry.get("NextAttemptDelaySeconds"):
                status, timers = "PENDING", {"retry": delay}
                details["NextAttemptTimestamp"] = now + 1000 * delay
            else:
                operation["EndTimestamp"] = now
            if kind == "EXECUTION":
                self.status, self.timers, self._stopped_timers = RunStatus(status), {}, self.timers
                self.result, self.error = details.pop("Result", None), details.pop("Error", None)
        operation["Status"] = status
        operation[DETAILS[kind]] = details
        self.operations[id] = operation
        if kind != "EXECUTION":
            self.unseen[id] = None
        if not timers:
            return []
        return self._set_timers(id, now, **timers)

    def _new_operation(self, entry: Entry, kind: str) -> dict[str, Any]:
        operation = {"Type": kind, "StartTimestamp": entry["EventTimestamp"]}
        for key in ("Name", "SubType", "ParentId"):
            if entry.get(key):
                operation[key] = entry[key]
        return operation

    def _start(
        self,
        id: str,
        kind: str,
        now: int,
        details: dict[str, Any],
        given: dict[str, Any],
        local: dict[str, Any],
    ) -> tuple[dict[str, Any], dict[str, int | None]]:
        """The details that an operation begins with, and its timers in seconds."""
        self.counted += 1
        text = (given.get("Input") or {}).get("Payload")
        self.stored_bytes += len((text or "").encode())
        if given:
            self.starts[id] = given
        match kind:
            case "STEP":  # a START erases the last attempt's result
                return {"Attempt": details.get("Attempt", 0)}, {}
            case "WAIT":
                seconds = given.get("Duration", 0)
                return {"ScheduledEndTimestamp": now + 1000 * seconds}, {"wait": seconds}
            case "CALLBACK":
                timers = {
                    "timeout": given.get("Timeout"),
                    "heartbeat": given.get("HeartbeatTimeout"),
                }
                return {"CallbackId": given.get("CallbackId")}, timers
            case "EXECUTION":
                self.id, self.arn = id, local.get("Arn", id)
                self.function, self.tenant_id = local.get("Function", ""), local.get("TenantId")
                self.trace_header = local.get("TraceHeader")
                if local:
                    self._local = local
                self.caller = tuple(local["Caller"]) if "Caller" in local else None
                return {"InputPayload": text}, {"timeout": given.get("ExecutionTimeout")}
        return {}, {}

    def _set_timers(self, id: str, now: int, **seconds: int | None) -> list[tuple[str, str]]:
        timers = {(id, name): now + 1000 * delay for name, delay in seconds.items() if delay}
        self.timers |= timers
        return list(timers)
