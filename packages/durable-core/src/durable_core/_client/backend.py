"""What a client needs from the place where runs are kept: a local store, or AWS.

The client checks every argument before it calls a backend. Any method may be called from several
threads at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

from durable_core._client.callbacks import AnswerableCallback
from durable_core._client.errors import RunEndedError, RunnerError
from durable_core.service import ErrorObject

STOPPED: ErrorObject = {"ErrorType": "Execution.Stopped", "ErrorMessage": "The run was stopped."}


class RunStatus(StrEnum):
    """Whether a run is still going, or how it ended. A run that waits is `RUNNING`."""

    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED_OUT"
    STOPPED = "STOPPED"


class RunOutcome(NamedTuple):
    """What a run has ended with. Both fields are None while it is running."""

    result: str | None
    """The handler's result, as JSON text."""
    error: ErrorObject | None


class RunBackend(ABC):
    """One run. Making this object should cost nothing, since `list` makes many."""

    name: str
    max_poll_seconds: float = 2.0
    """The longest pause between two calls of `status` while a client waits for the run."""

    @abstractmethod
    def status(self) -> RunStatus:
        """Return the current status, without reading the history."""

    @abstractmethod
    def outcome(self) -> RunOutcome:
        """Return the result or the error."""

    @abstractmethod
    def custom_state(self) -> Any:
        """Return the value that the run last gave to `ctx.set_state`, or None."""

    @abstractmethod
    def send(self, inbox: str, sealed: str) -> None:
        """Deliver a message that `seal_message` has made, or raise `RunEndedError`.

        If the run already has a message with the same `id_envelope`, do nothing, even if the run
        has ended since.
        """

    @abstractmethod
    def find_callback(self, name: str) -> AnswerableCallback:
        """Return the open callback with this name, path or id, or raise `LookupError`."""

    @abstractmethod
    def cancel(self) -> None:
        """Ask the run to wind up, or raise `RunEndedError` or `not_cancellable`."""

    @abstractmethod
    def stop(self) -> None:
        """End the run as STOPPED, or raise `RunEndedError`."""


class ClientBackend(ABC):
    """The runs of one function."""

    @abstractmethod
    def start(self, name: str, payload: str) -> RunBackend:
        """Start a run whose input is the JSON text `payload`, and execute none of it here.

        If the name is known, return that run if it has the same input, and otherwise raise
        `RunExistsError`.
        """

    @abstractmethod
    def find(self, name: str) -> RunBackend:
        """Return the run with this name, or raise `RunNotFoundError`. Never create one."""

    @abstractmethod
    def list(
        self, status: RunStatus | None, since: datetime | None, limit: int
    ) -> Iterable[RunBackend]:
        """Return the newest runs that match, newest first. `since` is an aware start time."""


def check_not_ended(name: str, status: RunStatus) -> None:
    """Raise `RunEndedError` unless the run with this name and status is still running."""
    if status != RunStatus.RUNNING:
        raise RunEndedError(f"The run {name!r} has already ended: {status}.")


def not_cancellable(name: str) -> RunnerError:
    """Return the error for a request to cancel a run whose handler does not allow that."""
    return RunnerError(
        f"The run {name!r} cannot be cancelled, since its handler is not "
        "@durable(cancellable=True). To end it at once, with no undo step, stop it."
    )
