"""A worker's side of _batch/unrecorded.py: hands a whole group of items to one call of a function.

It is a module of its own so that a worker need not import the scheduler.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

from durable_core.extend.operations import Routine
from durable_parallel._branches.attempts import Attempts, await_turn
from durable_parallel._branches.spans import SpansBody
from durable_parallel._journal.gate import Abandoned
from durable_parallel._tasks import Closing, Halted, Ran, Supervisor, Task

_SAME_GROUP = ""
"""The cell of an item whose result lies in the cell of an earlier one."""


def _has_no_time() -> bool:
    return False


class Group:
    """The items that the function is given. It must run the first, and may run more, in order."""

    def __init__(self, items: Sequence[Any], may_go_on: Callable[[], bool] = _has_no_time) -> None:
        self.items = items
        self.may_go_on = may_go_on
        """Says whether there is time for another item."""
        self.count = len(items)
        """How many items have run. The function lowers this if it leaves some."""


class GroupsBody(SpansBody):
    """Calls the function once for a whole span, or once for each item if they must be apart."""

    def __call__(
        self, routine: Routine, task: Task, item: Any, supervisor: Supervisor | None
    ) -> Closing | Ran | Halted:
        if self.plan.timeout is not None or task.has_run_before or task.verdicts:
            return super().__call__(routine, task, [Group([one]) for one in item], supervisor)

        if self.limiter:
            await_turn(self.limiter, routine, task, 1, supervisor)
        longest: float = task.inputs[1]
        began = time.monotonic()
        deadline = began + longest
        is_on_thread = routine.watchdog is None

        def may_go_on() -> bool:
            if is_on_thread:  # A cancelled thread stops between items. A process is killed.
                try:
                    routine.go_live()
                except Abandoned:
                    return False
            return time.monotonic() < deadline

        group = Group(item, may_go_on)
        attempts = Attempts(self.plan, self.batch, self.first_index, routine, task, supervisor)
        cell = attempts.run(task.key, group)
        cells = [cell] + [_SAME_GROUP] * (group.count - 1)
        return Ran(task.key, cells, seconds=time.monotonic() - began)
