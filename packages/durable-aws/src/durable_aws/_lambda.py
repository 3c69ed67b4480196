"""The client through which a handler stores its checkpoints in Lambda, using boto3."""

from datetime import datetime
from typing import Any

from durable_aws._boto import make_client, service_error
from durable_aws._shortcut import in_milliseconds, take_shortcuts
from durable_core import ServiceError
from durable_core.service import CheckpointReply, NewRun, OperationUpdate, Page

_PAGE_SIZE = 1000  # This is the most that the service allows. Its default is 100.


class LambdaClient:
    """The `ServiceClient` that reaches Lambda through boto3. `@durable` uses one by default.

    It adds no retries to boto3's, which resend the same ClientToken and so are safe.

    Args:
        client: A boto3 Lambda client. By default one is made when it is first needed.
    """

    def __init__(self, client: Any = None) -> None:
        self._client = client

    def checkpoint(self, arn: str, token: str, updates: list[OperationUpdate]) -> CheckpointReply:
        """Store updates to an execution's operations.

        Args:
            arn: The execution's ARN.
            token: The latest checkpoint token, from the invocation's event or the last reply.
            updates: The changes to store, in order.

        Returns:
            The next token, and the first page of the operations that have changed.

        Raises:
            ServiceError: The call has failed. It is `retryable` if a later one may succeed.
        """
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
        """Read one more page of an execution's operations.

        Args:
            arn: The execution's ARN.
            token: The latest checkpoint token.
            marker: The `NextMarker` of the page before.

        Returns:
            The operations, and the marker of the next page, which is empty after the last.

        Raises:
            ServiceError: The call has failed. It is `retryable` if a later one may succeed.
        """
        reply = self._call(
            "get_durable_execution_state",
            DurableExecutionArn=arn,
            CheckpointToken=token,
            Marker=marker,
            MaxItems=_PAGE_SIZE,
        )
        return _page(reply)

    def start_run(self, arn: str, new_run: NewRun) -> None:
        """Start a run for an execution, or do nothing if an earlier call has started it.

        Args:
            arn: The ARN of the execution that has called `spawn` or `continue_as_new`.
            new_run: The function, the name and the input of the run to start.

        Raises:
            ServiceError: The run was not started. The error is `retryable` unless Lambda has
                refused the run for good.
        """
        from durable_aws._runs.starting import start_run  # Few handlers need this.

        # The handler has made a checkpoint by now, so the client exists.
        start_run(self._client, arn, new_run)

    def connect(self) -> None:
        """Create the boto3 client, unless there is one already.

        `@durable` calls this during Lambda's init, so that the first checkpoint need not wait for
        it.
        """
        if self._client is None:
            client = make_client("lambda")
            # A client that the user has passed is left as it is, since it may have other uses.
            take_shortcuts(client)
            self._client = client

    def _call(self, method: str, **request: Any) -> Any:
        """Call a method of the boto3 client, and raise any failure as a `ServiceError`."""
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
    """Return a page from boto3 with both of its keys, and with its times in milliseconds."""
    operations = page.get("Operations") or []
    # boto3 gives times as datetimes, unless `_shortcut.py` has made numbers of them already.
    if operations and not isinstance(operations[0].get("StartTimestamp"), int | float):
        operations = [in_milliseconds(operation, _from_datetime) for operation in operations]
    return {"Operations": operations, "NextMarker": page.get("NextMarker") or ""}


def _from_datetime(timestamp: Any) -> Any:
    if isinstance(timestamp, datetime):
        return round(timestamp.timestamp() * 1000)
    return timestamp
