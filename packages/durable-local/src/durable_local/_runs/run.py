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
    """Answering a local one invokes nothing until its run is resumed or advanced."""

    def __init__(self, execution: Execution, operation_id: str, send: Callable[..., None]) -> None:
        self._send = partial(send, self)
        operation = execution.operations[operation_id]
        self.id: str = operation["CallbackDetails"]["CallbackId"]
        facts = execution.facts_of(id_that_names(operation, execution.operations))
        self.path, self.name = facts["Path"], facts.get("Name")
        self.__durable__ = (execution, operation_id)

    def heartbeat(self) -> None:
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
    """The open callbacks that are the program's own, or else those that wait for messages."""
    found = [
        (operation["StartTimestamp"], execution, id)
        for execution in executions
        if execution.status == RunStatus.RUNNING
        for id, operation in list(execution.operations.items())
        if operation["Type"] == "CALLBACK" and operation["Status"] == "STARTED"
        if id != CANCEL_REQUEST_ID
        if (operation.get("SubType") == Kinds.MESSAGE.subtype) == of_inboxes
    ]
    return [each[1:] for each in sorted(found, key=lambda each: each[0])]


class RunSource(ABC):
    """Where a run's events come from, and what can be done to it there."""

    unread_callees = 0
    """How many open invokes the last search for callbacks has passed over."""

    @abstractmethod
    def read(self, path: str | None = None) -> Execution:
        """As it is now, with the part that holds `path`."""

    def read_with_messages(self) -> Execution:
        """The same as `read`, but with the invoked executions in which messages may wait."""
        return self.read()

    @property
    def arn(self) -> str:
        return self.read().arn

    def state(self) -> str:
        """Its status or, while that is RUNNING, what it is doing."""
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
        """`inbox` is its name on the wire."""
        raise RunnerError("A history that was saved in a file takes no messages.")

    def count_calls(self) -> int:
        raise self.refusal("count its checkpoint calls")

    def refusal(self, what: str) -> RunnerError:
        return RunnerError(f"Only a local run that has its handler can {what}.")


def check_running(execution: Execution) -> None:
    check_not_ended(execution.run_name, execution.status)


class Run:
    """A run. Its attributes are always current, also if another process adds to it.

    After `continue_as_new` they are those of the run's last execution.
    """

    def __init__(self, name: str, source: RunSource) -> None:
        self.name = name
        self._source = self.__durable__ = source

    def resume(self, *, keep: bool = False) -> Self:
        """Go on until it ends or only callbacks are left. Only AWS does not skip waits.

        If an unnamed step that succeeded has been edited since, this raises `RunnerError` and names
        it, unless `keep` says that the stored steps are still the right ones.
        """
        self._source.resume(bool(keep))
        return self

    def advance(self, duration: Duration) -> Self:
        """Move the clock. Every timer that falls due fires in order, timeouts included."""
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
        """Take a run that has ended on, with today's code, and resume it.

        What made it fail runs again. If a step that succeeded may have seen that failure, this
        raises `RunnerError`, names the step and changes nothing.

        Args:
            path: Start from this operation instead. It, and all that may have seen its outcome,
                run again. Undo steps and at-most-once steps are repeated only so.
            repeat: Allow steps that succeeded to run again, under new idempotency keys.
            failed: Also run again the items, nodes and steps whose failure the handler put up
                with. With a `path`, only those below it, and what succeeded there is kept.
            keep: Take the stored steps for the right ones, even if unnamed ones have been edited.
        """
        if path is not None and not isinstance(path, str):
            raise TypeError(f"path must be text, such as 'count[17]', not {path!r}.")
        self._source.retry(RetryRequest(path, bool(repeat), bool(failed), bool(keep)))
        return self

    def cancel(self) -> None:
        """Ask the run to wind up. A local run does so when it is next resumed.

        A running step is stored. Then `Cancelled` is raised in the handler, and its undo steps run.
        This raises `RunEndedError` if the run has ended, and `RunnerError` if its handler is not
        `@durable(cancellable=True)`. Asking again does nothing.
        """
        self._source.cancel()

    def stop(self) -> None:
        """End it as STOPPED. A runner that is at work on it finds out at its next checkpoint."""
        self._source.stop()

    def send(self, name: str, text: str, *, id: str | None = None) -> None:
        """Send a message to the inbox of that name, which need not be open yet.

        It returns once the message is accepted, and raises `RunEndedError` if the run has ended.
        A local run receives it when it is next resumed. A second message to this inbox with the
        same `id` is dropped.
        """
        message = seal_message(name, text, id)
        self._source.send(message.inbox, message.text)

    def callback(self, name: str) -> OpenCallback:
        """The open callback with that name, path or id: one that is awaited, or else the oldest."""
        return self._source.find_callback(name)

    @property
    def callbacks(self) -> list[OpenCallback]:
        """The open callbacks, oldest first."""
        return self._source.callbacks()

    @property
    def arn(self) -> str:
        return self._source.arn

    @property
    def status(self) -> RunStatus:
        return self._source.read().status

    @property
    def result(self) -> Any:
        """The handler's result as its caller would get it: decoded from plain JSON."""
        execution = self._source.read()
        if execution.successor_name is not None:  # It is an earlier execution of a chain.
            return None
        return json.loads(execution.result or "null")

    @property
    def error(self) -> DurableError | None:
        error = self._source.read().error
        return DurableError.as_raised(error) if error else None

    @property
    def state(self) -> Any:
        """The latest value that the handler has passed to `ctx.set_state`, or None."""
        return self._source.read().custom_state

    @property
    def invocations(self) -> int:
        return self._source.read().invocations

    @property
    def checkpoint_calls(self) -> int:
        """How many calls this runner has served, as `Faults` numbers them."""
        return self._source.count_calls()

    @property
    def operations(self) -> list[Operation]:
        """All of them, in the order in which they started."""
        return operations_of(self._source.read())

    def operation(self, path: str) -> Operation:
        """The first operation with that path, such as `count[17]/parse`, or that name."""
        return find_operation(self._source.read(path), path)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The events, as boto3's `get_durable_execution_history` gives them."""
        return history_of(self._source.read())

    def tree(self) -> str:
        """The operations, drawn as `durable show` draws them."""
        from durable_local._views.tree import tree_text  # rich is slow to import

        return tree_text(self.name, self._source.read_with_messages())

    def __repr__(self) -> str:
        return f"<Run {self.name!r} {self.status}" + (f": {self.error}>" if self.error else ">")
