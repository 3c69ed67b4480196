"""Turns accepted updates into history events."""

import base64
import uuid
from collections.abc import Container
from typing import Any

from durable_core.extend.hosts import Facts, Update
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
        elif function := _resolve(details["FunctionName"], known):
            timeout = service.root.starts[service.root.id]["ExecutionTimeout"]
            origin = {"Caller": [execution.index, id], "TenantId": details.get("TenantId")}
            origin |= {"TraceHeader": header} if header else {}
            text = update.get("Payload", "")
            callee = execution_started(id[:12], function, text, timeout, now, **origin)
            details |= {"ExecutedVersion": "$LATEST", "DurableExecutionArn": callee["Local"]["Arn"]}
    service.record(
        execution, event(f"{EVENT_PREFIXES[kind]}Started", update, now, None, facts, **details)
    )
    if callee:
        service.record(len(service.executions), callee)
    elif kind == "CHAINED_INVOKE" and id not in execution.callees:
        message = (
            f"Function not found: {details['FunctionName']}. Give it to the local runner, with "
            "LocalRunner(functions=...) or durable run --function."
        )
        error = payload({"ErrorType": "ResourceNotFoundException", "ErrorMessage": message})
        service.record(execution, event("ChainedInvokeFailed", update, now, Error=error))


def _end(service: LocalService, execution: Execution, update: Any, facts: Facts) -> None:
    kind, action = update["Type"], update["Action"]
    details: dict[str, Any]
    if action in ("FAIL", "CANCEL") or "Error" in update:
        change = "Cancelled" if action == "CANCEL" else "Failed"
        details = {"Error": payload(update.get("Error"))}
    else:  # a RETRY with a payload shows as a success
        change, details = "Succeeded", {"Result": payload(update.get("Payload"))}
    if kind == "STEP":
        attempt = execution.operations[update["Id"]]["StepDetails"]["Attempt"] + 1
        delay = update["StepOptions"] if action == "RETRY" else {}
        details["RetryDetails"] = {"CurrentAttempt": attempt, **delay}
    name, local = EVENT_PREFIXES[kind] + change, update.get("ContextOptions")
    service.record(execution, event(name, update, service.now(), local, facts, **details))


def _resolve(target: str, known: Container[str]) -> str | None:
    """A function may be known by its whole ARN, by name and qualifier, or by name alone."""
    qualified = target.rpartition(":function:")[2]
    names = (target, qualified, qualified.removesuffix(":$LATEST"), qualified.partition(":")[0])
    return next((name for name in names if name in known), None)
