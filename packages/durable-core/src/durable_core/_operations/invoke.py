"""A chained invoke runs another function, or this one again, as an execution of its own."""

import json
import re
from typing import Any, TypeVar

from durable_core._basics.errors import InvokeError
from durable_core._basics.failure import Failure
from durable_core._engine.cancelling import (
    is_cancelled_failure,
    pass_on_cancellation,
    raise_if_cancelled_before,
)
from durable_core._engine.invocation import LEVEL_KEY, Invocation
from durable_core._engine.scope import Scope
from durable_core._engine.slot import Slot
from durable_core._history.cancel_requests import forwarding_id
from durable_core._history.chains import continued_as
from durable_core._history.ids import Kinds, inner_path
from durable_core._history.late_starts import LateStart
from durable_core._history.records import Outcome, Record, Request, Role, Update, finished_step
from durable_core._operations.edit_facts import watch_for_edits
from durable_core._operations.future import Future
from durable_core._serde import Serde
from durable_core._serde.plain import PLAIN
from durable_core.limits import INVOKE_BYTES, NAME_LENGTH
from durable_core.service import Status

T = TypeVar("T")


_TENANT = r"(?a)[\w.:/=+@ -]+"
_FUNCTION = (
    r"(?a)(arn:(aws[a-zA-Z-]*)?:lambda:)?((?P<region>[a-z]+(-[a-z]+)+-\d):)?((?P<account>\d{12}):)?"
    r"(function:)?[\w.-]+(:(\$LATEST(\.PUBLISHED)?|[\w-]+))?"
)
_EXECUTION = (
    r"arn:[^:]*:lambda:(?P<region>[^:]+):(?P<account>\d+):function:[^:]+:(?P<version>[^/]+)"
)


class InvokeSlot(Slot):
    """The slot of an invoke, which makes the update that starts it and reads how it ended."""

    __slots__ = ()

    def opening(
        self, text: str, options: dict[str, str] | None = None, role: Role | None = None
    ) -> Update:
        """Return the invoke's START. With no `options`, it invokes this function and version."""
        self.fit(text, "Send less, or a reference to the data.", INVOKE_BYTES)
        invocation = self.routine.invocation
        options = options or _options(own_name(invocation), own_tenant(invocation))
        if invocation.trace:
            options = options | {"XAmznTraceId": invocation.trace.header(self.identity.id)}
        return self.starting(role, Payload=text, ChainedInvokeOptions=options)

    def forwarding_cancellation(self) -> list[Update]:
        """Return the updates that have a request to cancel this run go on to the callee too."""
        identity = self.identity._replace(
            kind=Kinds.CANCEL_FORWARDING,
            id=forwarding_id(self.identity.id),
            name=None,
            path=inner_path(self.identity.path, Kinds.CANCEL_FORWARDING.label),
        )
        if self.routine.journal.get(identity.id) is not None:
            return []  # A retry has kept it.
        return finished_step(identity, "null", {"After": {}})

    @staticmethod
    def outcome(record: Record, function: str = "The function") -> Outcome:
        """Return how a finished invoke ended. `function` names the callee in error messages."""
        successor = continued_as(record.result)
        if successor is not None:
            message = (
                f"{function} called continue_as_new, and goes on as the run {successor!r}, for "
                "which an invoke cannot wait. Start such a function with ctx.spawn."
            )
            return Outcome(error={"ErrorType": "ContinuedAsNew", "ErrorMessage": message})
        if record.status == Status.SUCCEEDED:
            return Outcome(record.result)
        message = record.error.get("ErrorMessage") or f"{function} ended as {record.status}."
        return Outcome(error={**record.error, "ErrorMessage": message})


class _Invoked(Future[T]):
    """The future of an invoke."""

    def __init__(
        self, slot: Slot, function: str, serde: Serde[T], late_start: LateStart | None
    ) -> None:
        super().__init__(slot, late_start)
        self._function = function
        self._serde = serde

    def _read(self, slot: Slot, record: Record) -> T | None:
        text, error, _ = InvokeSlot.outcome(record, self._function)
        if error is not None:
            failure = Failure.from_wire(error)._replace(path=slot.identity.path)
            raise slot.blame(InvokeError(failure))
        if not text:
            return None
        return slot.decode_outside(self._serde, text, InvokeError)


def start_invoke(
    scope: Scope,
    function: str,
    payload: Any,
    name: str | None,
    tenant_id: str | None,
    payload_serde: Serde[Any],
    result_serde: Serde[T],
    passes_messages: bool = False,
    may_be_raced: bool = False,
) -> Future[T]:
    """Start an invoke, unless an earlier invocation has, and return its future.

    It `passes_messages` if the callee is this same handler, which can take over unread messages
    and a cancellation. It `may_be_raced` if the future goes to the user's code.
    """
    options = _options(function, tenant_id)
    identity = scope.next_identity(Kinds.INVOKE, name)
    if scope.routine.journal.get(identity.id) is None:
        _check_target(scope.routine.invocation, function, tenant_id)
    if scope.routine.is_cancellable:
        raise_if_cancelled_before(scope, identity)
    slot = InvokeSlot.claim(scope.routine, identity)
    digest = watch_for_edits(slot, Request(function, {"payload": payload, "tenant_id": tenant_id}))
    late_start = None
    if slot.record:
        # The code has run at least as far as `result()`, which leaves no record to show it.
        scope.routine.has_run_before = True
        due_at = slot.record.facts.get("DueAt")
        if due_at is not None:
            late_start = LateStart(due_at, slot.record.operation["StartTimestamp"])
    else:
        opening = slot.opening(slot.encode_outside(payload_serde, payload), options)
        if digest is not None:
            opening.facts["Step"] = digest.fact()
        if passes_messages:
            opening.facts["Recurses"] = _can_vouch_for_messages(scope.routine.invocation)
            opening.facts["Cancelled"] = ()
        if passes_messages and scope.routine.is_cancellable:
            scope.routine.go_live()
            scope.routine.journal.post(*slot.forwarding_cancellation())
        if may_be_raced:
            # No operation is spent on this, unless a wait_any finds that it matters.
            late_start = scope.routine.late_start_since(scope.routine.stands_at)
        if late_start is not None:
            opening.facts["DueAt"] = late_start.as_of
        slot.start(opening)
    slot.hand_over(0)
    return _Invoked(slot, function, result_serde, late_start)


def _can_vouch_for_messages(invocation: Invocation) -> bool:
    """Return whether a callee could tell our messages from forged ones."""
    from durable_core._basics.signing import has_key

    return invocation.runner.is_local or has_key()


def recurse(
    scope: Scope,
    payload: Any,
    name: str | None,
    function: str | None,
    tenant_id: str | None,
    with_level: bool,
) -> Any:
    """Invoke this function again with another payload, and return its result."""
    invocation = scope.routine.invocation
    payload = json.loads(PLAIN.dumps(payload))
    if with_level:
        if not isinstance(payload, dict):
            raise ValueError("recurse(with_level=True) needs a payload that is a JSON object.")
        payload[LEVEL_KEY] = invocation.recursive_level + 1
    # They are compared as text, since in Python 1 equals True.
    if json.dumps(payload, sort_keys=True) == json.dumps(invocation.input, sort_keys=True):
        raise ValueError(
            "recurse was given the same payload as this execution's input, so it would never end. "
            "Pass a smaller piece of the work."
        )
    if tenant_id is None:
        tenant_id = own_tenant(invocation)
    # Another function may not use this SDK, and so could not read messages in its input.
    passes_messages = not function
    function = function or own_name(invocation)
    invoked = start_invoke(scope, function, payload, name, tenant_id, PLAIN, PLAIN, passes_messages)
    if passes_messages and scope.routine.is_cancellable:
        return _result_of_cancellable_callee(invoked)
    return invoked.result()


def _result_of_cancellable_callee(invoked: Future[Any]) -> Any:
    """Wait for a `recurse` to which a cancellation goes on, as for a child context."""
    slot = invoked.__durable__.slot
    routine = slot.routine
    routine.is_cancellable = False  # The callee must wind up before the code around it does.
    try:
        return invoked.result()
    except InvokeError:
        error = slot.reread().error
        if not is_cancelled_failure(error):
            raise
    finally:
        routine.is_cancellable = True
    raise slot.blame(pass_on_cancellation(routine, error))


def own_name(invocation: Invocation) -> str:
    """Return the name of this function with its version, since an alias may move during the run."""
    context = invocation.lambda_context
    name = getattr(context, "invoked_function_arn", None) or getattr(context, "function_name", None)
    if not name:
        raise ValueError("recurse cannot tell which function this is. Pass function=.")
    version = getattr(context, "function_version", None)
    if not version:
        execution = re.match(_EXECUTION, invocation.execution_arn)
        if execution is None:
            return str(name)
        version = execution["version"]
    qualified_name = name.split(":function:", 1)[-1]
    arn_prefix = name.removesuffix(qualified_name)
    bare_name = qualified_name.partition(":")[0]
    return f"{arn_prefix}{bare_name}:{version}"


def own_tenant(invocation: Invocation) -> str | None:
    """Return the tenant for which this execution runs, if Lambda isolates tenants."""
    return getattr(invocation.lambda_context, "tenant_id", None) or None


def _options(function: str, tenant_id: str | None) -> dict[str, str]:
    options = {"FunctionName": function}
    if tenant_id is not None:
        options["TenantId"] = tenant_id
    for key, text in options.items():
        if not isinstance(text, str) or not 0 < len(text) <= NAME_LENGTH:
            raise ValueError(f"An invoke's {key} must be 1-{NAME_LENGTH} characters: {text!r}")
    return options


def _check_target(invocation: Invocation, function: str, tenant_id: str | None) -> None:
    """Raise `ValueError` for a function or a tenant that the service would refuse.

    The service would refuse the whole checkpoint, and so fail the execution.
    """
    if tenant_id is not None and not re.fullmatch(_TENANT, tenant_id):
        raise ValueError(
            f"The tenant id {tenant_id!r} may hold only ASCII letters, digits, spaces and ._:/=+-@"
        )
    if invocation.runner.is_local:
        # Its ARNs are made up, and it names a function after the handler, which may be a lambda.
        function = function.split(":function:", 1)[-1]
        if function.partition(":")[0] == getattr(invocation.lambda_context, "function_name", None):
            return
    target = re.fullmatch(_FUNCTION, function)
    if target is None:
        raise ValueError(
            f"{function!r} is not the name or ARN of a Lambda function. A name holds only ASCII "
            "letters, digits and ._- and may be followed by a colon and a version or an alias."
        )
    execution = re.match(_EXECUTION, invocation.execution_arn)
    if execution and not invocation.runner.is_local:
        for part in ("region", "account"):
            if target[part] not in (None, execution[part]):
                raise ValueError(
                    f"{function} is in another {part}, which ctx.invoke cannot reach. "
                    "Call it with boto3 in a step."
                )
