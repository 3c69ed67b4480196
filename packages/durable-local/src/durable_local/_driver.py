"""Moves a run on: invokes what is due, and moves the clock from timer to timer."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from durable_local._errors import RunnerError
from durable_local._invoker import Invoker, Settings
from durable_local._service.execution import Execution, RunStatus
from durable_local._service.world import World


class Driver:
    def __init__(self, world: World, settings: Settings) -> None:
        self.invoker = Invoker(world, settings)
        self._world = world
        self._most = settings.max_invocations
        self._is_driving = False

    def start(self) -> None:
        with self._attached():
            if self._world.root.is_due:
                self.invoker.invoke(self._world.root)

    def resume(self) -> None:
        executions = self._world.executions
        with self._attached():
            self._drive(lambda: math.inf if any(each.awaits_timer() for each in executions) else 0)

    def advance(self, seconds: float) -> None:
        world = self._world
        with self._attached():
            # Only skipped time counts, so how long the handler takes cannot change what fires.
            target = world.skipped + round(1000 * seconds)
            self._drive(lambda: target - world.skipped)
            with world.transaction():
                world.skip(target - world.skipped)

    def _drive(self, allowance: Callable[[], float]) -> None:
        """`allowance` says how many milliseconds may still be skipped."""
        world = self._world
        invocations: Counter[int] = Counter()
        while True:
            with world.transaction():
                world.fire_timers()
                if world.root.status != RunStatus.RUNNING:
                    return
                # The newest first: a tree of invokes then wakes each caller only once.
                execution = next((each for each in reversed(world.executions) if each.is_due), None)
                if execution is None:
                    due = world.next_timer()
                    if due is None or (gap := due - world.now()) > (allowed := allowance()):
                        return
                    # Timestamps are rounded down, and a wait must never seem to end early.
                    world.skip(int(min(gap + 1, allowed)))
                    continue
            self._check_can_end(execution, invocations[execution.index])
            invocations[execution.index] += self.invoker.invoke(execution)

    def _check_can_end(self, execution: Execution, invocations: int) -> None:
        depth = 0
        while execution.caller and depth < self._most:
            execution, depth = self._world.executions[execution.caller[0]], depth + 1
        if max(depth, invocations) >= self._most:
            what = "invokes have nested" if depth >= self._most else "its handler was invoked"
            raise RunnerError(
                f"This run may never end: {what} {self._most:,} times. Look for a loop or a "
                "recursion with no way out, or raise max_invocations."
            )

    @contextmanager
    def _attached(self) -> Iterator[None]:
        world = self._world
        if self._is_driving:
            raise RunnerError("The run is in use: it is already running.")
        with world.log.claimed():
            self._is_driving = True
            try:
                with world.transaction():
                    world.record(None, {"EventType": "RunnerAttached"})
                    self.invoker.close_interrupted()
                    world.fire_timers()
                yield
                # Left out after Ctrl-C or a kill, which is how a run shows as interrupted.
                with world.transaction():
                    world.record(None, {"EventType": "RunnerDetached"})
            finally:
                self._is_driving = False
