"""The logger that a context and a step hand out."""

import logging
from collections.abc import Callable, MutableMapping
from typing import Any

from durable_core._engine.invocation import Invocation
from durable_core._history.ids import Identity


class ReplayLogger(logging.LoggerAdapter[logging.Logger]):
    """Silent during replay. Its `logger` is the plain one, which always speaks."""

    def __init__(
        self,
        invocation: Invocation,
        identity: Identity,
        is_replaying: Callable[[], bool] = lambda: False,
        **more: object,
    ) -> None:
        fields = {
            "execution_arn": invocation.execution_arn,
            "request_id": getattr(invocation.lambda_context, "aws_request_id", None),
            "operation": identity.path,
            "operation_id": identity.id,
            **more,
        }
        # Lambda's console finds an execution's lines by these.
        console = {
            "executionArn": invocation.execution_arn,
            "operationId": identity.id,
            "operationName": identity.name,
            "parentId": identity.parent_id,
        }
        fields |= {key: value for key, value in console.items() if value}
        super().__init__(logging.getLogger("durable"), fields)
        self._is_replaying = is_replaying

    def isEnabledFor(self, level: int) -> bool:
        return self.logger.isEnabledFor(level) and not self._is_replaying()

    def process(
        self, msg: Any, kwargs: MutableMapping[str, Any]
    ) -> tuple[Any, MutableMapping[str, Any]]:
        # The standard adapter would drop the caller's own `extra`.
        kwargs["extra"] = {**(self.extra or {}), **(kwargs.get("extra") or {})}
        return msg, kwargs
