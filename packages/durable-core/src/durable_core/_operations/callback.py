"""A callback is answered from outside, by whoever is given its id."""

from collections.abc import Callable
from typing import Any, TypeVar

from durable_core._basics.calling import accepts_argument, require_callable
from durable_core._basics.delays import Duration, RetryStrategy, whole_seconds
from durable_core._basics.errors import (
    CallbackError,
    CallbackFailedError,
    CallbackHeartbeatError,
    CallbackTimeoutError,
    DurableError,
    ServiceError,
)
from durable_core._basics.failure import Failure
from durable_core._engine.scope import Scope
from durable_core._engine.slot import Slot
from durable_core._history.ids import Kinds
from durable_core._history.records import Record, Request
from durable_core._operations.child import ContextSlot, run_child
from durable_core._operations.edit_facts import watch_for_edits
from durable_core._operations.future import Future
from durable_core._operations.step import StepPlan, step
from durable_core._serde import TEXT, Serde
from durable_core._serde.default import DEFAULT
from durable_core.limits import CALLBACK_SECONDS
from durable_core.service import Status

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Callback(Future[T_co]):
    """A future that a person or another system answers. `ctx.create_callback` returns one.

    Give its `id` to whoever will answer, and then call `result`.

    Attributes:
        id: The id with which the callback is answered.
    """

    def __init__(self, slot: Slot, id: str, serde: Serde[T_co]) -> None:
        super().__init__(slot)
        self.id = id
        self._serde = serde

    def _read(self, slot: Slot, record: Record) -> T_co | None:
        if record.status != Status.SUCCEEDED:
            raise slot.blame(callback_error(record, slot.identity.path))
        if not record.result:
            return None
        return slot.decode_outside(self._serde, record.result, CallbackError)


def callback_options(timeout: Duration | None, heartbeat: Duration | None) -> dict[str, int]:
    """Check a callback's timeouts, and return them as the service's `CallbackOptions`."""
    what = "A callback's timeout"
    options = {}
    if timeout is not None:
        options["TimeoutSeconds"] = whole_seconds(timeout, what, CALLBACK_SECONDS)
    if heartbeat is not None:
        options["HeartbeatTimeoutSeconds"] = whole_seconds(heartbeat, what, CALLBACK_SECONDS)
    return options


def find_call_site(scope: Scope) -> Request | None:
    """Return what a local run knows a callback by. Call this while its creator is on the stack."""
    if not scope.routine.invocation.runner.is_local:
        return None
    from durable_core._history.call_sites import describe_call_site

    return describe_call_site()


def create_callback(
    scope: Scope,
    call_site: Request | None,
    /,
    *,
    name: str | None = None,
    timeout: Duration | None = None,
    heartbeat_timeout: Duration | None = None,
    serde: Serde[Any] | None = None,
) -> Callback[Any]:
    """Do what `Context.create_callback` does, for the code that `find_call_site` has described."""
    options = callback_options(timeout, heartbeat_timeout)
    return _open_callback(scope, name, options, serde or TEXT, call_site)


def _open_callback(
    scope: Scope,
    name: str | None,
    options: dict[str, int],
    serde: Serde[T],
    call_site: Request | None = None,
) -> Callback[T]:
    slot = Slot.reserve(scope, Kinds.CALLBACK, name)
    digest = None
    if call_site is not None:
        digest = watch_for_edits(slot, call_site)
    record = slot.record
    if record:
        # The code has run at least as far as `result()`, which leaves no record to show it.
        scope.routine.has_run_before = True
    else:
        opening = slot.starting(CallbackOptions=options)
        if digest is not None:
            opening.facts["Step"] = digest.fact()
        record = slot.start(opening)
    id = record.details.get("CallbackId")
    if not id:
        message = f"The service gave {slot.identity.path} no callback id."
        raise scope.routine.abort(ServiceError(message, retryable=False))
    slot.hand_over(1)  # So far the code has seen only the callback's id.
    return Callback(slot, id, serde)


def wait_for_callback(
    scope: Scope,
    submit: Callable[..., object],
    name: str | None,
    options: dict[str, int],
    retry: RetryStrategy,
    serde: Serde[T],
) -> T | None:
    """Run a child context that opens a callback, submits its id in a step, and awaits it."""
    require_callable(submit, "wait_for_callback")
    prefix = f"{name} " if name else ""

    def body(child: Scope) -> str | None:
        callback = _open_callback(child, f"{prefix}create callback id", options, TEXT)

        def run_submit() -> None:
            arguments = [callback.id] if accepts_argument(submit) else []
            child.routine.call(None, lambda: submit(*arguments))  # Its result is not stored.

        step(child, StepPlan(run_submit, retry, DEFAULT), f"{prefix}submitter", known_by=submit)
        try:
            return callback.result()
        except CallbackError as error:
            renamed = type(error)(error.failure._replace(path=child.identity.path))
            raise callback.__durable__.slot.blame(renamed) from None

    # The context stores the answer's own text, so `serde` only ever has to read.
    slot = ContextSlot.reserve(scope, Kinds.WAIT_FOR_CALLBACK, name)
    note_step = scope.routine.invocation.runner.note_step
    if note_step is not None:
        note_step(slot.identity, submit)  # The stored digest is that of the submitter.
    text: str | None = run_child(slot, body, DEFAULT, rebuild=DurableError.as_raised)
    if text is None:
        return None
    return slot.decode_outside(serde, text, CallbackError)


def callback_error(record: Record, path: str) -> CallbackError:
    """Return the error for a callback that has ended without succeeding."""
    failure = Failure.from_wire(record.error)._replace(path=path)
    if record.status == Status.FAILED:
        return CallbackFailedError(failure)
    error_class: type[CallbackError]
    if failure.error_type == "Callback.Heartbeat":
        error_class = CallbackHeartbeatError
        default_message = "The callback missed its heartbeat."
    elif record.status == Status.TIMED_OUT:
        error_class = CallbackTimeoutError
        default_message = "The callback timed out."
    else:
        error_class = CallbackError
        default_message = f"The callback ended as {record.status}."
    return error_class(failure._replace(message=failure.message or default_message))
