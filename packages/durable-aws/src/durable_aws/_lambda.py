"""The checkpoint service, over boto3."""

from datetime import datetime
from typing import Any

from durable_aws._boto import make_client, service_error
from durable_aws._shortcut import in_milliseconds, take_shortcuts
from durable_core import ServiceError
from durable_core.service import CheckpointReply, NewRun, OperationUpdate, Page

_PAGE_SIZE = 1000  # the most that the service allows; its default is 100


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
            Updates=updates,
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

    def start_run(self, arn: str, new_run: NewRun) -> None:
        """Start a run for the execution `arn`, or do nothing if an earlier call has started it.

        Raises `ServiceError`, which is `retryable` unless Lambda has refused the run for good.
        """
        from durable_aws._runs.starting import start_run  # Few handlers need this.

        # The handler has made a checkpoint by now, so the client exists.
        start_run(self._client, arn, new_run)

    def connect(self) -> None:
        """`@durable` calls this too, during Lambda's init."""
        if self._client is None:
            client = make_client("lambda")
            take_shortcuts(client)  # never on the user's own, which may have other uses
            self._client = client

    def _call(self, method: str, **request: Any) -> Any:
        try:
            if self._client is None:
                self.connect()
            send = getattr(self._client, method, None)
            if send is not None:
                return send(**request)
        except Exception as error:
            raise service_error(method, error) from error
        raise ServiceError(
            f"This boto3 is too old for durable functions: its Lambda client has no {method}. "
            "Ship boto3 1.45 or newer with the function.",
            retryable=False,
        )


def _page(page: Any) -> Page:
    operations = page.get("Operations") or []
    # Through the shortcut, they are numbers already.
    if operations and not isinstance(operations[0].get("StartTimestamp"), int | float):
        operations = [in_milliseconds(each, _from_datetime) for each in operations]
    return {"Operations": operations, "NextMarker": page.get("NextMarker") or ""}


def _from_datetime(stamp: Any) -> Any:
    return round(stamp.timestamp() * 1000) if isinstance(stamp, datetime) else stamp
