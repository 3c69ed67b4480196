"""The checkpoint service, over boto3."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from durable_aws._boto import make_client, service_error
from durable_core import ServiceError
from durable_core.service import CheckpointReply, OperationUpdate, Page

_PAGE_SIZE = 1000  # the most that the service allows; its default is 100
_TIMERS = ("StepDetails", "NextAttemptTimestamp"), ("WaitDetails", "ScheduledEndTimestamp")


class LambdaClient:
    """A `ServiceClient` over a boto3 Lambda client, which is made at the first call if not given.

    It adds no retries to boto3's, which resend the same ClientToken and so are safe.
    """

    def __init__(self, client: Any = None) -> None:
        self._client = client

    def checkpoint(self, arn: str, token: str, updates: list[OperationUpdate]) -> CheckpointReply:
        reply: CheckpointReply = self._call(
            "checkpoint_durable_execution",
            DurableExecutionArn=arn,
            CheckpointToken=token,
            Updates=[self._as_known(each) for each in updates],
        )
        return {
            "CheckpointToken": reply.get("CheckpointToken") or "",
            "NewExecutionState": _page(reply.get("NewExecutionState") or {}),
        }

    def get_state(self, arn: str, token: str, marker: str) -> Page:
        return _page(
            self._call(
                "get_durable_execution_state",
                DurableExecutionArn=arn,
                CheckpointToken=token,
                Marker=marker,
                MaxItems=_PAGE_SIZE,
            )
        )

    def _as_known(self, update: OperationUpdate) -> OperationUpdate:
        """The first boto3 with durable functions would refuse a call that passes a trace on."""
        options = update.get("ChainedInvokeOptions")
        if not (options and "XAmznTraceId" in options):
            return update
        with suppress(Exception):  # the call itself reports a client that cannot be made
            self._connect()
            shape = self._client.meta.service_model.shape_for("ChainedInvokeOptions")
            known = {key: value for key, value in options.items() if key in shape.members}
            return {**update, "ChainedInvokeOptions": known}
        return update

    def _connect(self) -> None:
        """`@durable` calls this too, during Lambda's init."""
        if self._client is None:
            self._client = make_client("lambda")

    def _call(self, method: str, **request: Any) -> Any:
        try:
            self._connect()
            if hasattr(self._client, method):
                return getattr(self._client, method)(**request)
        except Exception as error:
            raise service_error(method, error) from error
        raise ServiceError(
            f"This boto3 is too old for durable functions: its Lambda client has no {method}. "
            "Ship boto3 1.43 or newer with the function.",
            retryable=False,
        )


def _page(page: Any) -> Page:
    return {
        "Operations": [_in_milliseconds(each) for each in page.get("Operations") or ()],
        "NextMarker": page.get("NextMarker") or "",
    }


def _in_milliseconds(operation: dict[str, Any]) -> Any:
    """Turn boto3's datetimes into the numbers that the invocation event uses."""
    operation = operation.copy()
    for key in ("StartTimestamp", "EndTimestamp"):
        if key in operation:
            operation[key] = _milliseconds(operation[key])
    for part, key in _TIMERS:
        if (details := operation.get(part)) and key in details:
            operation[part] = details | {key: _milliseconds(details[key])}
    return operation


def _milliseconds(stamp: Any) -> Any:
    return round(stamp.timestamp() * 1000) if isinstance(stamp, datetime) else stamp
