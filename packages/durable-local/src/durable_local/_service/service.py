"""A run: its execution, those that it invokes, and the one virtual clock that they share."""

import heapq
import itertools
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

from durable_core.extend.clients import CLOSING_ID, SUCCESSOR_ID, Succession, is_same_input
from durable_core.extend.hosts import Facts, Kinds, Storage, size_in_bytes
from durable_core.extend.inboxes import is_inbox_closed
from durable_core.limits import INVOKE_BYTES
from durable_core.service import ErrorObject
from durable_local._errors import StoreError
from durable_local._service.cancelling import answers_to_request
from durable_local._service.chains import (
    RUN_WIDE_FINGERPRINTS,
    Chain,
    LinkChange,
    digest_of_input,
    first_link_name,
)
from durable_local._service.execution import Entry, Execution, RunStatus, event, payload
from durable_local._service.late_callees import held_until
from durable_local._service.late_ends import LateEnd
from durable_local._service.log import Log
from durable_local._service.mail import Mail
from durable_local._service.unreceived import log_unreceived

T = TypeVar("T")

ARN_PREFIX = "arn:aws:lambda:us-east-1:123456789012:function:"
DEFAULT_EXECUTION_TIMEOUT = timedelta(days=366)

_TIMEOUTS: dict[str, ErrorObject] = {
    "timeout": {"ErrorType": "Callback.Timeout", "ErrorMessage": "The callback timed out."},
    "heartbeat": {"ErrorType": "Callback.Heartbeat", "ErrorMessage": "Its heartbeats stopped."},
}


def execution_started(
    name: str, function: str, input_text: str, timeout: int, now: int, **local: Any
) -> Entry:
    id = str(uuid.uuid4())
    arn = f"{ARN_PREFIX}{function}:$LATEST/durable-execution/{name}/{id}"
    local |= {"Arn": arn, "Function": function}
    about = {"Id": id, "Name": name}
    details = {"Input": payload(input_text), "ExecutionTimeout": timeout}
    return event("ExecutionStarted", about, now, local, None, **details)


class LocalService:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.executions: list[Execution] = []
        self.skipped = 0
        """Milliseconds. The clock is the wall clock plus this."""
        self.is_attached = False
        """Whether a runner has taken the run up, and not put it down again."""
        self._has_late_callee = False
        self.limits: str | None = None
        """Either "lifted" or "strict", if `durable run` or `run()` has driven it."""
        self.retry_request: Entry | None = None
        self.retry_refusal: str | None = None
        """Why a server has refused the last retry that was requested, if it has."""
        self.fingerprints: dict[str, dict[str, str]] = {}
        """Of the code and data with which a job has last driven it."""
        self.reader = Storage(also_read=(log.blobs,) if log.blobs else ())
        """Reads payloads for those who look at the run."""
        self.mail = Mail()
        self.cancel_requested_at: int | None = None
        self.chain: Chain | None = None
        """What is known of the earlier executions, if the run has continued as new."""
        self.successor: Entry | None = None
        """The request for the execution that takes over as soon as this one ends."""
        self._was_cancelled_after_closing = False
        self._link_change: LinkChange | None = None
        self._timers: list[tuple[int, int, int, tuple[str, str]]] = []
        self._last_answer = 0
        self._order = itertools.count()
        self._lock = threading.RLock()
        self._unsaved: list[Entry] = []
        self._is_changing = False
        self._matches_log = True
        self._broken: StoreError | None = None
        self.refresh()

    @property
    def root(self) -> Execution:
        return self.executions[0]

    @property
    def run_name(self) -> str:
        return self.root.name if self.chain is None else self.chain.run_name

    @property
    def first_function(self) -> str:
        return self.root.function if self.chain is None else self.chain.first_function

    @property
    def link_number(self) -> int:
        return 0 if self.chain is None else self.chain.number

    @property
    def execution_timeout(self) -> int:
        """In seconds. Every execution that the run starts gets as long."""
        return int(self.root.starts[self.root.id]["ExecutionTimeout"])

    def was_started_with(self, input_text: str) -> bool:
        """Return whether this is the input of the run's first execution, or of its current one."""
        if self.chain is not None and self.chain.first_input == digest_of_input(input_text):
            return True
        return is_same_input(self.root.input_text, input_text)

    @property
    def state(self) -> str:
        """The status, or for an unfinished run ATTACHED, READY or WAITING."""
        if self.root.status != RunStatus.RUNNING:
            return self.root.status
        if self.is_attached:
            return "ATTACHED"
        return "READY" if any(map(self.may_invoke, self.executions)) else "WAITING"

    def may_invoke(self, execution: Execution) -> bool:
        """Return whether an execution is due, and waits for no late start in one below it."""
        if not execution.is_due:
            return False
        return not self._has_late_callee or held_until(execution, self.now()) is None

    def next_change(self) -> int | None:
        """Return when a timer next fires, or a caller that is held back may be invoked."""
        times = [self.next_timer()]
        if self._has_late_callee:
            now = self.now()
            times += [held_until(caller, now) for caller in self.executions if caller.is_due]
        return min((moment for moment in times if moment is not None), default=None)

    @property
    def has_work_left(self) -> bool:
        return self.root.status == RunStatus.RUNNING or bool(self.survivors())

    def survivors(self) -> list[Execution]:
        """Return the invoked executions that go on although the run has ended, as on Lambda.

        Only a served run has any. Other runners return to their caller when the run ends.
        """
        if self.root.status == RunStatus.RUNNING or not self.log.is_served:
            return []
        return [execution for execution in self.executions if execution.can_go_on]

    def next_deadline(self) -> int | None:
        """Return when an execution next times out, in epoch milliseconds of the real clock."""
        deadlines = [
            execution.timers[execution.id, "timeout"] - self.skipped
            for execution in self.executions
            if (execution.id, "timeout") in execution.timers
        ]
        return min(deadlines, default=None)

    @property
    def due(self) -> int | None:
        """When a server should next take the run up, in epoch milliseconds of the real clock.

        A run that is being driven is due now, so that it is found again if its runner is killed.
        """
        if self.retry_request:
            return self.now() - self.skipped
        if not self.has_work_left:
            return None
        if self.is_attached or any(map(self.may_invoke, self.executions)):
            return self.now() - self.skipped
        timer = self.next_change()
        if timer is None:
            return None
        return timer - self.skipped

    def is_abandoned(self, execution: Execution, id: str) -> bool:
        """Whether the operation lies in a branch that has lost, here or in a caller."""
        while not execution.is_abandoned(id):
            if execution.caller is None:
                return False
            index, id = execution.caller
            execution = self.executions[index]
        return True

    def last_attempt_of_other_parts(self, part: Execution) -> float:
        """Return when a step last began or ended in another part of its map, in epoch seconds."""
        if part.caller is None:
            return 0
        caller_index, own_id = part.caller
        caller = self.executions[caller_index]
        map_id = caller.operations[own_id].get("ParentId")
        latest = 0
        for invoke_id, other in caller.callees.items():
            if other is part or caller.operations[invoke_id].get("ParentId") != map_id:
                continue
            for entry in reversed(other.events):
                if entry["EventType"].startswith("Step"):
                    latest = max(latest, entry["EventTimestamp"])
                    break
        return latest / 1000

    def now(self) -> int:
        return int(time.time() * 1000) + self.skipped

    def next_moment(self) -> int:
        """A timestamp later than that of any answer or timer so far, so that races have no ties."""
        return max(self.now(), self._last_answer + 1)

    def refresh(self) -> None:
        with self._lock:
            if not self._is_changing:
                self._catch_up()
                self._matches_log = True

    def transact(self, change: Callable[[], T]) -> T:
        """Store all that `change` records, or none of it.

        Ctrl-C can strike between any two lines, so this is no context manager, which it could
        leave half entered. Memory is distrusted from the start of a change until its commit.
        """
        results: list[T] = []
        refusals: list[Exception] = []

        def make_change() -> None:
            self._catch_up()
            self._unsaved = []
            self._link_change = None
            try:
                results.append(change())
            except Exception as error:  # timers that fired before it still count
                refusals.append(error)
            if self._link_change is not None:
                self.log.begin_link(self._link_change, self._unsaved, self.state, self.due)
            elif self._unsaved:
                self.log.append(self._unsaved, self.state, self.due)

        with self._lock:
            if self._broken:
                raise self._broken
            try:
                self._is_changing = True
                self.log.atomically(make_change)
                self._matches_log = True
            except StoreError as error:
                self._broken = error
                raise
            finally:
                self._is_changing = False
        if refusals:
            raise refusals[0]
        return results[0]

    def _catch_up(self) -> None:
        if not self._matches_log:
            self.log.rewind()
            self.executions, self.mail = [], Mail()
            self.cancel_requested_at = None
            self.successor = None
            self._enter_link(None)
            self.skipped, self.is_attached, self._timers = 0, False, []
        self._matches_log = False
        try:
            self._apply(self.log.news())
            self.root.operations[self.root.id]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self.log.damaged(error) from error

    def record(self, execution: Execution | int | None, *entries: Entry) -> None:
        """Add entries, inside a transaction. Those about the run as a whole name no execution."""
        index = execution.index if isinstance(execution, Execution) else execution
        for entry in entries if index else ():
            entry["Execution"] = index
        self._unsaved += entries
        self._apply(entries)

    def next_timer(self) -> int | None:
        while self._timers:
            due, _, index, key = self._timers[0]
            if self.executions[index].timers.get(key) == due:
                return due
            heapq.heappop(self._timers)
        return None

    def skip(self, milliseconds: int) -> None:
        if milliseconds > 0:
            self.record(None, {"EventType": "ClockSkipped", "Milliseconds": milliseconds})

    def clock_entries(self) -> list[Entry]:
        """Return the entries that set a new execution's clock to this run's."""
        if not self.skipped:
            return []
        return [{"EventType": "ClockSkipped", "Milliseconds": self.skipped}]

    def fire_timers(self) -> None:
        """Fire those that are due, by due time and then in the order in which they were set."""
        now = self.now()
        while (due := self.next_timer()) is not None and due <= now:
            _, _, index, (id, kind) = heapq.heappop(self._timers)
            execution = self.executions[index]
            operation = execution.operations[id]
            if kind == "wait":
                seconds = execution.starts[id]["Duration"]
                self.record(execution, event("WaitSucceeded", operation, due, Duration=seconds))
            elif kind == "retry":
                self.record(execution, event("StepReady", operation, due))
            elif id == execution.id:
                seconds = execution.starts[id]["ExecutionTimeout"]
                message = f"The execution did not end within its timeout of {seconds:,} seconds."
                error: ErrorObject = {"ErrorType": "Execution.Timeout", "ErrorMessage": message}
                self.finish(execution, "TimedOut", error=error)
            else:
                timeout = payload(_TIMEOUTS[kind])
                self.record(execution, event("CallbackTimedOut", operation, due, Error=timeout))

    def deliver_messages(self, checkpointing: Execution | None = None) -> None:
        """Answer each inbox's open callback with the oldest message that is queued for it.

        An execution that is being invoked gets its messages only in the reply to a checkpoint,
        because between two calls it might be ending the inbox's context. `checkpointing` is the
        execution whose call is being answered, if there is one.
        """
        if self.cancel_requested_at is not None:
            for execution, answer in list(answers_to_request(self.root, self.cancel_requested_at)):
                self.record(execution, answer)
        for execution, id in self.mail.open_callbacks():
            if execution.invocation and execution is not checkpointing:
                continue
            callback = execution.operations[id]
            queue = self.mail.queued.get(callback["Name"])
            if not queue or is_inbox_closed(callback, execution.operations):
                continue
            if not self.is_abandoned(execution, id):
                number, text = next(iter(queue.items()))
                sent_at = self.mail.sent_at(number) or self.next_moment()
                local = {"Message": number}
                answer = event("CallbackSucceeded", callback, sent_at, local, Result=payload(text))
                self.record(execution, answer)

    def finish(
        self,
        execution: Execution,
        change: str,
        result: str | None = None,
        error: ErrorObject | None = None,
        facts: Facts | None = None,
        late_end: LateEnd | None = None,
    ) -> None:
        """End an execution, and with it the invoke that started it."""
        if execution.status != RunStatus.RUNNING:
            return
        if execution.caller and size_in_bytes(result or "") > INVOKE_BYTES:
            message = f"An invoked function may return {INVOKE_BYTES:,} bytes. Return less."
            change, error = "Failed", {"ErrorType": "LimitError", "ErrorMessage": message}
        details = (
            {"Result": payload(result)} if change == "Succeeded" else {"Error": payload(error)}
        )
        now, own = self.now(), execution.operations[execution.id]
        self.record(execution, event(f"Execution{change}", own, now, None, facts, **details))
        self.tell_caller(execution, late_end)
        if execution is not self.root:
            return
        has_messages = self.mail.has_messages
        if self.successor is not None and change != "Stopped":
            self._hand_over(self.successor)
        if has_messages:
            log_unreceived(execution)

    def _hand_over(self, request: Entry) -> None:
        """End the link of the execution that has just ended, and begin its successor's."""
        entries = self._first_entries_of(request)
        self.record(None, {"EventType": "HandedOver"})
        self._link_change = LinkChange(
            last_entries=self._unsaved,
            ended_name=self.root.name if self.chain else first_link_name(self.run_name),
            survivors_due=self.due,
            next_name=request["Name"],
            next_number=self.link_number + 1,
        )
        self._unsaved = []
        self.record(None, *entries)

    def _first_entries_of(self, request: Entry) -> list[Entry]:
        """Return the entries that start a successor, and give it all that it inherits."""
        root = self.root
        is_same_function = request["Function"] == root.function
        chain = Chain(
            run_name=self.run_name,
            number=self.link_number + 1,
            first_function=self.first_function,
            first_input=self.chain.first_input if self.chain else digest_of_input(root.input_text),
            is_cancellable=root.is_cancellable if is_same_function else None,
        )
        started = execution_started(
            request["Name"],
            request["Function"],
            request["Input"],
            self.execution_timeout,
            self.now(),
            Chain=chain._asdict(),
            TenantId=root.tenant_id,
        )
        entries = [started, *self.clock_entries()]
        entries.append(
            {
                "EventType": "RunnerAttached" if self.is_attached else "RunnerDetached",
                "Limits": self.limits,
            }
        )
        for key, parts in self.fingerprints.items():
            if key in RUN_WIDE_FINGERPRINTS:
                entries.append(
                    {"EventType": "Fingerprinted", "Key": key, "Parts": parts, "Anew": False}
                )
        entries += self.mail.still_to_deliver()

        # A request that came before the closing has been passed on by the SDK, or been dealt with.
        if self.cancel_requested_at is not None:
            succession = Succession.read(request["Input"], request["Name"])
            if self._was_cancelled_after_closing or (succession and succession.is_cancelled):
                entries.append({"EventType": "CancelRequested", "SentAt": self.cancel_requested_at})
        return entries

    def _begin_successor(self, started: Entry) -> None:
        """Forget the execution that has handed over. The next entries repeat what is inherited."""
        self._enter_link(Chain(**started["Local"]["Chain"]))
        root = Execution(0, self.reader)
        timer_keys = root.apply(started)
        succession = root.succession
        self.mail = Mail(succession.message_ids if succession else ())
        self.skipped = 0
        self.fingerprints = {}
        self.cancel_requested_at = None
        self.successor = None
        self.retry_request = None
        self.retry_refusal = None
        self._has_late_callee = False
        self._timers = [(root.timers[key], next(self._order), 0, key) for key in timer_keys]
        self.executions = [root]  # Another thread may look at any time, so it is never empty.

    def _enter_link(self, chain: Chain | None) -> None:
        self.chain = chain
        self.log.enter_link(self.link_number)
        self.reader = Storage(also_read=(self.log.blobs,) if self.log.blobs else ())

    def _note_retry(self) -> None:
        """Take back as much of a handover as a retry has taken out of the history."""
        operations = self.root.operations
        if CLOSING_ID not in operations:
            self._was_cancelled_after_closing = False
        if SUCCESSOR_ID not in operations or operations[SUCCESSOR_ID]["Status"] != "SUCCEEDED":
            self.successor = None

    def tell_caller(self, callee: Execution, late_end: LateEnd | None = None) -> None:
        """End the invoke that started it, unless the caller has ended first."""
        if callee.caller is None or callee.status == RunStatus.RUNNING:
            return
        caller, id = self.executions[callee.caller[0]], callee.caller[1]
        if caller.status != RunStatus.RUNNING or caller.callees.get(id) is not callee:
            return
        change, error = callee.status.title().replace("_", ""), callee.error
        if change == "TimedOut" and error:
            error = {**error, "ErrorType": "ChainedInvoke.Timeout"}
        details: Any = {"Error": payload(error)}
        if change == "Succeeded":
            details = {"Result": payload(callee.result)}
        if caller.operations[id]["Status"] == "STARTED":
            ended_at = self.next_moment()
            facts = Facts()
            if late_end is not None:
                ended_at = late_end.counts_at
                if late_end.has_acted:
                    facts["ActedAt"] = self.now()
            name = f"ChainedInvoke{change}"
            self.record(
                caller, event(name, caller.operations[id], ended_at, None, facts, **details)
            )

    def overdue_callbacks(self) -> set[str]:
        """Return the ids of the callbacks that have timed out, though nothing has recorded it."""
        now = self.now()
        overdue = set()
        for execution in self.executions:
            for (id, _), due in execution.timers.items():
                operation = execution.operations[id]
                if due <= now and operation["Type"] == "CALLBACK":
                    overdue.add(operation["CallbackDetails"]["CallbackId"])
        return overdue

    def next_awaited_timer(self) -> tuple[int, str, Execution] | None:
        """The wait or retry delay that ends first: when, its id, and where."""
        timers = [(*timer, each) for each in self.executions for timer in each.awaited_timers()]
        return min(timers, key=lambda timer: timer[0], default=None)

    def _apply(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            match entry["EventType"]:
                case "ClockSkipped":
                    self.skipped += entry["Milliseconds"]
                    for execution in self.executions:
                        execution.clock_skew = self.skipped
                case "RunnerAttached" | "RunnerDetached" as name:
                    self.is_attached = name == "RunnerAttached"
                    self.limits = entry.get("Limits", self.limits)
                    if self.is_attached:
                        self.retry_request = None
                case "Fingerprinted":
                    if entry["Anew"]:
                        self.fingerprints = {}
                    self.fingerprints[entry["Key"]] = entry["Parts"]
                case "MessageSent":
                    self.mail.add(entry)
                    self._last_answer = max(self._last_answer, entry.get("SentAt", 0))
                    self.root.queued = self.mail.queued
                case "CancelRequested":
                    self.cancel_requested_at = entry["SentAt"]
                    self._last_answer = max(self._last_answer, entry["SentAt"])
                    self._was_cancelled_after_closing = CLOSING_ID in self.root.operations
                    self.root.has_queued_cancellation = True
                case "SuccessorRequested":
                    self.successor = entry
                    # On Lambda the successor would be running now, whatever became of this one.
                    self.root.timers.pop((self.root.id, "timeout"), None)
                case "HandedOver":
                    self.successor = None
                    self.is_attached = False
                    self.mail.queued.clear()
                case "ExecutionStarted" if "Chain" in entry.get("Local", ()):
                    self._begin_successor(entry)
                case "RetryRequested":
                    self.retry_request = entry
                    self.retry_refusal = None
                case "RetryRefused":
                    self.retry_request = None
                    self.retry_refusal = entry["Reason"]
                case name:
                    if name.startswith(("Callback", "Chained", "Wait")) and "Started" not in name:
                        self._last_answer = max(self._last_answer, entry["EventTimestamp"])
                    if (index := entry.get("Execution", 0)) == len(self.executions):
                        self.executions.append(Execution(index, self.reader))
                        self.executions[index].clock_skew = self.skipped
                    execution = self.executions[index]
                    if index and entry.get("SubType") == Kinds.LATENESS.subtype:
                        self._has_late_callee = True
                    for key in execution.apply(entry):
                        timer = execution.timers[key], next(self._order), index, key
                        heapq.heappush(self._timers, timer)
                    self.mail.apply(entry, execution, self.executions)
                    if name == "ExecutionRetried":
                        self._note_retry()
                    if execution.caller and not execution.depth:
                        self.executions[execution.caller[0]].adopt(execution.caller[1], execution)
