"""A run, as a test or the command line holds it, over any source of events."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

from durable_core import DurableError, Duration
from durable_core.extend.clients import (
    CANCEL_REQUEST_ID,
    AnswerableCallback,
    check_not_ended,
    id_that_names,
    pick_callbacks,
    seal_message,
)
from durable_core.extend.hosts import Kinds, in_seconds
from durable_core.service import ErrorObject
from durable_local._errors import RunnerError
from durable_local._retry.request import RetryRequest
from durable_local._service.execution import Execution, RunStatus, payload
from durable_local._views.operations import Operation, find_operation, history_of, operations_of


class OpenCallback(AnswerableCallback):
    """A callback that is waiting for an answer. `Run.callback` and `Run.callbacks` give these.

    Answer it with `succeed` or `fail`. For a local run that invokes nothing: the handler sees the
    answer when the run is next resumed or advanced.

    Attributes:
        id: The callback's id, which the handler would pass to whoever is to answer.
        path: The path of its operation.
        name: The name that the handler gave it, or None.
    """

    def __init__(self, execution: Execution, operation_id: str, send: Callable[..., None]) -> None:
        self._send = partial(send, self)
        operation = execution.operations[operation_id]
        self.id: str = operation["CallbackDetails"]["CallbackId"]
        facts = execution.facts_of(id_that_names(operation, execution.operations))
        self.path = facts["Path"]
        self.name = facts.get("Name")
        self.__durable__ = (execution, operation_id)

    def heartbeat(self) -> None:
        """Say that the work goes on, which restarts the callback's heartbeat timeout.

        Raises:
            RunEndedError: The callback is closed, or its execution has ended.
        """
        self._send("CallbackHeartbeat")

    def _send_success(self, text: str | None) -> None:
        self._send("CallbackSucceeded", Result=payload(text))

    def _send_failure(self, error: ErrorObject) -> None:
        self._send("CallbackFailed", Error=payload(error))


def is_given_up(callback: OpenCallback) -> bool:
    """Return whether the code that asked for a callback is known to wait for it no longer."""
    execution, id = callback.__durable__
    if execution.is_abandoned(id):
        return True
    parent = next(execution.ancestors(id), None)
    if parent is None or parent.get("SubType") != Kinds.WAIT_FOR_CALLBACK.subtype:
        return False
    return execution.has_given_up(id, parent["Id"])


def open_in(
    executions: Iterable[Execution], of_inboxes: bool = False
) -> list[tuple[Execution, str]]:
    """Return the execution and the id of each open callback that the program made, oldest first.

    With `of_inboxes`, return those with which inboxes wait for messages instead.
    """
    callbacks = []
    for execution in executions:
        if execution.status != RunStatus.RUNNING:
            continue
        # The list is a copy, since another thread may be adding operations.
        for id, operation in list(execution.operations.items()):
            if operation["Type"] != "CALLBACK" or operation["Status"] != "STARTED":
                continue
            is_of_inbox = operation.get("SubType") == Kinds.MESSAGE.subtype
            if id != CANCEL_REQUEST_ID and is_of_inbox == of_inboxes:
                callbacks.append((operation["StartTimestamp"], execution, id))
    callbacks.sort(key=lambda callback: callback[0])
    return [(execution, id) for _, execution, id in callbacks]


class RunSource(ABC):
    """Where a run's events come from, and what can be done to it there.

    The methods do the work of `Run`'s. A source overrides those that it supports, and the others
    raise `RunnerError`.
    """

    unread_callees = 0
    """How many open invokes the last search for callbacks has passed over."""

    @abstractmethod
    def read(self, path: str | None = None) -> Execution:
        """Return the run's execution as it is now, with the part of a map that holds `path`."""

    def read_with_messages(self) -> Execution:
        """Return the run's execution, with the invoked ones in which messages may wait."""
        return self.read()

    @property
    def arn(self) -> str:
        return self.read().arn

    def state(self) -> str:
        """Return the run's status in lower case or, while it is running, what it is doing."""
        return self.read().status.lower()

    def callbacks(self) -> list[OpenCallback]:
        return []

    def find_callback(self, name: str) -> OpenCallback:
        return pick_callbacks(self.callbacks(), name)[0]

    def resume(self, keep: bool = False) -> None:
        raise self.refusal("be resumed")

    def advance(self, seconds: float) -> None:
        raise self.refusal("advance")

    def retry(self, request: RetryRequest) -> None:
        raise self.refusal("be retried")

    def cancel(self) -> None:
        raise self.refusal("be cancelled")

    def stop(self) -> None:
        raise self.refusal("be stopped")

    def send(self, inbox: str, sealed: str) -> None:
        """Deliver a message from `seal_message`. `inbox` is the name that the history uses."""
        raise RunnerError("A history that was saved in a file takes no messages.")

    def count_calls(self) -> int:
        raise self.refusal("count its checkpoint calls")

    def refusal(self, what: str) -> RunnerError:
        """Return the error for an action that this source does not support."""
        return RunnerError(f"Only a local run that has its handler can {what}.")


def check_running(execution: Execution) -> None:
    """Raise `RunEndedError` if the execution has ended."""
    check_not_ended(execution.run_name, execution.status)


class Run:
    """A run of a durable handler, which you can look at, answer and continue.

    `LocalRunner` and `CloudRunner` give these. The attributes are always current, even if another
    process adds to the run. After `continue_as_new` they are those of its last execution.

    Attributes:
        name: The run's name.
    """

    def __init__(self, name: str, source: RunSource) -> None:
        self.name = name
        self._source = self.__durable__ = source

    def resume(self, *, keep: bool = False) -> Self:
        """Continue the run until it ends, or waits only for callbacks and timeouts.

        A local run skips its waits and retry delays. On AWS they take their time.

        Args:
            keep: Accept the stored steps as the right ones, even if unnamed ones have been edited.

        Returns:
            This run.

        Raises:
            RunnerError: An unnamed step that succeeded has been edited, another runner is driving
                the run, or it has reached `max_invocations`.
        """
        self._source.resume(bool(keep))
        return self

    def advance(self, duration: Duration) -> Self:
        """Move a local run's clock forward. The timers that fall due fire in order, timeouts too.

        Args:
            duration: How far to move it, in seconds or as a `timedelta`.

        Returns:
            This run.

        Raises:
            RunnerError: The run is not local, or cannot be resumed.
        """
        self._source.advance(in_seconds(duration))
        return self

    def retry(
        self,
        path: str | None = None,
        *,
        repeat: bool = False,
        failed: bool = False,
        keep: bool = False,
    ) -> Self:
        """Continue a local run that has ended, with your current code.

        What made it fail runs again, and then the run is resumed.

        Args:
            path: Start from this operation instead. It, and all that may have seen its outcome,
                run again. This is the only way to repeat undo steps and at-most-once steps.
            repeat: Allow steps that succeeded to run again, under new idempotency keys.
            failed: Also run again the items, nodes and steps whose failure the handler tolerated.
                With a `path`, only those below it run again, and what succeeded there is kept.
            keep: Accept the stored steps as the right ones, even if unnamed ones have been edited.

        Returns:
            This run.

        Raises:
            RunnerError: The retry is refused, and nothing has changed. For example, a step that
                succeeded may have seen the failure, and the message names that step.
            TypeError: `path` is not text.
        """
        if path is not None and not isinstance(path, str):
            raise TypeError(f"path must be text, such as 'count[17]', not {path!r}.")
        self._source.retry(RetryRequest(path, bool(repeat), bool(failed), bool(keep)))
        return self

    def cancel(self) -> None:
        """Ask the run to undo its work and end. A local run does so when it is next resumed.

        A running step is stored. Then `Cancelled` is raised in the handler, and its undo steps run.
        Asking again does nothing.

        Raises:
            RunEndedError: The run has ended.
            RunnerError: Its handler is not `@durable(cancellable=True)`.
        """
        self._source.cancel()

    def stop(self) -> None:
        """End the run at once, with the status `STOPPED`. No undo step runs.

        A runner that is driving it finds out at its next checkpoint.

        Raises:
            RunEndedError: The run has ended already.
        """
        self._source.stop()

    def send(self, name: str, text: str, *, id: str | None = None) -> None:
        """Send a message to an inbox, and return once it is accepted.

        A local run receives it when it is next resumed.

        Args:
            name: The name of the inbox, which need not be open yet.
            text: The message.
            id: If this is given, a second message to this inbox with the same id is dropped.

        Raises:
            RunEndedError: The run has ended.
        """
        message = seal_message(name, text, id)
        self._source.send(message.inbox, message.text)

    def callback(self, name: str) -> OpenCallback:
        """Return an open callback. If several match, it is one that is awaited, or the oldest.

        Args:
            name: The callback's name, path or id.

        Raises:
            LookupError: No open callback matches.
        """
        return self._source.find_callback(name)

    @property
    def callbacks(self) -> list[OpenCallback]:
        """The open callbacks, oldest first."""
        return self._source.callbacks()

    @property
    def arn(self) -> str:
        """The ARN of the run's execution. A local one is made up."""
        return self._source.arn

    @property
    def status(self) -> RunStatus:
        """`RUNNING`, or the status with which the run has ended."""
        return self._source.read().status

    @property
    def result(self) -> Any:
        """The handler's result, decoded from plain JSON, or None unless the run has succeeded."""
        execution = self._source.read()
        if execution.successor_name is not None:  # It is an earlier execution of a chain.
            return None
        return json.loads(execution.result or "null")

    @property
    def error(self) -> DurableError | None:
        """The error with which the run has ended, or None."""
        error = self._source.read().error
        return DurableError.as_raised(error) if error else None

    @property
    def state(self) -> Any:
        """The latest value that the handler has passed to `ctx.set_state`, or None."""
        return self._source.read().custom_state

    @property
    def invocations(self) -> int:
        """How many times the execution's handler has been invoked."""
        return self._source.read().invocations

    @property
    def checkpoint_calls(self) -> int:
        """How many calls this runner has served, as `Faults` numbers them."""
        return self._source.count_calls()

    @property
    def operations(self) -> list[Operation]:
        """The run's operations, in the order in which they started."""
        return operations_of(self._source.read())

    def operation(self, path: str) -> Operation:
        """Return the first operation with this path or, if there is none, with this name.

        Args:
            path: A path, such as `count[17]/parse`, or a name.

        Raises:
            LookupError: There is no such operation.
        """
        return find_operation(self._source.read(path), path)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The events, as boto3's `get_durable_execution_history` gives them."""
        return history_of(self._source.read())

    def tree(self) -> str:
        """Return the operations as text, drawn as `durable show` draws them."""
        from durable_local._views.tree import tree_text  # It needs rich, which is slow to import.

        return tree_text(self.name, self._source.read_with_messages())

    def __repr__(self) -> str:
        if self.error:
            return f"<Run {self.name!r} {self.status}: {self.error}>"
        return f"<Run {self.name!r} {self.status}>"
