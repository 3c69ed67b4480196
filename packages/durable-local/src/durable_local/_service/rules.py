"""Which updates the service accepts. It is stricter than AWS's emulator, on purpose."""

import json
import re
from typing import Any

from durable_core import ServiceError, limits
from durable_core.extend.hosts import Update, size_in_bytes
from durable_core.service import FINISHED
from durable_local._service.execution import Execution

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
    ("WAIT", "STARTED"): {"CANCEL": "CANCELLED"},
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


def check_batch(execution: Execution, given: list[Update], may_store_more: bool = False) -> None:
    """Raise `Refused` unless all of the updates can be applied, in order."""
    updates = [each.wire for each in given]
    if len(updates) > limits.CALL_UPDATES:
        raise Refused(f"a call may carry {limits.CALL_UPDATES} updates, not {len(updates)}.")
    # An update that is too large for any batch goes alone, or with its own START.
    if len({each["Id"] for each in updates}) > 1 and len(json.dumps(updates)) > limits.CALL_BYTES:
        raise Refused(f"a call may carry {limits.CALL_BYTES:,} bytes.")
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
            _check_quotas(counted, 0 if may_store_more else stored)
        except ValueError as error:
            raise Refused(f"{facts.get('Path', update['Id'])}: {error}.") from None
        staged[update["Id"]] = {**update, "Status": status}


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
    elif (current := find(id)) and any(current.get(key) != update.get(key) for key in _IDENTITY):
        raise ValueError("its type, subtype, name and parent must not change")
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


def _check_quotas(counted: int, stored: int) -> None:
    if counted > limits.OPERATIONS:
        raise ValueError(
            f"an execution may have {limits.OPERATIONS:,} operations, retries included. "
            "Batch items with map_steps(batch_size=...), or split the work with ctx.recurse"
        )
    if stored > limits.STORED_BYTES:
        raise ValueError(
            f"an execution may store {limits.STORED_BYTES // limits.MIB} MiB in all. "
            "Keep the results outside it with Offload(blobs, threshold=0) as their serde"
        )
