"""A run on AWS. Each look at it reads its history again, until it has ended."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from durable_aws.extend.runs import AwsExecution, AwsRun, answer_callback, choose_callback
from durable_core import RunNotFoundError
from durable_core.extend.clients import SUCCESSOR_ID
from durable_core.extend.hosts import Kinds
from durable_local._cloud import history
from durable_local._errors import RunnerError
from durable_local._retry.request import RetryRequest
from durable_local._runs.run import OpenCallback, RunSource, open_in
from durable_local._service.execution import Execution, RunStatus
from durable_local._service.unreceived import log_unreceived
from durable_local._views.operations import holds_item

# The pauses between two reads of a history grow like this, in seconds.
_FIRST_PAUSE = 0.1
_PAUSE_GROWTH = 1.3
_MAX_PAUSE_WHEN_FOLLOWING = 5.0

# How long the service may take to invoke a function again.
_SETTLE_SECONDS = 3.0

# Reading a callee costs a call. A glance is a quick look at a run, which reads only this many.
_MAX_CALLEES_IN_A_GLANCE = 10


class CloudSource(RunSource):
    """The source of a `Run` on AWS.

    It shows the run's last execution, or else the one that is given as `shows_only`. Messages,
    cancellations and stops always go to the last.
    """

    def __init__(self, run: AwsRun, shows_only: AwsExecution | None = None) -> None:
        self._run = run
        self._shows_only = shows_only
        self._api = run.execution.api
        self._answered_callback_ids: set[str] = set()
        self._is_glance = False
        self._snapshot: Execution | None = None

    # Reading

    @property
    def arn(self) -> str:
        return (self._shows_only or self._run.execution).arn

    def read(self, path: str | None = None) -> Execution:
        execution = self._current()
        if not path:
            return execution
        # A map may have many parts, so only the one that holds the path is read.
        for operation_id in execution.operations:
            if holds_item(execution, operation_id, path):
                part = history.fetch_callee(self._api, execution, operation_id)
                if part is not None:
                    execution.adopt(operation_id, part)
        return execution

    def state(self) -> str:
        execution = self._current()
        if execution.status != RunStatus.RUNNING:
            return execution.status.lower()
        if history.is_paused(execution):
            return "paused"
        if history.is_suspended(execution):
            return "waiting"
        return "running"

    def take_snapshot(self, is_glance: bool) -> None:
        """Read the history once, for a command that looks at the run several times.

        A glance also limits how many callees are searched for callbacks.
        """
        self._is_glance = is_glance
        self._snapshot = self._current()

    def _current(self) -> Execution:
        """Return the snapshot if there is one, or else read the execution."""
        if self._snapshot is not None:
            return self._snapshot
        if self._shows_only is None:
            execution = self._fetch_last()
        else:
            execution = self._fetch(self._shows_only)
        if execution.status != RunStatus.RUNNING:
            self._snapshot = execution
        return execution

    def _fetch(self, link: AwsExecution) -> Execution:
        return link.when_visible(lambda: history.fetch_execution(self._api, link.arn))

    def _fetch_last(self) -> Execution:
        """Read the run's last execution. A run with only one execution costs no further call."""
        while True:
            link = self._run.execution
            try:
                execution = self._fetch(link)
            except RunNotFoundError:  # AWS may have deleted it since its successor began.
                if self._run.last_execution() is link:
                    raise
                continue
            if execution.status == RunStatus.RUNNING or SUCCESSOR_ID not in execution.operations:
                return execution
            link.await_final_status()
            if self._run.last_execution() is link:
                return execution

    def _with_callees(self, root: Execution) -> Iterator[Execution]:
        """Yield `root`, and then each callee below it that may have a callback, nearest first."""
        self.unread_callees = 0
        executions = [root]
        for execution in executions:  # The list grows as we go.
            yield execution
            if execution.status != RunStatus.RUNNING:
                continue
            for invoke_id in history.open_invokes(execution):
                if history.runs_only_steps(execution, invoke_id):
                    continue
                if self._is_glance and len(executions) > _MAX_CALLEES_IN_A_GLANCE:
                    self.unread_callees += 1
                    continue
                callee = history.fetch_callee(self._api, execution, invoke_id)
                if callee is not None:
                    executions.append(callee)

    # Following

    def resume(self, keep: bool = False) -> None:
        self.follow(lambda execution: None)

    def follow(self, report: Callable[[Execution], None]) -> None:
        """Report each reading of the run, until it ends, is paused, or awaits only callbacks."""
        pause = _FIRST_PAUSE
        event_count = 0
        changed_at = time.monotonic()
        while True:
            execution = self._current()
            report(execution)
            if execution.status != RunStatus.RUNNING or history.is_paused(execution):
                return
            if len(execution.events) != event_count:
                event_count = len(execution.events)
                changed_at = time.monotonic()
            has_settled = time.monotonic() - changed_at > _SETTLE_SECONDS
            if self._awaits_only_callbacks(execution, has_settled):
                return
            time.sleep(pause)
            pause = min(_PAUSE_GROWTH * pause, _MAX_PAUSE_WHEN_FOLLOWING)

    def _awaits_only_callbacks(self, execution: Execution, has_settled: bool) -> bool:
        """Return whether an execution and its callees will do nothing until someone answers.

        `has_settled` says that the service has had time to invoke again, if it was going to.
        """
        if execution.status != RunStatus.RUNNING or not history.is_suspended(execution):
            return False
        if any(execution.awaited_timers()):
            return False
        if history.may_be_invoked_again(execution) and not has_settled:
            return False

        open_operations = open_in([execution]) + open_in([execution], of_inboxes=True)
        callbacks = self._as_callbacks(open_operations)
        # If one that we have answered still looks open, the history is behind.
        if any(callback.id in self._answered_callback_ids for callback in callbacks):
            return False

        invoke_ids = [
            invoke_id
            for invoke_id in history.open_invokes(execution)
            if not execution.is_abandoned(invoke_id)
        ]
        if any(history.runs_only_steps(execution, invoke_id) for invoke_id in invoke_ids):
            return False
        for invoke_id in invoke_ids:
            callee = history.fetch_callee(self._api, execution, invoke_id)
            if callee is None or not self._awaits_only_callbacks(callee, has_settled):
                return False
        return bool(callbacks or invoke_ids)

    # Cancelling and stopping

    def cancel(self) -> None:
        self._snapshot = None
        self._run.cancel()

    def stop(self) -> None:
        was_running = self.read().status == RunStatus.RUNNING
        self._run.stop()
        self._snapshot = None
        if was_running:
            # No invocation follows that could report them.
            log_unreceived(self._fetch(self._run.execution))

    # Callbacks

    def callbacks(self) -> list[OpenCallback]:
        return self._as_callbacks(self._find_open_callbacks())

    def find_callback(self, name: str) -> OpenCallback:
        awaited = []
        abandoned = []
        for execution, operation_id in self._find_open_callbacks():
            callback = OpenCallback(execution, operation_id, self._answer)
            if execution.is_abandoned(operation_id):
                abandoned.append(callback)
            else:
                awaited.append(callback)
        return choose_callback(awaited, abandoned, name)

    def _find_open_callbacks(self) -> list[tuple[Execution, str]]:
        """Return each open callback of the run and its callees, as its execution and its id."""
        return open_in(self._with_callees(self._current()))

    def _as_callbacks(self, operations: list[tuple[Execution, str]]) -> list[OpenCallback]:
        return [
            OpenCallback(execution, operation_id, self._answer)
            for execution, operation_id in operations
        ]

    def _answer(self, callback: OpenCallback, event_type: str, **details: Any) -> None:
        """Tell AWS what `OpenCallback` has described as an event of the history."""
        if event_type == "CallbackHeartbeat":
            answer_callback(self._api, callback, "heartbeat")
            return

        if event_type == "CallbackSucceeded":
            answer_callback(self._api, callback, "success", result=details["Result"].get("Payload"))
        else:
            answer_callback(self._api, callback, "failure", error=details["Error"]["Payload"])
        self._answered_callback_ids.add(callback.id)

    # Messages

    def send(self, inbox: str, sealed: str) -> None:
        """Return once an inbox has accepted the message. Raise `RunnerError` if none does."""
        self._snapshot = None
        self._run.send(inbox, sealed)

    def read_with_messages(self) -> Execution:
        """Read the run together with the invoked executions in which messages may wait.

        Each costs a call, so only a few callees are read of executions that have no inbox.
        """
        root = self.read()
        executions = [root]
        for execution in executions:  # The list grows as we go.
            has_inbox = history.has_inbox(execution)
            for operation_id, operation in execution.operations.items():
                if operation.get("SubType") != Kinds.INVOKE.subtype:
                    continue
                if not has_inbox and len(executions) > _MAX_CALLEES_IN_A_GLANCE:
                    break
                callee = history.fetch_callee(self._api, execution, operation_id)
                if callee is not None:
                    execution.adopt(operation_id, callee)
                    executions.append(callee)
        return root

    # What only a local run can do

    def advance(self, seconds: float) -> NoReturn:
        raise RunnerError("AWS's clock cannot be moved. Only a local run can advance.")

    def retry(self, request: RetryRequest) -> NoReturn:
        raise RunnerError("AWS cannot retry an execution that has ended. Start a new one.")

    def count_calls(self) -> NoReturn:
        raise RunnerError("AWS does not count an execution's checkpoint calls.")
