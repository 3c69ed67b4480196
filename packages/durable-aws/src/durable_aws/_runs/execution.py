"""One execution on AWS."""

import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, Self, TypeVar

from durable_aws._runs.callbacks import AwsCallback, find_callback
from durable_aws._runs.history import History, fetch_events
from durable_aws._runs.lambda_api import LambdaApi, NotFound, Rejected
from durable_aws._runs.sending import Sender
from durable_aws._runs.tail import HistoryTail
from durable_core import RunEndedError, RunnerError, RunNotFoundError
from durable_core.extend.clients import (
    STATE_SUBTYPES,
    STOPPED,
    RunOutcome,
    RunStatus,
    Succession,
    check_not_ended,
    continued_as,
    id_envelope,
    is_valid_run_name,
    split_successor_name,
)
from durable_core.extend.hosts import Kinds, latest_state

Summary = dict[str, Any]
"""An execution, as AWS lists it."""

T = TypeVar("T")

# How long a new execution may stay unknown to those who read it, and how often we ask meanwhile.
_APPEAR_SECONDS = 15.0
_APPEAR_PAUSE = 0.3

RUNNING_STATUSES = ("RUNNING", "PAUSING", "PAUSED")
"""AWS's statuses of an execution that has not ended."""
DELETING = "DELETING"


class AwsExecution:
    """An execution. `is_new` says that it may not be visible to readers yet.

    On AWS an execution that has ended stays as it is, so its status and outcome are read once.
    """

    def __init__(
        self,
        api: LambdaApi,
        function_name: str,
        name: str,
        arn: str,
        status: str = "RUNNING",
        is_new: bool = False,
    ) -> None:
        self.api = api
        self.function_name = function_name
        self.name = name
        self.arn = arn
        self.visible_by = time.monotonic()
        """The monotonic time after which "not found" means that the execution does not exist."""
        if is_new:
            self.visible_by += _APPEAR_SECONDS
        self.final_status: RunStatus | None = None
        """How it has ended, if we have seen that."""
        self.is_known_to_be_last = False
        """Whether it has ended without success, and we have looked for a successor in vain."""
        self._final_outcome: RunOutcome | None = None
        self._started_at: datetime | None = None
        self._succession: Succession | None = None
        self._may_be_successor = split_successor_name(name) is not None
        self._note_status(status)

    @classmethod
    def from_summary(cls, api: LambdaApi, function_name: str, summary: Summary) -> Self:
        """Return an execution that AWS has listed."""
        name = summary["DurableExecutionName"]
        execution = cls(api, function_name, name, summary["DurableExecutionArn"], summary["Status"])
        execution._started_at = summary["StartTimestamp"]
        return execution

    @classmethod
    def from_arn(cls, api: LambdaApi, function_name: str, arn: str) -> Self:
        """Return an execution by its ARN, which ends in `/NAME/ID`. Any other serves as a name."""
        name = arn.rpartition("/")[0].rpartition("/")[2]
        return cls(api, function_name, name or arn, arn)

    # Its place in a chain

    def succession(self) -> Succession | None:
        """Return what its input says of its chain, or None if it is no successor."""
        if self._may_be_successor and self._succession is None:
            self.note_input(self.read_input())
        return self._succession

    def note_input(self, text: str) -> None:
        """Learn from its input whether it is a successor."""
        self._succession = Succession.read(text, self.name)
        self._may_be_successor = self._succession is not None

    @property
    def run_name(self) -> str:
        """The name of its chain's first execution, which may be its own."""
        succession = self.succession()
        return self.name if succession is None else succession.first_name

    @property
    def number(self) -> int:
        """Its place in its chain, in which the first execution has the number 0."""
        succession = self.succession()
        return 0 if succession is None else succession.number

    def successor_name(self) -> str | None:
        """Return the name of the execution to which it has handed over, or None."""
        return continued_as(self.outcome().result)

    def started_at(self) -> datetime:
        if self._started_at is None:
            self._started_at = self.describe(with_data=False)["StartTimestamp"]
        return self._started_at

    # Reading

    def when_visible(self, read: Callable[[], T]) -> T:
        """Return what `read` returns, and try it again while a new execution is not found."""
        while True:
            try:
                return read()
            except NotFound as error:
                if time.monotonic() > self.visible_by:
                    message = f"The run {self.name!r} was not found. {error}"
                    raise RunNotFoundError(message) from error
            time.sleep(_APPEAR_PAUSE)

    def status(self) -> RunStatus:
        if self.final_status is not None:
            return self.final_status
        return self._note_status(self.describe(with_data=False)["Status"])

    def outcome(self) -> RunOutcome:
        if self._final_outcome is not None:
            return self._final_outcome
        description = self.describe(with_data=True)
        if self._note_status(description["Status"]) == RunStatus.RUNNING:
            return RunOutcome(None, None)
        outcome = RunOutcome(description.get("Result"), description.get("Error"))
        if not any(outcome):
            self._check_data_is_included(description, "result")
        self._final_outcome = outcome
        return outcome

    def read_input(self) -> str:
        """Return its input, as JSON text."""
        description = self.describe(with_data=True)
        if not description.get("InputPayload"):
            self._check_data_is_included(description, "input")
        return description.get("InputPayload") or "{}"

    def _check_data_is_included(self, description: dict[str, Any], what: str) -> None:
        if description.get("ExecutionDataIncluded") is False:
            raise RunnerError(
                f"AWS left out the {what} of the run {self.name!r}. If the function has a KMS key "
                "of yours, these credentials need kms:Decrypt."
            )

    def await_final_status(self) -> None:
        """Wait until the status shows an end that the history has, since it may lag behind."""
        until_visible(lambda: self.status() != RunStatus.RUNNING)

    def describe(self, with_data: bool) -> dict[str, Any]:
        """Return AWS's description. `with_data` adds the input, and the result or the error."""
        request = {"DurableExecutionArn": self.arn, "IncludeExecutionData": with_data}
        return self.when_visible(lambda: dict(self.api.call("get_durable_execution", **request)))

    def _note_status(self, aws_status: str) -> RunStatus:
        """Return the status that AWS's own stands for, and remember it if it is final."""
        if aws_status in RUNNING_STATUSES:
            return RunStatus.RUNNING
        if aws_status == DELETING:
            raise RunNotFoundError(f"The run {self.name!r} is being deleted.")
        self.final_status = RunStatus(aws_status)
        return self.final_status

    def custom_state(self) -> Any:
        tail = HistoryTail(self.api, self.arn)
        self.when_visible(tail.refresh)
        for event in tail.newest_first():
            is_state = event.get("SubType") in STATE_SUBTYPES
            if is_state and event["EventType"] == "StepSucceeded":
                return latest_state(History([event]).operations.values())
        succession = self.succession()
        return None if succession is None else succession.state

    def read_history(self) -> History:
        """Return its whole history, as it is now."""
        return History(self.when_visible(lambda: fetch_events(self.api, self.arn)))

    # Answering

    def find_callback(self, name: str) -> AwsCallback:
        history = self.read_history()
        if not history.is_running:
            raise self.ended_error()
        return find_callback(self.api, history, name, self._check_running)

    def send(self, inbox: str, sealed: str) -> None:
        succession = self.succession()
        if succession is not None and id_envelope(sealed) in succession.message_ids:
            return
        sender = Sender(self.api, self.arn, inbox, sealed, self.visible_by)
        if not sender.send():
            raise self.ended_error()

    def _check_running(self) -> None:
        status = self.status()
        if status == RunStatus.SUCCEEDED and self.successor_name() is not None:
            raise RunEndedError(
                f"The execution {self.name!r} has handed over to {self.successor_name()!r}, and "
                "its callbacks have ended with it."
            )
        check_not_ended(self.run_name, status)

    def ended_error(self) -> RunEndedError:
        """Return the error for an execution whose history shows that it has ended."""
        self.await_final_status()
        try:
            self._check_running()
        except RunEndedError as error:
            return error
        return RunEndedError(f"The run {self.run_name!r} has already ended.")

    # Stopping

    def stop(self) -> tuple[bool, History]:
        """Stop the execution and its parts. AWS's own stop reaches nothing that it has invoked.

        Returns whether any of them was still running, and the execution's final history.
        """
        was_running = self.status() == RunStatus.RUNNING
        if was_running:
            try:
                self._stop_execution(self.arn)
            except Rejected:
                if self.status() == RunStatus.RUNNING:
                    raise
                was_running = False
        history = until_visible(self._read_final_history) or self.read_history()
        has_stopped_parts = self._stop_parts(history)
        return was_running or has_stopped_parts, history

    def _read_final_history(self) -> History | None:
        history = self.read_history()
        return None if history.is_running else history

    def _stop_parts(self, history: History) -> bool:
        """Stop the open parts of an execution, and theirs. Return whether any was still running."""
        parts = [
            invoke
            for invoke in history.open_operations("CHAINED_INVOKE")
            if invoke.get("SubType") == Kinds.PART.subtype
        ]
        has_stopped_any = False
        for part in parts:
            arn = history.callee_arn(part)
            if not arn:
                continue
            try:
                self._stop_execution(arn)
            except (NotFound, Rejected):  # The part has already ended.
                continue
            has_stopped_any = True

        for part in parts:
            part_history = history.fetch_callee(self.api, part)
            if part_history is not None and self._stop_parts(part_history):
                has_stopped_any = True
        return has_stopped_any

    def _stop_execution(self, arn: str) -> None:
        self.api.call("stop_durable_execution", DurableExecutionArn=arn, Error=STOPPED)


def until_visible(look: Callable[[], T]) -> T:
    """Call `look` until it finds something, for as long as AWS may take to show a change."""
    deadline = time.monotonic() + _APPEAR_SECONDS
    while True:
        found = look()
        if found or time.monotonic() > deadline:
            return found
        time.sleep(_APPEAR_PAUSE)


def list_executions(api: LambdaApi, function_name: str, **filters: Any) -> Iterator[Summary]:
    """Yield a function's executions, newest first."""
    return api.list_all(
        "list_durable_executions_by_function",
        "DurableExecutions",
        FunctionName=function_name,
        **filters,
    )


def find_execution(api: LambdaApi, function_name: str, name: str) -> AwsExecution | None:
    """Return the newest execution with this name, on any version."""
    if not is_valid_run_name(name):
        return None
    for summary in list_executions(api, function_name, DurableExecutionName=name):
        if summary["DurableExecutionName"] == name and summary["Status"] != DELETING:
            return AwsExecution.from_summary(api, function_name, summary)
    return None
