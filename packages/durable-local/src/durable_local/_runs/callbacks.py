"""Callbacks, as those outside an execution answer them."""

from collections.abc import Callable, Iterable
from functools import partial

from durable_core.extend.hosts import Kinds
from durable_core.limits import ANSWER_BYTES, ERROR_BYTES
from durable_local._service.execution import Execution, RunStatus, payload


class OpenCallback:
    """Answering a local one invokes nothing until its run is resumed or advanced."""

    def __init__(self, execution: Execution, operation_id: str, send: Callable[..., None]) -> None:
        self._send = partial(send, self)
        operation = execution.operations[operation_id]
        self.id: str = operation["CallbackDetails"]["CallbackId"]
        # The name that the user gave to wait_for_callback is on the context around the callback.
        parent = next(execution.ancestors(operation_id), None)
        named = (
            parent
            if parent and parent.get("SubType") == Kinds.WAIT_FOR_CALLBACK.subtype
            else operation
        )
        facts = execution.facts_of(named["Id"])
        self.path, self.name = facts["Path"], facts.get("Name")

    def succeed(self, result: str | bytes | None = None) -> None:
        """Answer with text, which the handler gets as it is, or with nothing."""
        text = result.decode() if isinstance(result, bytes) else result
        if text is not None and not isinstance(text, str):
            raise TypeError("A callback's result is text. Pass json.dumps(value) for a structure.")
        if len((text or "").encode()) > ANSWER_BYTES:
            raise ValueError(f"A callback's result may be at most {ANSWER_BYTES:,} bytes.")
        self._send("CallbackSucceeded", Result=payload(text))

    def fail(self, error_type: str = "CallbackFailed", message: str = "") -> None:
        if len(f"{error_type}{message}".encode()) > ERROR_BYTES:
            raise ValueError(f"A callback's error may be at most {ERROR_BYTES:,} bytes.")
        self._send(
            "CallbackFailed", Error=payload({"ErrorType": error_type, "ErrorMessage": message})
        )

    def heartbeat(self) -> None:
        self._send("CallbackHeartbeat")

    def __repr__(self) -> str:
        return f"OpenCallback({self.path!r})"


def open_in(executions: Iterable[Execution]) -> list[tuple[Execution, str]]:
    found = [
        (operation["StartTimestamp"], execution, id)
        for execution in executions
        if execution.status == RunStatus.RUNNING
        for id, operation in list(execution.operations.items())
        if operation["Type"] == "CALLBACK" and operation["Status"] == "STARTED"
    ]
    return [each[1:] for each in sorted(found, key=lambda each: each[0])]


def pick_callbacks(callbacks: list[OpenCallback], name: str) -> list[OpenCallback]:
    """Those with that id, or else with that path, or else with that name."""
    for field in ("id", "path", "name"):
        if matches := [each for each in callbacks if getattr(each, field) == name]:
            return matches
    some = ", ".join(repr(each.path) for each in callbacks[:8])
    raise LookupError(f"No callback named {name!r} is open. The open ones are: {some or 'none'}.")
