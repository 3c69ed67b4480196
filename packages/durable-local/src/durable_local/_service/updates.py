"""Decides which updates the service accepts, and turns those into entries of the log.

A checkpoint call goes through `check_batch` as a whole, and then each of its updates goes through
`record_update`. So a refused call stores nothing. The rules are stricter than AWS's emulator.
"""

import base64
import json
import re
import uuid
from collections.abc import Container
from typing import Any

from durable_core import ServiceError, limits
from durable_core.extend.hosts import Facts, Update, size_in_bytes
from durable_core.service import FINISHED
from durable_local._service.execution import EVENT_PREFIXES, Execution, event, payload
from durable_local._service.service import LocalService, execution_started


def record_update(
    service: LocalService, execution: Execution, checked: Update, functions: Container[str]
) -> None:
    """Record an update that `check_batch` has accepted. `functions` are those it may invoke."""
    update, facts = checked
    action = update["Action"]
    if update["Type"] == "EXECUTION":
        change = "Succeeded" if action == "SUCCEED" else "Failed"
        service.finish(execution, change, update.get("Payload"), update.get("Error"))
    elif action == "START":
        _record_start(service, execution, update, facts, functions)
    else:
        # The path and the name were stored with the start.
        new_facts: Any = {key: value for key, value in facts.items() if key not in ("Path", "Name")}
        _record_end(service, execution, update, new_facts)


def _record_start(
    service: LocalService,
    execution: Execution,
    update: Any,
    facts: Facts,
    functions: Container[str],
) -> None:
    kind = update["Type"]
    if "Cancelled" in facts:  # These two were meant for the journal alone.
        facts = facts.copy()
        del facts["Cancelled"]
        facts.pop("MayNest", None)
    if kind == "CHAINED_INVOKE":
        _record_invoke(service, execution, update, facts, functions)
        return

    now = service.now()
    details: dict[str, Any] = {}
    if kind == "WAIT":
        seconds = update["WaitOptions"]["WaitSeconds"]
        details = {"Duration": seconds, "ScheduledEndTimestamp": now + 1000 * seconds}
    elif kind == "CALLBACK":
        options = update.get("CallbackOptions", {})
        details = {key.removesuffix("Seconds"): value for key, value in options.items() if value}
        details["CallbackId"] = base64.b64encode(uuid.uuid4().hex.encode()).decode()
    started = event(f"{EVENT_PREFIXES[kind]}Started", update, now, None, facts, **details)
    service.record(execution, started)


def _record_invoke(
    service: LocalService, caller: Execution, update: Any, facts: Facts, functions: Container[str]
) -> None:
    """Start an invoke and the execution that it calls, or fail it if the function is unknown."""
    now = service.now()
    invoke_id = update["Id"]
    details = {**update["ChainedInvokeOptions"], "Input": payload(update.get("Payload"))}
    trace_header = details.pop("XAmznTraceId", caller.trace_header)  # No history shows it.

    def record_started(callee_arn: str | None) -> None:
        if callee_arn is not None:
            details.update(ExecutedVersion="$LATEST", DurableExecutionArn=callee_arn)
        service.record(caller, event("ChainedInvokeStarted", update, now, None, facts, **details))

    retried_part = caller.callees.get(invoke_id)
    if retried_part is not None:  # It goes on from what the retry has kept of its history.
        service.record(retried_part, event("PartRestarted", {}, now, Input=update["Payload"]))
        record_started(retried_part.arn)
        return

    function = resolve_function(details["FunctionName"], functions)
    if not function:
        record_started(None)
        message = function_not_found(details["FunctionName"], service)
        error = payload({"ErrorType": "ResourceNotFoundException", "ErrorMessage": message})
        service.record(caller, event("ChainedInvokeFailed", update, now, Error=error))
        return

    origin = {"Caller": [caller.index, invoke_id], "TenantId": details.get("TenantId")}
    if trace_header:
        origin["TraceHeader"] = trace_header
    # Its successors are named after it, so no other run's callee may have this name.
    name = uuid.uuid4().hex[:16]
    input_text = update.get("Payload", "")
    first = execution_started(name, function, input_text, service.execution_timeout, now, **origin)
    record_started(first["Local"]["Arn"])
    service.record(len(service.executions), first)


def _record_end(service: LocalService, execution: Execution, update: Any, facts: Facts) -> None:
    """Record the end of a context, or of one attempt at a step."""
    kind = update["Type"]
    action = update["Action"]
    details: dict[str, Any]
    if action == "FAIL" or "Error" in update:
        change = "Failed"
        details = {"Error": payload(update.get("Error"))}
    else:  # A RETRY with a payload shows as a success.
        change = "Succeeded"
        details = {"Result": payload(update.get("Payload"))}
    if kind == "STEP":
        attempt = execution.operations[update["Id"]]["StepDetails"]["Attempt"] + 1
        details["RetryDetails"] = {"CurrentAttempt": attempt}
        if action == "RETRY":
            details["RetryDetails"].update(update["StepOptions"])
    name = EVENT_PREFIXES[kind] + change
    local = update.get("ContextOptions")
    service.record(execution, event(name, update, service.now(), local, facts, **details))


def function_not_found(target: str, service: LocalService) -> str:
    """Return the message for a run that names a function which its runner does not have."""
    if service.log.is_served:
        remedy = "Name both functions in the same durable serve command."
    else:
        remedy = (
            "Give it to the local runner, with LocalRunner(functions=...) or "
            "durable run --function."
        )
    return f"Function not found: {target}. {remedy}"


def resolve_function(target: str, known: Container[str]) -> str | None:
    """Return the name under which a function is known, or None if it is unknown.

    It may be known by its whole ARN, by its name and qualifier, or by its name alone.
    """
    qualified = target.split(":function:", 1)[-1]
    names = (target, qualified, qualified.removesuffix(":$LATEST"), qualified.partition(":")[0])
    return next((name for name in names if name in known), None)


_STEP_ENDS = {"SUCCEED": "SUCCEEDED", "FAIL": "FAILED", "RETRY": "PENDING"}
_ENDS = {"SUCCEED": "SUCCEEDED", "FAIL": "FAILED"}
_START = {"START": "STARTED"}

# For an operation's type and status, this gives the allowed actions and the status after each.
# Ending what never started is left out: only the emulator is known to allow it.
NEXT_STATUS: dict[tuple[str, str | None], dict[str, str]] = {
    ("STEP", None): _START,
    ("STEP", "STARTED"): _STEP_ENDS,
    ("STEP", "READY"): _START,
    ("CONTEXT", None): _START,
    ("CONTEXT", "READY"): _START,  # Only a local retry makes a map or a part READY.
    ("CONTEXT", "STARTED"): _ENDS,
    ("WAIT", None): _START,
    ("CALLBACK", None): _START,
    ("CHAINED_INVOKE", None): _START,
    ("CHAINED_INVOKE", "READY"): _START,
    ("EXECUTION", "STARTED"): _ENDS,
}
_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_PATTERNS = {
    "Id": _ID,
    "ParentId": _ID,
    "SubType": re.compile(r"[a-zA-Z0-9_-]{1,32}"),
    "Name": re.compile(r"[ -~]{1,256}"),
}
_PAYLOAD_LIMITS = {"CHAINED_INVOKE": limits.INVOKE_BYTES, "EXECUTION": limits.EXECUTION_BYTES}
_IDENTITY = ("Type", "SubType", "Name", "ParentId")


class Refused(ServiceError):
    """The service has refused a call as invalid, as AWS does with HTTP 400."""

    def __init__(self, message: str) -> None:
        super().__init__(f"The service refused a checkpoint: {message}", retryable=False)


def check_batch(execution: Execution, batch: list[Update], has_quotas: bool = True) -> None:
    """Raise `Refused` unless all of the updates can be applied, in order."""
    updates = [update.wire for update in batch]
    if len(updates) > limits.CALL_UPDATES:
        raise Refused(f"a call may carry {limits.CALL_UPDATES} updates, not {len(updates)}.")
    staged: dict[str, Any] = {}
    counted = execution.counted
    stored = execution.stored_bytes
    for update, facts in batch:
        try:
            _check_shape(update)
            if update["Type"] == "EXECUTION" and update is not updates[-1]:
                raise ValueError("an EXECUTION update must come last")
            status = _check_transition(execution, staged, update)
            if update["Action"] == "START":
                counted += 1
            stored += size_in_bytes(update.get("Payload", ""))
            if has_quotas:
                _check_quotas(counted, stored)
        except ValueError as error:
            raise Refused(f"{facts.get('Path', update['Id'])}: {error}.") from None
        staged[update["Id"]] = {**update, "Status": status}
    # An update that is too large for any batch goes alone, or with its own START.
    if has_quotas and len(staged) > 1 and len(json.dumps(updates)) > limits.CALL_BYTES:
        raise Refused(f"a call may carry {limits.CALL_BYTES:,} bytes.")


def _check_shape(update: Any) -> None:
    """Raise `ValueError` if an update is invalid in itself, whatever the history holds."""
    for key, pattern in _PATTERNS.items():
        if key in update and not pattern.fullmatch(update[key]):
            raise ValueError(f"its {key} must match {pattern.pattern}")
    kind = update["Type"]
    action = update["Action"]
    limit = _PAYLOAD_LIMITS.get(kind, limits.PAYLOAD_BYTES)
    if size_in_bytes(update.get("Payload", "")) > limit:
        raise ValueError(f"its payload is over {limit:,} bytes")
    if "Error" in update and len(json.dumps(update["Error"])) > limits.ERROR_BYTES:
        raise ValueError(f"its error is over {limits.ERROR_BYTES:,} bytes")
    if "Payload" in update and (action == "FAIL" or "Error" in update):
        raise ValueError("a failure takes no payload")
    if "Error" in update and action == "SUCCEED":
        raise ValueError("a success takes no error")
    if action == "RETRY":
        _check_range(update.get("StepOptions", {}).get("NextAttemptDelaySeconds"))
    elif action == "START" and kind == "WAIT":
        _check_range(update.get("WaitOptions", {}).get("WaitSeconds"))
    elif kind == "CALLBACK":
        for seconds in update.get("CallbackOptions", {}).values():
            _check_range(seconds, 0, limits.CALLBACK_SECONDS)
    elif kind == "CHAINED_INVOKE":
        options = update.get("ChainedInvokeOptions", {})
        if not options.get("FunctionName"):
            raise ValueError("it names no function")


def _check_range(seconds: object, minimum: int = 1, maximum: int = limits.DELAY_SECONDS) -> None:
    if type(seconds) is not int or not minimum <= seconds <= maximum:
        raise ValueError(
            f"its duration must be {minimum} to {maximum} whole seconds, not {seconds}"
        )


def _check_transition(execution: Execution, staged: dict[str, Any], update: Any) -> str:
    """Return the status that an update leads to, or raise `ValueError` if it is not allowed.

    `staged` holds the earlier updates of the same call by id, each with the status that it gave.
    """

    def find(id: str) -> Any:
        return staged.get(id) or execution.operations.get(id)

    id = update["Id"]
    kind = update["Type"]
    action = update["Action"]
    if kind == "EXECUTION":
        current: Any = {"Status": "STARTED"}
    else:
        current = find(id)
        if current:
            _check_identity(current, update)
    if id in staged and not (staged[id]["Action"] == "START" and kind in ("STEP", "CONTEXT")):
        raise ValueError("it appears too often in one call")
    status = current["Status"] if current else None
    if action not in NEXT_STATUS.get((kind, status), ()):
        raise ValueError(f"a {kind} that is {status or 'not started'} cannot {action}")
    ancestor = update
    while parent_id := ancestor.get("ParentId"):
        ancestor = find(parent_id)
        if not ancestor or ancestor["Type"] != "CONTEXT":
            raise ValueError("its parent is not a context that was started")
        if ancestor["Status"] in FINISHED:
            raise ValueError("it lies in a context that has finished")
    return NEXT_STATUS[kind, status][action]


def _check_identity(current: Any, update: Any) -> None:
    for key in _IDENTITY:
        if current.get(key) != update.get(key):
            raise ValueError("its type, subtype, name and parent must not change")


def _check_quotas(counted: int, stored: int) -> None:
    if counted > limits.OPERATIONS:
        raise ValueError(
            f"an execution may have {limits.OPERATIONS:,} operations, retries included. "
            "Give map_steps or imap a batch_size, or split the work with ctx.recurse"
        )
    if stored > limits.STORED_BYTES:
        raise ValueError(
            f"an execution may store {limits.STORED_BYTES // limits.MIB} MiB in all. "
            "Keep the results outside it with Offload(blobs, threshold=0) as their serde"
        )
