"""Which updates the service accepts, and their events. It is stricter than AWS's emulator."""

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
    service: LocalService, execution: Execution, given: Update, known: Container[str]
) -> None:
    """`known` holds the names of the functions that can be invoked."""
    update, facts = given
    kind, action = update["Type"], update["Action"]
    if kind == "EXECUTION":
        change = "Succeeded" if action == "SUCCEED" else "Failed"
        service.finish(execution, change, update.get("Payload"), update.get("Error"))
    elif action == "START":
        _start(service, execution, update, facts, known)
    else:
        later: Any = {key: each for key, each in facts.items() if key not in ("Path", "Name")}
        _end(service, execution, update, later)


def _start(
    service: LocalService, execution: Execution, update: Any, facts: Facts, known: Container[str]
) -> None:
    now, kind, id = service.now(), update["Type"], update["Id"]
    details: dict[str, Any] = {}
    callee = None
    if "Cancelled" in facts:  # These two were meant for the journal alone.
        facts = facts.copy()
        del facts["Cancelled"]
        facts.pop("MayNest", None)
    if kind == "WAIT":
        seconds = update["WaitOptions"]["WaitSeconds"]
        details = {"Duration": seconds, "ScheduledEndTimestamp": now + 1000 * seconds}
    elif kind == "CALLBACK":
        options = update.get("CallbackOptions", {})
        details = {key.removesuffix("Seconds"): value for key, value in options.items() if value}
        details["CallbackId"] = base64.b64encode(uuid.uuid4().hex.encode()).decode()
    elif kind == "CHAINED_INVOKE":
        details = {**update["ChainedInvokeOptions"], "Input": payload(update.get("Payload"))}
        header = details.pop("XAmznTraceId", execution.trace_header)  # a history does not show it
        if part := execution.callees.get(id):  # a retry has kept what it had stored
            service.record(part, event("PartRestarted", {}, now, Input=update["Payload"]))
            details |= {"ExecutedVersion": "$LATEST", "DurableExecutionArn": part.arn}
        elif function := resolve_function(details["FunctionName"], known):
            timeout = service.execution_timeout
            origin = {"Caller": [execution.index, id], "TenantId": details.get("TenantId")}
            origin |= {"TraceHeader": header} if header else {}
            text = update.get("Payload", "")
            # Its successors are named after it, so no other run's callee may have this name.
            name = uuid.uuid4().hex[:16]
            callee = execution_started(name, function, text, timeout, now, **origin)
            details |= {"ExecutedVersion": "$LATEST", "DurableExecutionArn": callee["Local"]["Arn"]}
    service.record(
        execution, event(f"{EVENT_PREFIXES[kind]}Started", update, now, None, facts, **details)
    )
    if callee:
        service.record(len(service.executions), callee)
    elif kind == "CHAINED_INVOKE" and id not in execution.callees:
        message = function_not_found(details["FunctionName"], service)
        error = payload({"ErrorType": "ResourceNotFoundException", "ErrorMessage": message})
        service.record(execution, event("ChainedInvokeFailed", update, now, Error=error))


def _end(service: LocalService, execution: Execution, update: Any, facts: Facts) -> None:
    kind, action = update["Type"], update["Action"]
    details: dict[str, Any]
    if action == "FAIL" or "Error" in update:
        change, details = "Failed", {"Error": payload(update.get("Error"))}
    else:  # a RETRY with a payload shows as a success
        change, details = "Succeeded", {"Result": payload(update.get("Payload"))}
    if kind == "STEP":
        attempt = execution.operations[update["Id"]]["StepDetails"]["Attempt"] + 1
        delay = update["StepOptions"] if action == "RETRY" else {}
        details["RetryDetails"] = {"CurrentAttempt": attempt, **delay}
    name, local = EVENT_PREFIXES[kind] + change, update.get("ContextOptions")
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
    """A function may be known by its whole ARN, by name and qualifier, or by name alone."""
    qualified = target.split(":function:", 1)[-1]
    names = (target, qualified, qualified.removesuffix(":$LATEST"), qualified.partition(":")[0])
    return next((name for name in names if name in known), None)


_STEP_ENDS = {"SUCCEED": "SUCCEEDED", "FAIL": "FAILED", "RETRY": "PENDING"}
_ENDS = {"SUCCEED": "SUCCEEDED", "FAIL": "FAILED"}
_START = {"START": "STARTED"}

# Ending what never started is left out: only the emulator is known to allow it.
NEXT_STATUS: dict[tuple[str, str | None], dict[str, str]] = {
    ("STEP", None): _START,
    ("STEP", "STARTED"): _STEP_ENDS,
    ("STEP", "READY"): _START,
    ("CONTEXT", None): _START,
    ("CONTEXT", "READY"): _START,  # only a local retry makes a map or a part READY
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
    """The service's HTTP 400."""

    def __init__(self, message: str) -> None:
        super().__init__(f"The service refused a checkpoint: {message}", retryable=False)


def check_batch(execution: Execution, given: list[Update], has_quotas: bool = True) -> None:
    """Raise `Refused` unless all of the updates can be applied, in order."""
    updates = [each.wire for each in given]
    if len(updates) > limits.CALL_UPDATES:
        raise Refused(f"a call may carry {limits.CALL_UPDATES} updates, not {len(updates)}.")
    staged: dict[str, Any] = {}
    counted, stored = execution.counted, execution.stored_bytes
    for update, facts in given:
        try:
            _check_shape(update)
            if update["Type"] == "EXECUTION" and update is not updates[-1]:
                raise ValueError("an EXECUTION update must come last")
            status = _check_transition(execution, staged, update)
            counted += update["Action"] == "START"
            stored += size_in_bytes(update.get("Payload", ""))
            if has_quotas:
                _check_quotas(counted, stored)
        except ValueError as error:
            raise Refused(f"{facts.get('Path', update['Id'])}: {error}.") from None
        staged[update["Id"]] = {**update, "Status": status}
    # An update that is too large for any batch goes alone, or with its own START.
    if len({each["Id"] for each in updates}) > 1 and len(json.dumps(updates)) > limits.CALL_BYTES:
        raise Refused(f"a call may carry {limits.CALL_BYTES:,} bytes.")


def _check_shape(update: Any) -> None:
    for key, pattern in _PATTERNS.items():
        if key in update and not pattern.fullmatch(update[key]):
            raise ValueError(f"its {key} must match {pattern.pattern}")
    kind, action = update["Type"], update["Action"]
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
    elif kind == "CHAINED_INVOKE" and not update.get("ChainedInvokeOptions", {}).get(
        "FunctionName"
    ):
        raise ValueError("it names no function")


def _check_range(seconds: object, least: int = 1, most: int = limits.DELAY_SECONDS) -> None:
    if type(seconds) is not int or not least <= seconds <= most:
        raise ValueError(f"its duration must be {least} to {most} whole seconds, not {seconds}")


def _check_transition(execution: Execution, staged: dict[str, Any], update: Any) -> str:
    def find(id: str) -> Any:
        return staged.get(id) or execution.operations.get(id)

    id, kind, action = update["Id"], update["Type"], update["Action"]
    if kind == "EXECUTION":
        current: Any = {"Status": "STARTED"}
    else:
        current = find(id)
        if current:
            _check_identity(current, update)
    if id in staged and not (staged[id]["Action"] == "START" and kind in ("STEP", "CONTEXT")):
        raise ValueError("it appears too often in one call")
    status = current and current["Status"]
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
