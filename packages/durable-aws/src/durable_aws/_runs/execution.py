"""One execution on AWS: its status, its outcome, its history and its place in a chain."""

import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, Self, TypeVar

from durable_aws._runs.callbacks import AwsCallback, find_callback
from durable_aws._runs.history import History, fetch_events
from durable_aws._runs.lambda_api import LambdaApi, NotFound
from durable_aws._runs.sending import Sender
from durable_aws._runs.tail import HistoryTail
from durable_core import RunEndedError, RunnerError, RunNotFoundError
from durable_core.extend.clients import (
    STATE_SUBTYPES,
    RunOutcome,
    RunStatus,
    Succession,
    check_not_ended,
    continued_as,
    id_envelope,
    split_successor_name,
)
from durable_core.extend.hosts import latest_state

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
    """One execution on AWS. `is_new` says that it may not be visible to readers yet.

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
        """The status with which it has ended, or None if we have not seen it end."""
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
        without_id, _, _ = arn.rpartition("/")
        _, _, name = without_id.rpartition("/")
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
        if succession is None:
            return self.name
        return succession.first_name

    @property
    def number(self) -> int:
        """Its place in its chain, in which the first execution has the number 0."""
        succession = self.succession()
        if succession is None:
            return 0
        return succession.number

    def successor_name(self) -> str | None:
        """Return the name of the successor that its `continue_as_new` has started, or None."""
        return continued_as(self.outcome().result)

    def started_at(self) -> datetime:
        """Return the time at which AWS started the execution."""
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
        """Return the execution's status. A paused execution counts as running."""
        if self.final_status is not None:
            return self.final_status
        return self._note_status(self.describe(with_data=False)["Status"])

    def outcome(self) -> RunOutcome:
        """Return the execution's result and error. Both are None while it is running."""
        if self._final_outcome is not None:
            return self._final_outcome
        description = self.describe(with_data=True)
        if self._note_status(description["Status"]) == RunStatus.RUNNING:
            return RunOutcome(None, None)
        outcome = RunOutcome(description.get("Result"), description.get("Error"))
        if not outcome.result and not outcome.error:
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
        """Return the state that the execution has set last, or else the one that it inherited."""
        tail = HistoryTail(self.api, self.arn)
        self.when_visible(tail.refresh)
        for event in tail.newest_first():
            is_state = event.get("SubType") in STATE_SUBTYPES
            if is_state and event["EventType"] == "StepSucceeded":
                return latest_state(History([event]).operations.values())
        succession = self.succession()
        if succession is None:
            return None
        return succession.state

    def read_history(self) -> History:
        """Return its whole history, as it is now."""
        return History(self.when_visible(lambda: fetch_events(self.api, self.arn)))

    # Answering

    def find_callback(self, name: str) -> AwsCallback:
        """Return the one open callback with this name, path or id.

        Raises `LookupError` unless there is exactly one, and `RunEndedError` after the execution's
        end.
        """
        history = self.read_history()
        if not history.is_running:
            raise self.ended_error()
        return find_callback(self.api, history, name, self._check_running)

    def send(self, inbox: str, sealed: str) -> None:
        """Deliver a message to an inbox. Raise `RunEndedError` if the execution ends without it."""
        succession = self.succession()
        if succession is not None and id_envelope(sealed) in succession.message_ids:
            return  # An earlier execution of the run has accepted a message with this id.
        sender = Sender(self.api, self.arn, inbox, sealed, self.visible_by)
        if not sender.send():
            raise self.ended_error()

    def _check_running(self) -> None:
        """Raise `RunEndedError` if the execution has ended."""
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


def until_visible(look: Callable[[], T]) -> T:
    """Call `look` until it finds something, for as long as AWS may take to show a change."""
    deadline = time.monotonic() + _APPEAR_SECONDS
    while True:
        result = look()
        if result or time.monotonic() > deadline:
            return result
        time.sleep(_APPEAR_PAUSE)
