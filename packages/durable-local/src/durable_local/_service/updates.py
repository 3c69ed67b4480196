"""Turns accepted updates into history events."""

import base64
import uuid
from collections.abc import Container
from typing import Any

from durable_local._service.execution import EVENT_PREFIXES, Execution, event, payload
from durable_local._service.world import World, execution_started


def record_update(world: World, execution: Execution, update: Any, known: Container[str]) -> None:
    """`known` holds the names of the functions that can be invoked."""
    kind, action = update["Type"], update["Action"]
    if kind == "EXECUTION":
        change = "Succeeded" if action == "SUCCEED" else "Failed"
        world.finish(execution, change, update.get("Payload"), update.get("Error"))
    elif action == "START":
        _start(world, execution, update, known)
    else:
        _end(world, execution, update)


def _start(world: World, execution: Execution, update: Any, known: Container[str]) -> None:
    now, kind, id = world.now(), update["Type"], update["Id"]
    label = execution.labels.get(id)
    local = {"Path": label.path, "Name": label.name} if label else None
    if local and label and label.digests:
        local["Digests"] = label.digests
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
        if function := _resolve(details["FunctionName"], known):
            timeout = world.root.starts[world.root.id]["ExecutionTimeout"]
            origin = {"Caller": [execution.index, id], "TenantId": details.get("TenantId")}
            origin |= {"TraceHeader": header} if header else {}
            text = update.get("Payload", "")
            callee = execution_started(id[:12], function, text, timeout, now, **origin)
            details |= {"ExecutedVersion": "$LATEST", "DurableExecutionArn": callee["Local"]["Arn"]}
    world.record(execution, event(f"{EVENT_PREFIXES[kind]}Started", update, now, local, **details))
    if callee:
        world.record(len(world.executions), callee)
    elif kind == "CHAINED_INVOKE":
        message = (
            f"Function not found: {details['FunctionName']}. Give it to the local runner, with "
            "LocalRunner(functions=...) or durable run --function."
        )
        error = payload({"ErrorType": "ResourceNotFoundException", "ErrorMessage": message})
        world.record(execution, event("ChainedInvokeFailed", update, now, Error=error))


def _end(world: World, execution: Execution, update: Any) -> None:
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
    world.record(execution, event(name, update, world.now(), local, **details))


def _resolve(target: str, known: Container[str]) -> str | None:
    """A function may be known by its whole ARN, by name and qualifier, or by name alone."""
    qualified = target.rpartition(":function:")[2]
    names = (target, qualified, qualified.removesuffix(":$LATEST"), qualified.partition(":")[0])
    return next((name for name in names if name in known), None)
