"""A chained invoke runs another function, or this one again, as an execution of its own."""

import json
from typing import Any, TypeVar

from durable_core._basics.errors import InvokeError
from durable_core._basics.failure import Failure
from durable_core._engine.invocation import LEVEL_KEY
from durable_core._engine.scope import Scope
from durable_core._engine.slot import Slot
from durable_core._history.ids import Kind
from durable_core._serde import Serde
from durable_core._serde.plain import PLAIN
from durable_core.limits import INVOKE_BYTES, NAME_LENGTH
from durable_core.service import Status

T = TypeVar("T")

INVOKE = Kind("CHAINED_INVOKE", "ChainedInvoke", "invoke")


def invoke(
    scope: Scope,
    function: str,
    payload: Any,
    name: str | None,
    tenant_id: str | None,
    payload_serde: Serde[Any],
    result_serde: Serde[T],
) -> T | None:
    options = {"FunctionName": function} | ({} if tenant_id is None else {"TenantId": tenant_id})
    for key, text in options.items():
        if not isinstance(text, str) or not 0 < len(text) <= NAME_LENGTH:
            raise ValueError(f"An invoke's {key} must be 1-{NAME_LENGTH} characters: {text!r}")
    slot = Slot.reserve(scope, INVOKE, name)
    if (record := slot.record) is None:
        text = slot.encode(payload_serde, payload, "payload")
        slot.fit(text, "Send less, or a reference to the data.", INVOKE_BYTES)
        record = slot.start(Payload=text, ChainedInvokeOptions=options)
    slot.await_end(record)
    if record.status == Status.SUCCEEDED:
        return slot.decode(result_serde, record.result) if record.result else None
    failure = Failure.from_wire(record.error)
    message = failure.message or f"{function} ended as {record.status}."
    raise InvokeError(failure._replace(message=message, path=slot.identity.path))


def recurse(
    scope: Scope,
    payload: Any,
    name: str | None,
    function: str | None,
    tenant_id: str | None,
    with_level: bool,
) -> Any:
    invocation = scope.strand.invocation
    payload = json.loads(PLAIN.dumps(payload))
    if with_level:
        if not isinstance(payload, dict):
            raise ValueError("recurse(with_level=True) needs a payload that is a JSON object.")
        payload[LEVEL_KEY] = invocation.recursive_level + 1
    # Compared as text, in which 1 and true differ.
    if json.dumps(payload, sort_keys=True) == json.dumps(invocation.input, sort_keys=True):
        raise ValueError(
            "recurse was given the same payload as this execution's input, so it would never end. "
            "Pass a smaller piece of the work."
        )
    context = invocation.lambda_context
    if tenant_id is None:
        tenant_id = getattr(context, "tenant_id", None) or None
    return invoke(scope, function or _own_name(context), payload, name, tenant_id, PLAIN, PLAIN)


def _own_name(context: object) -> str:
    """This function's qualified name. A durable function cannot be invoked by a bare one."""
    name = getattr(context, "invoked_function_arn", None) or getattr(context, "function_name", None)
    if not name:
        raise ValueError("recurse cannot tell which function this is. Pass function=.")
    version = getattr(context, "function_version", None)
    is_qualified = ":" in name.rpartition(":function:")[2]
    return str(name) if is_qualified or not version else f"{name}:{version}"
