"""The state of one execution, built up by applying the entries of its log in order.

An *entry* is a history event in the shape that AWS gives it, with a timestamp in milliseconds. It
may have two more keys. `Facts` holds what the SDK knew as it wrote the operation, and `Local` holds
notes that the service keeps to itself. For example, a wait of a minute has two entries:

    WaitStarted     adds the operation as STARTED, and sets the timer (id, "wait")
    WaitSucceeded   makes it SUCCEEDED, drops the timer, and adds its id to `unseen`

An execution with something in `unseen` is due, so a runner invokes its handler. Nothing here does
I/O or reads a clock, so the same class serves for a history from AWS or from a file.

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

TimerKey = tuple[str, str]
"""An operation's id, and the kind of its timer: "wait", "retry", "timeout" or "heartbeat"."""

# Entries of these types are the local service's own, and appear in no history.
PRIVATE = {
    "StepsKept",
    "InvocationStarted",
    "StepReady",
    "CallbackHeartbeat",
    "Progress",
    "PartRestarted",
}
# These facts describe how an operation ended, so a retry that reopens it drops them.
_ENDING_FACTS = ("Causes", "Escaped", "Fault", "Statuses", "Branches", "IsCutShort")


def event(
    name: str, about: Any, now: int, local: Any = None, facts: Facts | None = None, **details: Any
) -> Entry:
    """Build an entry of the type `name`.

    Args:
        name: The type of the event, such as "StepSucceeded".
        about: The operation, or the update that creates it. Its id, name and parent are copied.
        now: The timestamp, in epoch milliseconds.
        local: Notes that the service keeps to itself.
        facts: What the SDK knew as it wrote the operation.
        **details: The event's details, under the names that AWS gives them.
    """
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
    """Wrap an input, a result or an error as the details of an event hold it."""
    if content is None:
        return {"Truncated": False}
    return {"Payload": content, "Truncated": False}


class Execution:
    """One execution of a function: its operations, timers, invocations and outcome.

    Args:
        index: Its position among the executions of its run. The run's own execution has 0.
        reader: The storage from which to read values that were too large for a payload.
    """

    def __init__(self, index: int = 0, reader: Storage = DEFAULT_STORAGE) -> None:
        self.index = index
        self.reader = reader
        self.id = ""
        self.arn = ""
        self.function = ""
        self.tenant_id: str | None = None
        self.trace_header: str | None = None
        self.clock_skew = 0
        """How many milliseconds its timestamps are ahead of this machine's clock."""
        self._local: dict[str, Any] = {}
        """What the local service noted as it started the execution."""

        # These say where it stands among the executions that invoke each other.
        self.caller: tuple[int, str] | None = None
        """The index of the execution that invoked it, and the id of that invoke."""
        self.depth = 0
        """How many invokes lie above it."""
        self.callees: dict[str, Execution] = {}
        """The executions that it has invoked, by the id of the invoke."""
        self.is_part = False
        """Whether it runs some items of its caller's map."""
        self.has_input_messages = False
        """Whether its caller is a `recurse` that put messages into its input."""

        # These hold its history.
        self.status = RunStatus.RUNNING
        self.result: str | None = None
        self.error: ErrorObject | None = None
        self.events: list[Entry] = []
        self.operations: dict[str, Operation] = {}
        """By id. A change replaces an operation's dict, so those handed out stay as they were."""
        self.starts: dict[str, dict[str, Any]] = {}
        """The details with which each wait, callback and invoke began."""
        self.facts: dict[str, Facts] = {}
        """The stored facts by id, including those of operations that a retry has removed."""
        self._inferred_facts: dict[str, Facts] = {}
        self.progress: dict[str, list[int]] = {}
        """For each map, how many items it has, how many have succeeded and how many have failed."""
        self.counted = 0
        """How much of the quota of operations it has used."""
        self.stored_bytes = 0

        # These say what it is waiting for.
        self.timers: dict[TimerKey, int] = {}
        """When each timer is due, in epoch milliseconds."""
        self.unseen: dict[str, None] = {}
        """The ids whose changes the handler has yet to be shown, as an ordered set."""
        self.awaited: set[str] = set()
        """The ids of the callbacks for which its last invocation suspended."""
        self._awaited_timers: set[str] | None = None
        """The ids of the timers for which its last invocation suspended, or None if unknown."""
        self.queued: dict[str, dict[int, str]] = {}
        """The run's messages that no inbox has taken yet, as in `Mail`."""
        self.has_queued_cancellation = False
        """Whether the service holds a request to cancel, which no handler may have seen yet."""

        # These describe its invocations.
        self.invocation: Entry | None = None
        """The entry that started the open invocation, if there is one."""
        self.invocations = 0
        self.crashes = 0
        """How many invocations in a row have crashed, with nothing stored in between."""
        self.is_cancellable: bool | None = None
        """Whether the handler of its last invocation was cancellable. None before the first."""
        self._needs_invocation = True

        # These are what retries leave behind.
        self.reopened: set[str] = set()
        """The ids of the operations that retries have removed, or opened again."""
        self._first_ends: dict[str, float] = {}
        """By id, when each operation had ended before a retry first reopened it."""
        self.earlier_errors: list[ErrorObject] = []
        """The error with which it had ended before each retry."""
        self.reruns: Counter[str] = Counter()
        self._is_held = False
        """Whether it is a retried part of a map, which waits for its caller to send a new input."""
        self._stopped_timers: dict[TimerKey, int] = {}
        """The timers that were set when it ended. A retry sets them again."""

    @property
    def can_go_on(self) -> bool:
        """Whether it is running, and does not wait to be restarted by its caller."""
        return self.status == RunStatus.RUNNING and not self._is_held

    @property
    def is_due(self) -> bool:
        """Whether its handler should be invoked."""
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
        """What its input says of its chain, or None unless `continue_as_new` started it."""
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
        """The name of its successor, if it has ended with `continue_as_new`."""
        return continued_as(self.result)

    @property
    def is_asked_to_cancel(self) -> bool:
        """Whether a request to cancel is queued for it, or has reached it."""
        if self.has_queued_cancellation:
            return True
        request = self.operations.get(CANCEL_REQUEST_ID)
        return request is not None and request["Status"] in FINISHED

    def facts_of(self, id: str) -> Facts:
        """Return an operation's facts. A history from AWS or of format 1 has them inferred."""
        stored = self.facts.get(id, {})
        if "After" in stored:
            return stored
        if id not in self._inferred_facts:
            self._inferred_facts = infer_facts(self.operations, self.facts)
        return self._inferred_facts[id] | stored

    def path(self, id: str) -> str:
        """Return the path by which users know an operation, such as `count[17]/parse`."""
        return self.facts_of(id)["Path"]

    def apply(self, entry: Entry) -> list[TimerKey]:
        """Bring the state up to date with one more entry, and return the timers that it sets."""
        name = entry["EventType"]
        local = entry.get("Local") or {}
        details = entry.get(f"{name}Details") or {}
        if name not in PRIVATE:
            self.events.append(entry)
        if name in EVENT_MEANINGS:
            kind, status = EVENT_MEANINGS[name]
            return self._change_operation(entry, kind, status, details, local)

        id = entry.get("Id", "")
        match name:
            case "InvocationStarted":
                self.invocation = entry
                self.unseen = {}
                self._awaited_timers = None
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
                if "Error" in details:
                    self.counted += 1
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
        """Return, for each reopened operation, when the reopened ones that it saw first ended.

        Operations are given by their `short_id`. If `b` had seen `a` fail at 1000, and a retry has
        reopened both, the result is `{b: {a: 1000}}`.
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
        """Return the start and the end of each completed invocation, in epoch milliseconds."""
        times = []
        for entry in self.events:
            details = entry.get("InvocationCompletedDetails")
            if details:
                times.append((details["StartTimestamp"], details["EndTimestamp"]))
        return times

    def adopt(self, id: str, callee: "Execution") -> None:
        """Record that the invoke with this id has started `callee`."""
        self.callees[id] = callee
        callee.depth = self.depth + 1
        callee.is_part = self.operations[id].get("SubType") == Kinds.PART.subtype
        callee.has_input_messages = self.facts.get(id, {}).get("HasMessages", False)

    def visible_operations(self) -> list[Operation]:
        """Return the operations that an invocation is given.

        As on AWS, what lies in a finished context is left out, unless that has `ReplayChildren`.
        """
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
        """Yield the contexts around an operation, innermost first."""
        while parent := self.operations.get(self.operations[id].get("ParentId", "")):
            yield parent
            id = parent["Id"]

    def awaited_timers(
        self, ids: Iterable[str] | None = None, with_timeouts: bool = False
    ) -> Iterator[tuple[int, str]]:
        """Yield the due time and the id of each wait or retry delay that the handler still awaits.

        Args:
            ids: The operations to look at. By default, all that have a timer.
            with_timeouts: Whether to include the waits that serve as timeouts.
        """
        if ids is None:
            ids = [id for id, _ in self.timers]
        for id in ids:
            due = self.timers.get((id, "wait")) or self.timers.get((id, "retry"))
            if not due:
                continue
            # The timer of a cancelled task is left open, since AWS cannot cancel it safely.
            if self._awaited_timers is not None and id not in self._awaited_timers:
                continue
            if self.is_abandoned(id):
                continue
            if with_timeouts or not self._is_timeout(id):
                yield due, id

    def _is_timeout(self, id: str) -> bool:
        """Return whether a timer is the timeout of a race or of asyncio. No runner skips to one."""
        if self.operations[id].get("SubType") == Kinds.TIMEOUT.subtype:
            return True
        return any(context.get("SubType") in Kinds.RACES for context in self.ancestors(id))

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
        """Return whether an operation lies in a context that has finished without it."""
        return any(context["Status"] in FINISHED for context in self.ancestors(id))

    def _reopen(self, changes: dict[str, Any], now: int) -> list[TimerKey]:
        """Apply the details of an `ExecutionRetried` event, and return all the timers."""
        self._reopen_operations(changes)
        self._inferred_facts = {}
        self._is_held = changes.get("Held", False)
        self.reruns.update(changes["Rerun"])

        timers = self.timers if self.status == RunStatus.RUNNING else self._stopped_timers
        kept_ids = self.operations.keys() - changes["Carried"].keys()
        self.timers = {(id, kind): due for (id, kind), due in timers.items() if id in kept_ids}
        self._awaited_timers = None
        self._set_timers(self.id, now, timeout=self.starts[self.id].get("ExecutionTimeout"))

        if self.error:
            self.earlier_errors.append(self.error)
        self.status = RunStatus.RUNNING
        self.result = None
        self.error = None
        self.unseen = {}
        self.crashes = 0
        self._needs_invocation = True

        # Only what the retry has kept counts against the quotas.
        self.counted = len(self.operations)
        self.stored_bytes = sum(
            len(Record(operation).result) for operation in self.operations.values()
        )
        return list(self.timers)

    def _reopen_operations(self, changes: dict[str, Any]) -> None:
        """Remove or reset the operations that a retry lists. `_retry/changes.py` makes the list."""
        for kind in ("Removed", "Reopened", "Carried", "Ready"):
            for id in changes.get(kind, ()):
                self.reopened.add(id)
                ended_at = self.operations[id].get("EndTimestamp")
                if ended_at:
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

    def _reset(self, id: str, status: str, details: dict[str, Any]) -> None:
        """Give an operation a new status and new details, and forget how it had ended."""
        operation: Any = dict(self.operations[id])
        operation.pop("EndTimestamp", None)
        facts = self.facts.get(id)
        if facts:
            kept: Any = {key: value for key, value in facts.items() if key not in _ENDING_FACTS}
            self.facts[id] = kept
            operation["Facts"] = kept
        self.operations[id] = operation | {"Status": status, DETAILS[operation["Type"]]: details}

    def _change_operation(
        self,
        entry: Entry,
        kind: str,
        status: str,
        event_details: dict[str, Any],
        local: dict[str, Any],
    ) -> list[TimerKey]:
        """Apply an entry that starts an operation, or ends it or one of its attempts.

        This runs for every update, so it is written out in one piece for speed.
        """
        id = entry.get("Id") or self.id
        now = entry["EventTimestamp"]
        previous = self.operations.get(id)
        operation: Any = dict(previous) if previous else _new_operation(entry, kind)
        operation["Id"] = id

        facts = format1.facts_in(entry) or entry.get("Facts")
        if facts:
            earlier_facts = self.facts.get(id, {}) if previous else {}
            operation["Facts"] = self.facts[id] = earlier_facts | facts

        details = dict(operation.get(DETAILS[kind]) or {})
        timers: dict[str, int | None] = {}
        if status == "STARTED":
            details, timers = self._start_operation(id, kind, now, details, event_details, local)
        else:
            for timer_kind in ("wait", "retry", "timeout", "heartbeat"):
                self.timers.pop((id, timer_kind), None)

            for key in ("Result", "Error"):
                wrapped = event_details.get(key)
                if wrapped and wrapped.get("Payload"):
                    details[key] = wrapped["Payload"]
            self.stored_bytes += len(details.get("Result", "").encode())
            if local.get("ReplayChildren"):
                details["ReplayChildren"] = True
            if kind == "STEP":
                details["Attempt"] = details.get("Attempt", 0) + 1

            retry = event_details.get("RetryDetails") or {}
            retry_delay = retry.get("NextAttemptDelaySeconds")
            if retry_delay:  # Only an attempt has ended, and the step goes on.
                status = "PENDING"
                timers = {"retry": retry_delay}
                details["NextAttemptTimestamp"] = now + 1000 * retry_delay
            else:
                operation["EndTimestamp"] = now
            if kind == "EXECUTION":
                self._end_execution(status, details)

        operation["Status"] = status
        operation[DETAILS[kind]] = details
        self.operations[id] = operation
        if kind != "EXECUTION":
            self.unseen[id] = None
        if not timers:
            return []
        return self._set_timers(id, now, **timers)

    def _end_execution(self, status: str, details: dict[str, Any]) -> None:
        """Stop the timers, and move the outcome out of the details of the execution's operation."""
        self.status = RunStatus(status)
        self._stopped_timers = self.timers
        self.timers = {}
        self.result = details.pop("Result", None)
        self.error = details.pop("Error", None)

    def _start_operation(
        self,
        id: str,
        kind: str,
        now: int,
        earlier_details: dict[str, Any],
        event_details: dict[str, Any],
        local: dict[str, Any],
    ) -> tuple[dict[str, Any], dict[str, int | None]]:
        """Count a start, and return the operation's first details and its timers in seconds."""
        self.counted += 1
        input_text = None
        if event_details:
            input_text = (event_details.get("Input") or {}).get("Payload")
            self.stored_bytes += len((input_text or "").encode())
            self.starts[id] = event_details
        match kind:
            case "STEP":  # A start erases the last attempt's result.
                return {"Attempt": earlier_details.get("Attempt", 0)}, {}
            case "WAIT":
                seconds = event_details.get("Duration", 0)
                return {"ScheduledEndTimestamp": now + 1000 * seconds}, {"wait": seconds}
            case "CALLBACK":
                timers = {
                    "timeout": event_details.get("Timeout"),
                    "heartbeat": event_details.get("HeartbeatTimeout"),
                }
                return {"CallbackId": event_details.get("CallbackId")}, timers
            case "EXECUTION":
                self._set_identity(id, local)
                timeout = event_details.get("ExecutionTimeout")
                return {"InputPayload": input_text}, {"timeout": timeout}
        return {}, {}

    def _set_identity(self, id: str, local: dict[str, Any]) -> None:
        """Take in what the `ExecutionStarted` entry says. On AWS it has no local notes."""
        self.id = id
        self.arn = local.get("Arn", id)
        self.function = local.get("Function", "")
        self.tenant_id = local.get("TenantId")
        self.trace_header = local.get("TraceHeader")
        self.caller = tuple(local["Caller"]) if "Caller" in local else None
        if local:
            self._local = local

    def _set_timers(self, id: str, now: int, **seconds: int | None) -> list[TimerKey]:
        """Set a timer of each kind that is given a delay, and return their keys."""
        timers = {(id, kind): now + 1000 * delay for kind, delay in seconds.items() if delay}
        self.timers |= timers
        return list(timers)


def _new_operation(entry: Entry, kind: str) -> dict[str, Any]:
    operation = {"Type": kind, "StartTimestamp": entry["EventTimestamp"]}
    for key in ("Name", "SubType", "ParentId"):
        if entry.get(key):
            operation[key] = entry[key]
    return operation
