"""The logger that a context and a step hand out."""

import logging
from collections.abc import Callable, MutableMapping
from typing import Any

from durable_core._engine.invocation import Invocation
from durable_core._history.ids import Identity


class ReplayLogger(logging.LoggerAdapter[logging.Logger]):
    """A logging adapter that is silent during replay, and adds the operation to each record.

    To log during replay too, use its `logger` attribute, which is the plain logger.
    """

    def __init__(
        self,
        invocation: Invocation,
        identity: Identity,
        is_replaying: Callable[[], bool] = lambda: False,
        **extra_fields: object,
    ) -> None:
        fields = {
            "execution_arn": invocation.execution_arn,
            "request_id": getattr(invocation.lambda_context, "aws_request_id", None),
            "operation": identity.path,
            "operation_id": identity.id,
            **extra_fields,
        }
        # Lambda's console finds an execution's lines by these.
        console_fields = {
            "executionArn": invocation.execution_arn,
            "operationId": identity.id,
            "operationName": identity.name,
            "parentId": identity.parent_id,
        }
        fields |= {key: value for key, value in console_fields.items() if value}
        super().__init__(logging.getLogger("durable"), fields)
        self._is_replaying = is_replaying

    def isEnabledFor(self, level: int) -> bool:
        """Return whether a record of this level would be logged, which during replay it is not."""
        return self.logger.isEnabledFor(level) and not self._is_replaying()

    def process(
        self, msg: Any, kwargs: MutableMapping[str, Any]
    ) -> tuple[Any, MutableMapping[str, Any]]:
        """Add the operation's fields to the record's `extra`."""
        # The standard adapter would drop the caller's own `extra`.
        kwargs["extra"] = {**(self.extra or {}), **(kwargs.get("extra") or {})}
        return msg, kwargs
