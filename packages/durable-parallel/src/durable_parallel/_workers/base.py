"""The contract between the scheduler and its workers."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from durable_parallel._tasks.reports import Report
from durable_parallel._tasks.task import Task

Advance = Callable[[Sequence[Report]], bool]
"""Takes in reports, starts tasks, and says whether nothing is left to wait for."""


class Workers(Protocol):
    def has_room(self) -> bool:
        """Whether a task can start now. If not, `advance` is called when one may."""

    def start(self, task: Task[Any], item: Any) -> None:
        """Begin the task at once."""

    def cancel(self, key: int) -> None:
        """Stop a running task. It writes nothing more, though it may still be reported."""

    def report(self, report: Report) -> None:
        """Add a report, from any thread."""

    def drive(self, advance: Advance) -> None:
        """Call `advance` now and whenever something happens, one call at a time, to the end."""

    def close(self, at_once: bool) -> None:
        """Let go of the workers, so that no task goes on writing."""
