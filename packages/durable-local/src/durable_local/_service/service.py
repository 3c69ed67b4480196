"""The local service for one run: its execution, those that it invokes, and their shared clock.

The log is the truth, and everything in memory follows from its entries. Other processes may add to
the same log, so every change is made in `LocalService.transact`, like this:

    lock the log --> apply what others have added --> make the change --> append its entries
                                                            |
                                                  `record` applies each entry
                                                  to memory at once

Entries about an operation go on to their `Execution`. The others, such as `ClockSkipped` or
`MessageSent`, concern the whole run, and are applied here.

The clock is the real time plus all the time that has been skipped. The service has no thread, so
nothing happens by itself: a timer fires when somebody calls `fire_timers`, and handlers are invoked
by `_runner/driver.py`. Times are epoch milliseconds of this clock, except where noted.
"""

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
from durable_local._service.chains import (
    RUN_WIDE_FINGERPRINTS,
    Chain,
    LinkChange,
    digest_of_input,
    first_link_name,
)
from durable_local._service.execution import Entry, Execution, RunStatus, TimerKey, event, payload
from durable_local._service.late_callees import held_until
from durable_local._service.late_ends import LateEnd
from durable_local._service.log import Log
from durable_local._service.mail import Mail

T = TypeVar("T")

ARN_PREFIX = "arn:aws:lambda:us-east-1:123456789012:function:"
DEFAULT_EXECUTION_TIMEOUT = timedelta(days=366)

_CALLBACK_TIMEOUT_ERRORS: dict[str, ErrorObject] = {
    "timeout": {"ErrorType": "Callback.Timeout", "ErrorMessage": "The callback timed out."},
    "heartbeat": {"ErrorType": "Callback.Heartbeat", "ErrorMessage": "Its heartbeats stopped."},
}


def execution_started(
    name: str, function: str, input_text: str, timeout: int, now: int, **local: Any
) -> Entry:
    """Build the first entry of a new execution, with a fresh id.

    `timeout` is in seconds. `local` holds further notes for the service, such as the `Caller`.
    """
    id = str(uuid.uuid4())
    arn = f"{ARN_PREFIX}{function}:$LATEST/durable-execution/{name}/{id}"
    local |= {"Arn": arn, "Function": function}
    about = {"Id": id, "Name": name}
    details = {"Input": payload(input_text), "ExecutionTimeout": timeout}
    return event("ExecutionStarted", about, now, local, None, **details)


class LocalService:
    """The state of one run, read from its log, and the changes that can be made to it.

    Methods that record entries must be called inside `transact`.

    Raises:
        StoreError: The log cannot be read, or is damaged.
    """

    def __init__(self, log: Log) -> None:
        self.log = log
        self.executions: list[Execution] = []
        """The run's own execution, and then the invoked ones in the order in which they began."""
        self.skipped = 0
        """How many milliseconds the clock is ahead of the real time."""
        self.is_attached = False
        """Whether a runner has begun to drive the run, and has not recorded that it stopped."""
        self.limits: str | None = None
        """Either "lifted" or "strict", if `durable run` or `run()` has driven it."""
        self.retry_request: Entry | None = None
        """The request for a retry that no runner has dealt with yet."""
        self.retry_refusal: str | None = None
        """Why a server has refused the last retry that was requested, if it has."""
        self.fingerprints: dict[str, dict[str, str]] = {}
        """The digests of the code and the data with which a job last drove the run."""
        self.reader = Storage(also_read=(log.blobs,) if log.blobs else ())
        """Reads payloads for those who look at the run."""
        self.mail = Mail()
        self.cancel_requested_at: int | None = None
        self.chain: Chain | None = None
        """What is known of the earlier executions, if the run has continued as new."""
        self.successor: Entry | None = None
        """The request for the execution that takes over as soon as this one ends."""
        self._was_cancelled_after_closing = False
        """Whether the request to cancel came after `continue_as_new` had closed the inboxes."""
        self._has_late_callee = False
        """Whether an invoked function has stored a late start. See late_callees.py."""

        self._timers: list[tuple[int, int, int, TimerKey]] = []
        """A heap of (due time, serial number, index of the execution, key).

        A timer that is dropped or moved stays here until `next_timer` finds it at the top.
        """
        self._timer_numbers = itertools.count()
        self._last_answer_at = 0

        # These belong to the transaction that is under way.
        self._lock = threading.RLock()
        self._unsaved: list[Entry] = []
        self._link_change: LinkChange | None = None
        self._is_changing = False
        self._matches_log = True
        """False if memory may hold entries that were never committed, and must be rebuilt."""
        self._store_error: StoreError | None = None
        """The error of a transaction that could not be stored. Later ones raise it again."""
        self.refresh()

    @property
    def root(self) -> Execution:
        """The run's own execution. In a chain, that is the latest one."""
        return self.executions[0]

    @property
    def run_name(self) -> str:
        return self.root.name if self.chain is None else self.chain.run_name

    @property
    def first_function(self) -> str:
        """The function for which the run was started. A successor may be of another."""
        return self.root.function if self.chain is None else self.chain.first_function

    @property
    def link_number(self) -> int:
        """How many times the run has continued as new."""
        return 0 if self.chain is None else self.chain.number

    @property
    def execution_timeout(self) -> int:
        """How many seconds the run's execution may last, and so may each one that it starts."""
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
        """Whether the run, or a function that has outlived it, is still running."""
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
        """Return whether an operation lies in a finished context, in its execution or a caller."""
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
        caller_index, own_invoke_id = part.caller
        caller = self.executions[caller_index]
        map_id = caller.operations[own_invoke_id].get("ParentId")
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
        """Return the time on the run's clock."""
        return int(time.time() * 1000) + self.skipped

    def next_moment(self) -> int:
        """Return a timestamp later than every answer and timer so far, so races have no ties."""
        return max(self.now(), self._last_answer_at + 1)

    def refresh(self) -> None:
        """Apply the entries that other processes have added to the log."""
        with self._lock:
            if not self._is_changing:
                self._catch_up()
                self._matches_log = True

    def transact(self, change: Callable[[], T]) -> T:
        """Call `change`, store all that it records or none of it, and return its result.

        If `change` raises an `Exception`, what it has recorded is stored, and then that is raised.
        So timers that fired ahead of a refused checkpoint still count.

        Ctrl-C can strike between any two lines, so this is no context manager, which it could
        leave half entered. Memory is distrusted from the start of a change until its commit.

        Raises:
            StoreError: The log cannot be written, now or in an earlier transaction.
        """
        results: list[T] = []
        refusals: list[Exception] = []

        def make_change() -> None:
            self._catch_up()
            self._unsaved = []
            self._link_change = None
            try:
                results.append(change())
            except Exception as error:
                refusals.append(error)
            if self._link_change is not None:
                self.log.begin_link(self._link_change, self._unsaved, self.state, self.due)
            elif self._unsaved:
                self.log.append(self._unsaved, self.state, self.due)

        with self._lock:
            if self._store_error:
                raise self._store_error
            try:
                self._is_changing = True
                self.log.atomically(make_change)
                self._matches_log = True
            except StoreError as error:
                self._store_error = error
                raise
            finally:
                self._is_changing = False
        if refusals:
            raise refusals[0]
        return results[0]

    def _catch_up(self) -> None:
        """Apply the log's new entries. The caller sets `_matches_log` once it has succeeded."""
        if not self._matches_log:
            self._forget_state()
        self._matches_log = False
        try:
            self._apply(self.log.news())
            self.root.operations[self.root.id]  # This raises if the log has no start.
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self.log.damaged(error) from error

    def _forget_state(self) -> None:
        """Prepare to read the log again from its start."""
        self.log.rewind()
        self.executions = []
        self.mail = Mail()
        self.cancel_requested_at = None
        self.successor = None
        self._enter_link(None)
        self.skipped = 0
        self.is_attached = False
        self._timers = []

    def record(self, execution: Execution | int | None, *entries: Entry) -> None:
        """Apply entries now, and store them when the transaction ends.

        Args:
            execution: The execution that they are about, or its index, which for a new one is the
                next free index. None stands for the run as a whole.
            *entries: The entries, in order.
        """
        index = execution.index if isinstance(execution, Execution) else execution
        if index:  # An entry with no index belongs to the root.
            for entry in entries:
                entry["Execution"] = index
        self._unsaved += entries
        self._apply(entries)

    def next_timer(self) -> int | None:
        """Return when the next timer of any execution is due, or None if none is set."""
        while self._timers:
            due, _, index, key = self._timers[0]
            if self.executions[index].timers.get(key) == due:
                return due
            heapq.heappop(self._timers)
        return None

    def skip(self, milliseconds: int) -> None:
        """Move the clock forward. This fires no timer."""
        if milliseconds > 0:
            self.record(None, {"EventType": "ClockSkipped", "Milliseconds": milliseconds})

    def clock_entries(self) -> list[Entry]:
        """Return the entries that set a new execution's clock to this run's."""
        if not self.skipped:
            return []
        return [{"EventType": "ClockSkipped", "Milliseconds": self.skipped}]

    def fire_timers(self) -> None:
        """Fire the timers that are due, by due time and then in the order they were set."""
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
                timeout = payload(_CALLBACK_TIMEOUT_ERRORS[kind])
                self.record(execution, event("CallbackTimedOut", operation, due, Error=timeout))

    def deliver_messages(self, checkpointing: Execution | None = None) -> None:
        """Answer each inbox's open callback with the oldest message that is queued for it.

        An execution that is being invoked gets its messages only in the reply to a checkpoint,
        because between two calls it might be ending the inbox's context. `checkpointing` is the
        execution whose call is being answered, if there is one.
        """
        if self.cancel_requested_at is not None:
            # This is imported late, since most runs are never cancelled.
            from durable_local._service.cancelling import answers_to_request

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
        """End a running execution, and with it the invoke that started it.

        Args:
            execution: The execution to end. Nothing happens if it has ended already.
            change: "Succeeded", "Failed", "TimedOut" or "Stopped".
            result: The JSON of its result, if it has succeeded.
            error: Its error otherwise.
            facts: What the SDK knows of the failure.
            late_end: When the end counts for the caller, if that is earlier than now.
        """
        if execution.status != RunStatus.RUNNING:
            return
        if execution.caller and size_in_bytes(result or "") > INVOKE_BYTES:
            message = f"An invoked function may return {INVOKE_BYTES:,} bytes. Return less."
            change = "Failed"
            error = {"ErrorType": "LimitError", "ErrorMessage": message}
        details = _outcome_details(change, result, error)
        operation = execution.operations[execution.id]
        ended = event(f"Execution{change}", operation, self.now(), None, facts, **details)
        self.record(execution, ended)
        self.tell_caller(execution, late_end)
        if execution is not self.root:
            return

        had_messages = self.mail.has_messages  # Starting a successor replaces `self.mail`.
        if self.successor is not None and change != "Stopped":
            self._start_successor(self.successor)
        if had_messages:
            # This is imported late, since most runs get no message.
            from durable_local._service.unreceived import log_unreceived

            log_unreceived(execution)

    def _start_successor(self, request: Entry) -> None:
        """End the link of the execution that has just ended, and begin its successor's."""
        entries = self._first_entries_of(request)
        self.record(None, {"EventType": "HandedOver"})
        self._link_change = LinkChange(
            last_entries=self._unsaved,
            ended_name=self.root.name if self.chain else first_link_name(self.run_name),
            callees_due_at=self.due,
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

    def _switch_to_successor(self, started: Entry) -> None:
        """Replace the ended execution with its successor. Later entries add what is inherited."""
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
        self._timers = [(root.timers[key], next(self._timer_numbers), 0, key) for key in timer_keys]
        self.executions = [root]  # Another thread may look at any time, so it is never empty.

    def _enter_link(self, chain: Chain | None) -> None:
        """Point `reader` at the blobs of this link of the chain, or with None of the first."""
        self.chain = chain
        self.log.enter_link(self.link_number)
        self.reader = Storage(also_read=(self.log.blobs,) if self.log.blobs else ())

    def _note_retry(self) -> None:
        """Forget the steps of a `continue_as_new` that a retry has removed from the history."""
        operations = self.root.operations
        if CLOSING_ID not in operations:
            self._was_cancelled_after_closing = False
        if SUCCESSOR_ID not in operations or operations[SUCCESSOR_ID]["Status"] != "SUCCEEDED":
            self.successor = None

    def tell_caller(self, callee: Execution, late_end: LateEnd | None = None) -> None:
        """End the invoke that started `callee`, if that has ended and its caller still waits."""
        if callee.caller is None or callee.status == RunStatus.RUNNING:
            return
        caller_index, invoke_id = callee.caller
        caller = self.executions[caller_index]
        if caller.status != RunStatus.RUNNING or caller.callees.get(invoke_id) is not callee:
            return
        invoke = caller.operations[invoke_id]
        if invoke["Status"] != "STARTED":
            return

        change = callee.status.title().replace("_", "")  # TIMED_OUT becomes TimedOut.
        error = callee.error
        if change == "TimedOut" and error:
            error = {**error, "ErrorType": "ChainedInvoke.Timeout"}
        details = _outcome_details(change, callee.result, error)

        ended_at = self.next_moment()
        facts = Facts()
        if late_end is not None:
            ended_at = late_end.counts_at
            if late_end.has_acted:
                facts["ActedAt"] = self.now()
        ended = event(f"ChainedInvoke{change}", invoke, ended_at, None, facts, **details)
        self.record(caller, ended)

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
        """Return the due time, the id and the execution of the first wait or retry delay to end."""
        timers = []
        for execution in self.executions:
            for due, id in execution.awaited_timers():
                timers.append((due, id, execution))
        return min(timers, key=lambda timer: timer[0], default=None)

    def _apply(self, entries: Iterable[Entry]) -> None:
        """Bring memory up to date with entries that were read from the log, or just recorded."""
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
                    self._last_answer_at = max(self._last_answer_at, entry.get("SentAt", 0))
                    self.root.queued = self.mail.queued
                case "CancelRequested":
                    self.cancel_requested_at = entry["SentAt"]
                    self._last_answer_at = max(self._last_answer_at, entry["SentAt"])
                    self._was_cancelled_after_closing = CLOSING_ID in self.root.operations
                    self.root.has_queued_cancellation = True
                case "SuccessorRequested":
                    self.successor = entry
                    # On Lambda the successor would be running now, whatever became of this one.
                    self.root.timers.pop((self.root.id, "timeout"), None)
                case "HandedOver":  # The successor inherits what is dropped here.
                    self.successor = None
                    self.is_attached = False
                    self.mail.queued.clear()
                case "ExecutionStarted" if "Chain" in entry.get("Local", ()):
                    self._switch_to_successor(entry)
                case "RetryRequested":
                    self.retry_request = entry
                    self.retry_refusal = None
                case "RetryRefused":
                    self.retry_request = None
                    self.retry_refusal = entry["Reason"]
                case name:
                    # The entry is about one execution. This is inline because every update has one.
                    if name.startswith(("Callback", "Chained", "Wait")) and "Started" not in name:
                        self._last_answer_at = max(self._last_answer_at, entry["EventTimestamp"])
                    index = entry.get("Execution", 0)
                    if index == len(self.executions):
                        self.executions.append(Execution(index, self.reader))
                        self.executions[index].clock_skew = self.skipped
                    execution = self.executions[index]
                    if index and entry.get("SubType") == Kinds.LATENESS.subtype:
                        self._has_late_callee = True
                    for key in execution.apply(entry):
                        timer = execution.timers[key], next(self._timer_numbers), index, key
                        heapq.heappush(self._timers, timer)
                    self.mail.apply(entry, execution, self.executions)
                    if name == "ExecutionRetried":
                        self._note_retry()
                    if execution.caller and not execution.depth:  # It has only just started.
                        caller_index, invoke_id = execution.caller
                        self.executions[caller_index].adopt(invoke_id, execution)


def _outcome_details(change: str, result: str | None, error: ErrorObject | None) -> dict[str, Any]:
    """Return the details of the event that ends an execution or an invoke."""
    if change == "Succeeded":
        return {"Result": payload(result)}
    return {"Error": payload(error)}
