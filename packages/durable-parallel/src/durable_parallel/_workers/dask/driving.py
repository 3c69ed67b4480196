"""The loop that drives a batch on Dask, wherever the cluster's workers run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from durable_parallel._tasks import Advance, Report


class DrivenWorkers(ABC):
    """Collects reports, and hands them to the scheduler. Only `report` is for other threads."""

    def __init__(self) -> None:
        self._reports: list[Report] = []
        self._actions: SimpleQueue[Callable[[], object]] = SimpleQueue()
        """What other threads have left for the driving thread to call."""

    def report(self, report: Report) -> None:
        self._actions.put(lambda: self._reports.append(report))

    def drive(self, advance: Advance) -> None:
        while True:
            reports = self._reports
            self._reports = []
            if advance(reports):
                return
            self._submit_and_wait()

    def _run_actions(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for an action, and then call all that are queued."""
        with suppress(Empty):
            action = self._actions.get(timeout=timeout)
            while True:
                action()
                action = self._actions.get_nowait()

    @abstractmethod
    def _submit_and_wait(self) -> None:
        """Submit the tasks that were started, and wait a while for something to report."""
