"""Finds an open callback by name, and checks the answers that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TypeVar

from durable_core._history.ids import Kinds
from durable_core.limits import ANSWER_BYTES, ERROR_BYTES
from durable_core.service import ErrorObject, Operation

_MAX_CALLBACKS_NAMED = 8


class AnswerableCallback(ABC):
    """A callback that was open when it was found.

    Each way to answer raises `RunEndedError` if the callback or its run has ended since.
    """

    id: str
    path: str
    name: str | None

    def succeed(self, result: str | bytes | None = None) -> None:
        """Answer the callback with a result.

        Args:
            result: Text, which the handler gets as it is. Bytes are decoded as UTF-8.

        Raises:
            TypeError: The result is not text.
            ValueError: The result is too large.
        """
        text = result.decode() if isinstance(result, bytes) else result
        if text is not None and not isinstance(text, str):
            raise TypeError("A callback's result is text. Pass json.dumps(value) for a structure.")
        if len((text or "").encode()) > ANSWER_BYTES:
            raise ValueError(f"A callback's result may be at most {ANSWER_BYTES:,} bytes.")
        self._send_success(text)

    def fail(self, error_type: str = "CallbackFailed", message: str = "") -> None:
        """Answer the callback with an error, which the handler gets as a `CallbackFailedError`.

        Args:
            error_type: The `error_type` of that error.
            message: The `message` of that error.

        Raises:
            TypeError: An argument is not text.
            ValueError: The error is too large.
        """
        if not isinstance(error_type, str) or not isinstance(message, str):
            raise TypeError("A callback's error type and message are text. Pass str(error).")
        if len(f"{error_type}{message}".encode()) > ERROR_BYTES:
            raise ValueError(f"A callback's error may be at most {ERROR_BYTES:,} bytes.")
        self._send_failure({"ErrorType": error_type, "ErrorMessage": message})

    @abstractmethod
    def heartbeat(self) -> None:
        """Say that the answer is still being worked on, which restarts the heartbeat timeout."""

    @abstractmethod
    def _send_success(self, text: str | None) -> None:
        """Deliver a result that has been checked."""

    @abstractmethod
    def _send_failure(self, error: ErrorObject) -> None:
        """Deliver an error that has been checked."""

    def __repr__(self) -> str:
        return f"OpenCallback({self.path!r})"


def id_that_names(callback: Operation, operations: Mapping[str, Operation]) -> str:
    """Return the id of the operation that has the name which the user gave to a callback.

    For `wait_for_callback`, that is the context around the callback.
    """
    parent = operations.get(callback.get("ParentId") or "")
    if parent is not None and parent.get("SubType") == Kinds.WAIT_FOR_CALLBACK.subtype:
        return parent["Id"]
    return callback["Id"]


CallbackT = TypeVar("CallbackT", bound=AnswerableCallback)


def pick_callbacks(callbacks: Sequence[CallbackT], name: str) -> list[CallbackT]:
    """Return the callbacks with that id, or else with that path, or else with that name."""
    for field in ("id", "path", "name"):
        matches = [callback for callback in callbacks if getattr(callback, field) == name]
        if matches:
            return matches
    paths = ", ".join(repr(callback.path) for callback in callbacks[:_MAX_CALLBACKS_NAMED])
    raise LookupError(f"No callback named {name!r} is open. The open ones are: {paths or 'none'}.")
