"""The progress display of `durable run`: live bars on a terminal, plain lines elsewhere."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from durable_core import InvocationInfo, Observer, OperationInfo, Progress
from durable_local._views.text import brief, duration_text

_LINE_EVERY = 2.0
_MOST_BARS = 8


@dataclass
class _Batch:
    progress: Progress
    began: float
    replayed: int
    printed: float = 0

    def facts(self) -> str:
        progress = self.progress
        facts = [f"{progress.finished_count}/{progress.total_count}"]
        if progress.failure_count:
            facts.append(f"{progress.failure_count} failed")
        if done := progress.finished_count - self.replayed:
            rate = done / max(time.monotonic() - self.began, 1e-3)
            facts.append(f"{rate:,.1f}/s")
            if left := progress.total_count - progress.finished_count:
                facts.append(f"{duration_text(max(1, left / rate))} left")
        return ", ".join(facts)


class ProgressDisplay(Observer):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._batches: dict[str, _Batch] = {}
        self._lock = threading.Lock()

    @contextmanager
    def showing(self) -> Iterator[None]:
        if not self._console.is_terminal:
            yield
            return
        with Live(console=self._console, get_renderable=self._bars, transient=True):
            yield

    def progressed(self, progress: Progress) -> None:
        now = time.monotonic()
        with self._lock:
            batch = self._batches.setdefault(
                progress.id, _Batch(progress, now, progress.finished_count)
            )
            batch.progress = progress
        if (
            not self._console.is_terminal
            and now - batch.printed >= _LINE_EVERY
            and _is_top(progress.path)
        ):
            batch.printed = now
            self._say(f"{brief(progress.path)}: {batch.facts()}")

    def operation_retried(self, operation: OperationInfo) -> None:
        if operation.error:
            line = f"{brief(operation.path)}: attempt {operation.attempts} failed"
            self._say(line + _reason(operation), "yellow")

    def operation_ended(self, operation: OperationInfo) -> None:
        with self._lock:
            batch = self._batches.pop(operation.id, None)
        if operation.parent_id is None:
            facts = f", {batch.facts()}" if batch else ""
            style = "" if operation.status == "SUCCEEDED" else "red"
            line = f"{brief(operation.path)}: {operation.status.lower()}{facts}"
            self._say(line + _reason(operation), style)

    def invocation_ended(self, invocation: InvocationInfo) -> None:
        with self._lock:
            self._batches.clear()

    def _say(self, line: str, style: str = "") -> None:
        self._console.print(Text(line, style), soft_wrap=True)

    def _bars(self) -> Table:
        table = Table.grid(padding=(0, 2))
        with self._lock:
            batches = list(self._batches.values())[:_MOST_BARS]
        for batch in batches:
            progress = batch.progress
            bar = ProgressBar(progress.total_count, progress.finished_count, width=30)
            table.add_row(Text(brief(progress.path, 30)), bar, Text(batch.facts()))
        return table


def _reason(operation: OperationInfo) -> str:
    error = operation.error
    return f" ({brief(f'{error.error_type}: {error.message}')})" if error else ""


def _is_top(path: str) -> bool:
    """A line for each map inside a map's items would flood a log."""
    return "]/" not in path
