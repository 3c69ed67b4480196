"""Makes checkpoint calls cheaper, by encoding and decoding their bulk with `json` directly.

botocore validates, serializes and parses every field by its model of the API, which takes most of a
full call's CPU time. But updates and operations are plain JSON on both sides already. So we use
botocore's hooks to take them out before it does that work, and to put them back afterwards.
Signing, credentials and retries stay as they are.

This is the only module that relies on names which botocore does not document: those of the events,
and of their arguments. tests/test_lambda_client.py fails if one of them disappears.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from durable_core.service import OperationUpdate

_CHECKPOINT = "lambda.CheckpointDurableExecution"
_GET_STATE = "lambda.GetDurableExecutionState"
_ALLOWED_KEYS = OperationUpdate.__annotations__.keys()
_REQUIRED_KEYS = {"Id", "Type", "Action"}
# The updates wait under this key in botocore's context for the call.
_SET_ASIDE = "durable_updates"

# These times lie in an operation's details, and not at its top level.
_TIMERS = (("StepDetails", "NextAttemptTimestamp"), ("WaitDetails", "ScheduledEndTimestamp"))

_as_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def in_milliseconds(operation: dict[str, Any], convert: Callable[[Any], int]) -> dict[str, Any]:
    """Return a copy of an operation in which `convert` has turned each time into milliseconds."""
    operation = operation.copy()
    for key in ("StartTimestamp", "EndTimestamp"):
        timestamp = operation.get(key)
        if timestamp:
            operation[key] = convert(timestamp)
    for details_key, key in _TIMERS:
        details = operation.get(details_key)
        if details and details.get(key):
            operation[details_key] = details | {key: convert(details[key])}
    return operation


def take_shortcuts(client: Any) -> None:
    """Register the hooks on a boto3 Lambda client."""
    events = client.meta.events
    events.register(f"before-parameter-build.{_CHECKPOINT}", _set_updates_aside)
    events.register_first(f"before-call.{_CHECKPOINT}", _put_updates_back)
    for operation in (_CHECKPOINT, _GET_STATE):
        events.register(f"before-parse.{operation}", _parse_operations)


def _set_updates_aside(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    """Take the updates out of a request. If one looks odd, leave them for botocore to refuse."""
    if all(_REQUIRED_KEYS <= update.keys() <= _ALLOWED_KEYS for update in params["Updates"]):
        context[_SET_ASIDE] = params.pop("Updates")


def _put_updates_back(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    """Add the updates to the body that botocore has serialized, before it is signed."""
    if _SET_ASIDE in context:
        body = json.loads(params["body"]) | {"Updates": context.pop(_SET_ASIDE)}
        params["body"] = _as_json(body).encode()


def _parse_operations(
    response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: object
) -> None:
    """Parse a successful reply, and leave botocore an empty body to parse."""
    if response_dict["status_code"] != 200:
        return
    # A reply of another shape is left as it is, for botocore to parse or to report.
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        reply = json.loads(response_dict["body"])
        page = reply.get("NewExecutionState") or reply
        page["Operations"] = [
            in_milliseconds(operation, _from_seconds) for operation in page["Operations"]
        ]
        customized_response_dict.update(reply)
        response_dict["body"] = b"{}"


def _from_seconds(timestamp: float) -> int:
    return round(float(timestamp) * 1000)
