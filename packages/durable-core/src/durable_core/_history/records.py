"""What the history holds about one operation, and the updates that change it."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from durable_core._history.facts import Facts
from durable_core.service import DETAILS, ErrorObject, Operation, OperationUpdate


class Record(NamedTuple):
    """A view of an operation. A change replaces the operation, so a view never changes."""

    operation: Operation

    @property
    def status(self) -> str:
        return self.operation["Status"]

    @property
    def details(self) -> dict[str, Any]:
        operation: Any = self.operation
        return operation.get(DETAILS.get(operation["Type"])) or {}

    @property
    def result(self) -> str:
        """The stored payload. The service does not tell an empty one from none."""
        return self.details.get("Result") or ""

    @property
    def error(self) -> ErrorObject:
        error: ErrorObject = self.details.get("Error") or ErrorObject()
        return error

    @property
    def attempts(self) -> int:
        """How many attempts have finished."""
        return self.details.get("Attempt") or 0

    @property
    def facts(self) -> Facts:
        """Only the local service keeps any."""
        operation: Any = self.operation
        return operation.get("Facts", {})  # type: ignore[no-any-return]

    @property
    def due(self) -> float | None:
        """When its timer ends, in epoch seconds."""
        details = self.details
        stamp = details.get("NextAttemptTimestamp") or details.get("ScheduledEndTimestamp")
        return stamp / 1000 if stamp else None


class Update(NamedTuple):
    wire: OperationUpdate
    facts: Facts = {}  # noqa: RUF012 (nothing changes facts)


class Outcome(NamedTuple):
    """How an operation ended: with a result's text, or with an error."""

    text: str = ""
    error: ErrorObject | None = None
    facts: Facts | None = None
    """Those of its end, if that has only just come."""


def moment(milliseconds: float | None) -> datetime | None:
    """A timestamp of the service's."""
    return None if milliseconds is None else datetime.fromtimestamp(milliseconds / 1000, UTC)
