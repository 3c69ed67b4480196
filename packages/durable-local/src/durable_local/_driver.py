"""Moves a run on: invokes what is due, and moves the clock from timer to timer."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial

from durable_local._errors import RunnerError
from durable_local._invoker import Invoker, Settings
from durable_local._retry.reopening import Reopening, check_can_retry
from durable_local._service.execution import Entry, Execution, RunStatus
from durable_local._service.world import World


class Driver:
    def __init__(self, world: World, settings: Settings) -> None:
        self.invoker = Invoker(world, settings)
        self.world = world
        self._most = settings.max_invocations
        self._limits = {"Limits": settings.limits} if settings.limits else {}
        self._is_driving = False

    def start(self) -> None:
        def invoke_once() -> None:
            if self.world.root.is_due:
                self.invoker.invoke(self.world.root)

        self._attached(invoke_once)

    def resume(self) -> None:
        self._attached(self._drive_to_end)

    def retry(self, path: str | None) -> None:
        self._attached(self._drive_to_end, {"Path": path})

    def advance(self, seconds: float) -> None:
        world = self.world

        def move_on() -> None:
            # Only skipped time counts, so how long the handler takes cannot change what fires.
            target = world.skipped + round(1000 * seconds)
            self._drive(lambda: target - world.skipped)
            world.transact(lambda: world.skip(target - world.skipped))

        self._attached(move_on)

    def _drive_to_end(self) -> None:
        world = self.world
        self._drive(lambda: math.inf if any(e.awaits_timer() for e in world.executions) else 0)

    def _drive(self, allowance: Callable[[], float]) -> None:
        """`allowance` says how many milliseconds may still be skipped."""
        invocations: Counter[int] = Counter()
        while execution := self.world.transact(partial(self._next_due, allowance)):
            self._check_can_end(execution, invocations[execution.index])
            invocations[execution.index] += self.invoker.invoke(execution)

    def _next_due(self, allowance: Callable[[], float]) -> Execution | None:
        world = self.world
        while True:
            world.fire_timers()
            if world.root.status != RunStatus.RUNNING:
                return None
            # The newest first: a tree of invokes then wakes each caller only once.
            for execution in reversed(world.executions):
                if execution.is_due:
                    return _first_of_its_kind(world, execution)
            due = world.next_timer()
            if due is None or (gap := due - world.now()) > (allowed := allowance()):
                return None
            # Timestamps are rounded down, and a wait must never seem to end early.
            world.skip(int(min(gap + 1, allowed)))

    def _check_can_end(self, execution: Execution, invocations: int) -> None:
        depth = execution.depth
        if max(depth, invocations) >= self._most:
            what = "invokes have nested" if depth >= self._most else "its handler was invoked"
            raise RunnerError(
                f"This run may never end: {what} {self._most:,} times. Look for a loop or a "
                "recursion with no way out, or raise max_invocations."
            )

    def _attached(self, work: Callable[[], None], retry: Entry | None = None) -> None:
        world = self.world

        def attach() -> None:
            world.record(None, {"EventType": "RunnerAttached", **self._limits})
            self.invoker.close_interrupted()
            world.fire_timers()

        if self._is_driving:
            raise RunnerError("The run is in use: it is already running.")
        with world.log.claimed():
            try:
                self._is_driving = True
                world.refresh()
                if retry is not None:
                    check_can_retry(world)
                retry = retry or world.retry_request
                world.transact(attach)
                if retry is not None:
                    Reopening(world, self.invoker.handler_of).carry_out(retry["Path"])
                work()
                # Left out after Ctrl-C or a kill, which is how a run shows as interrupted.
                world.transact(lambda: world.record(None, {"EventType": "RunnerDetached"}))
            finally:
                self._is_driving = False


def _first_of_its_kind(world: World, due: Execution) -> Execution:
    """The parts of a map run in the order of their items."""
    if not (due.is_part and due.caller):
        return due
    siblings = world.executions[due.caller[0]].callees.values()
    return next((each for each in siblings if each.is_part and each.is_due), due)
