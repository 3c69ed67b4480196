"""A run, as a test or the command line holds it."""

import json
from typing import Any, Self

from durable_core import DurableError, Duration
from durable_core.extend.hosts import in_seconds
from durable_core.service import ErrorObject
from durable_local._callbacks import OpenCallback, find_callback, open_callbacks
from durable_local._driver import Driver
from durable_local._errors import RunnerError
from durable_local._operations import Operation, find_operation, history_of, operations_of
from durable_local._service.execution import Execution, RunStatus
from durable_local._service.world import World, state_of

STOPPED: ErrorObject = {"ErrorType": "Execution.Stopped", "ErrorMessage": "The run was stopped."}


class Run:
    """One execution. Its attributes are always current, also if another process adds to it."""

    def __init__(self, name: str, world: World, driver: Driver | None = None) -> None:
        self.name = name
        self._world = world
        self._optional_driver = driver

    def resume(self) -> Self:
        """Go on, skipping waits and retry delays, until it ends or only callbacks are left."""
        self._driver.resume()
        return self

    def advance(self, duration: Duration) -> Self:
        """Move the clock. Every timer that falls due fires in order, timeouts included."""
        self._driver.advance(in_seconds(duration))
        return self

    def retry(self, path: str | None = None) -> Self:
        """Take a failed or stopped run on, with today's code, and resume it.

        What made it fail runs again, and then all that follows. With a `path`, it starts from
        that operation instead. It refuses if undo steps have run, or if an at-most-once step
        would be repeated, and then names the path to pass.
        """
        self._driver.retry(path)
        return self

    def stop(self) -> None:
        """End it as STOPPED. A runner that is at work on it finds out at its next checkpoint."""
        world = self._world

        def end() -> None:
            self._check_can_stop(world.root.status)
            world.finish(world.root, "Stopped", error=STOPPED)

        world.transact(end)

    def callback(self, name: str) -> OpenCallback:
        """The open callback with that name, path or id: one that is awaited, or else the oldest."""
        self._world.refresh()
        return find_callback(self._world, name)

    @property
    def callbacks(self) -> list[OpenCallback]:
        """The open callbacks, oldest first."""
        self._world.refresh()
        return open_callbacks(self._world)

    @property
    def status(self) -> RunStatus:
        return self._execution.status

    @property
    def result(self) -> Any:
        """The handler's result as its caller would get it: decoded from plain JSON."""
        return json.loads(self._execution.result or "null")

    @property
    def error(self) -> DurableError | None:
        error = self._execution.error
        return DurableError.as_raised(error) if error else None

    @property
    def invocations(self) -> int:
        return self._execution.invocations

    @property
    def checkpoint_calls(self) -> int:
        """How many calls this runner has served, as `Faults` numbers them."""
        return self._driver.invoker.calls

    @property
    def operations(self) -> list[Operation]:
        """All of them, in the order in which they started."""
        return operations_of(self._execution)

    def operation(self, path: str) -> Operation:
        """The first operation with that path, such as `count[17]/parse`, or that name."""
        return find_operation(self._execution, path)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The events, as boto3's `get_durable_execution_history` gives them."""
        return history_of(self._execution)

    def tree(self) -> str:
        """The operations, drawn as `durable show` draws them."""
        from durable_local._views.tree import tree_text  # rich is slow to import

        return tree_text(self.name, self._execution)

    def __repr__(self) -> str:
        return f"<Run {self.name!r} {self.status}" + (f": {self.error}>" if self.error else ">")

    def _check_can_stop(self, status: RunStatus) -> None:
        if status != RunStatus.RUNNING:
            raise RunnerError(f"The run {self.name!r} has already ended: {status}.")

    @property
    def _execution(self) -> Execution:
        self._world.refresh()
        return self._world.root

    @property
    def _state(self) -> str:
        """Its status or, while that is RUNNING, what it is doing."""
        self._world.refresh()
        return state_of(self._world.state, self._world.log)

    @property
    def _driver(self) -> Driver:
        assert self._optional_driver, "this run was opened without its handler"
        return self._optional_driver
