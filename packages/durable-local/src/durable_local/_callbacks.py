"""Callbacks, as those outside an execution answer them."""

from collections.abc import Iterable
from typing import Any

from durable_core.limits import ANSWER_BYTES, ERROR_BYTES
from durable_local._errors import RunnerError
from durable_local._service.execution import Execution, RunStatus, event, payload
from durable_local._service.world import World


class OpenCallback:
    """Answering it invokes nothing until the run is resumed or advanced."""

    def __init__(self, world: World, execution: Execution, operation_id: str) -> None:
        self._world = world
        self._index = execution.index
        self._operation_id = operation_id
        self._describe(execution, operation_id)

    def _describe(self, execution: Execution, operation_id: str) -> None:
        operation = execution.operations[operation_id]
        self.id: str = operation["CallbackDetails"]["CallbackId"]
        # The name that the user gave to wait_for_callback is on the context around the callback.
        parent = next(execution.ancestors(operation_id), None)
        named = parent if parent and parent.get("SubType") == "WaitForCallback" else operation
        self.path, self.name, _ = execution.label(named["Id"])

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

    def _send(self, name: str, **details: Any) -> None:
        world = self._world

        def answer() -> None:
            world.fire_timers()
            execution = world.executions[self._index]
            operation = execution.operations[self._operation_id]
            if execution.status != RunStatus.RUNNING:
                raise RunnerError(f"The callback {self.path!r} is closed: its execution has ended.")
            if operation["Status"] != "STARTED":
                raise RunnerError(f"The callback {self.path!r} is closed: {operation['Status']}.")
            world.record(execution, event(name, operation, world.next_moment(), **details))

        world.transact(answer)

    def __repr__(self) -> str:
        return f"OpenCallback({self.path!r})"


def open_callbacks(world: World) -> list[OpenCallback]:
    """Those of the run and of the executions that it has invoked, oldest first."""
    return [OpenCallback(world, *each) for each in _open(world)]


def _open(world: World) -> list[tuple[Execution, str]]:
    return open_in(world.executions if world.root.status == RunStatus.RUNNING else ())


def open_in(executions: Iterable[Execution]) -> list[tuple[Execution, str]]:
    found = [
        (operation["StartTimestamp"], execution, id)
        for execution in executions
        if execution.status == RunStatus.RUNNING
        for id, operation in list(execution.operations.items())
        if operation["Type"] == "CALLBACK" and operation["Status"] == "STARTED"
    ]
    return [each[1:] for each in sorted(found, key=lambda each: each[0])]


def find_callback(world: World, name: str) -> OpenCallback:
    def rank(each: tuple[Execution, str]) -> tuple[bool, bool]:
        execution, id = each
        return world.is_abandoned(execution, id), id not in execution.awaited

    live_first = sorted(_open(world), key=rank)
    return pick_callbacks([OpenCallback(world, *each) for each in live_first], name)[0]


def pick_callbacks(callbacks: list[OpenCallback], name: str) -> list[OpenCallback]:
    """Those with that id, or else with that path, or else with that name."""
    for field in ("id", "path", "name"):
        if matches := [each for each in callbacks if getattr(each, field) == name]:
            return matches
    some = ", ".join(repr(each.path) for each in callbacks[:8])
    raise LookupError(f"No callback named {name!r} is open. The open ones are: {some or 'none'}.")
