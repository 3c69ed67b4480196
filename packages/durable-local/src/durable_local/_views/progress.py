"""The progress display of `durable run`: live bars on a terminal, plain lines elsewhere."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from durable_core import DurableError, InvocationInfo, Observer, OperationInfo, Progress
from durable_core.extend.hosts import Kinds
from durable_local._views.text import batch_end, brief, duration_text, printable

_LINE_EVERY = 2.0
_WAIT_LINE_EVERY = 10.0
_MOST_BARS = 8
_MOST_TRACES = 5


@dataclass
class _Batch:
    progress: Progress
    began: float
    replayed: int

    def facts(self, is_over: bool = False) -> str:
        progress = self.progress
        facts = [f"{progress.finished_count}/{progress.total_count}"]
        if progress.failure_count:
            facts.append(f"{progress.failure_count} failed")
        if done := progress.finished_count - self.replayed:
            rate = done / max(time.monotonic() - self.began, 1e-3)
            facts.append(f"{rate:,.1f}/s")
            if (left := progress.total_count - progress.finished_count) and not is_over:
                facts.append(f"{duration_text(max(1, left / rate))} left")
        return ", ".join(facts)


@dataclass
class _Repeats:
    """Failures of one kind at one place in the code. Only the first is shown in full."""

    told_at: float
    untold: int = 0


class ProgressDisplay(Observer):
    def __init__(self) -> None:
        self.look_up: Callable[[OperationInfo], list[DurableError]] = lambda chunk: []
        """Finds the failed items of a chunk, whose own record has succeeded."""
        self.look_around: Callable[[str], Progress | None] = lambda arn: None
        """For an execution that is a part, finds how far the rest of its map has come."""
        self._around: Progress | None = None
        self._console: Any = None
        if (
            sys.stderr and sys.stderr.isatty()
        ):  # rich is slow to import, and a log has no use for it
            from rich.console import Console

            console = Console(stderr=True, force_jupyter=False)
            self._console = console if console.is_terminal else None
        self._batches: dict[str, _Batch] = {}
        self._printed: dict[str, float] = {}
        self._failures: dict[tuple[str, str], _Repeats] = {}
        self._wait: tuple[str, float] | None = None
        self._quiet_until = 0.0
        self._lock = threading.Lock()

    @contextmanager
    def showing(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._console:
                from rich.live import Live

                live = Live(console=self._console, get_renderable=self._bars, transient=True)
                stack.enter_context(live)
            stack.callback(self._tell_repeats)
            yield

    def waiting(self, path: str, seconds: float) -> None:
        """The job is sitting out a wait or a retry delay."""
        now = time.monotonic()
        self._wait = path, now + seconds
        if not self._console and now >= self._quiet_until:
            self._quiet_until = now + max(seconds, _WAIT_LINE_EVERY)
            self.say(f"{brief(path)}: waiting, {duration_text(seconds)} left")

    def invocation_started(self, invocation: InvocationInfo) -> None:
        self._around = self.look_around(invocation.execution_arn)

    def progressed(self, progress: Progress) -> None:
        if (around := self._around) and progress.path == around.path:
            progress = replace(
                around,
                success_count=around.success_count + progress.success_count,
                failure_count=around.failure_count + progress.failure_count,
            )
        now = time.monotonic()
        with self._lock:
            batch = self._batches.setdefault(
                progress.id, _Batch(progress, now, progress.finished_count)
            )
            batch.progress = progress
        if (
            not self._console
            and now - self._printed.get(progress.id, -_LINE_EVERY) >= _LINE_EVERY
            and _is_top(progress.path)
        ):
            self._printed[progress.id] = now
            self.say(f"{brief(progress.path)}: {batch.facts()}")

    def operation_retried(self, operation: OperationInfo) -> None:
        if operation.error:
            self._tell_failure(f"attempt {operation.attempts} failed", operation.error)

    def operation_ended(self, operation: OperationInfo) -> None:
        if self._around and operation.parent_id is None:  # only a part of the map has ended
            return
        with self._lock:
            batch = self._batches.pop(operation.id, None)
        if operation.parent_id is None and operation.subtype == Kinds.CANCELLATION.subtype:
            self.say("The run was asked to cancel, and is winding up.", "yellow")
        elif operation.parent_id is None:
            self._tell_repeats()
            status, facts = operation.status.lower(), ""
            if batch:
                progress, facts = batch.progress, f", {batch.facts(is_over=True)}"
                counts = progress.total_count, progress.success_count, progress.failure_count
                status = batch_end(status, *counts)
            line = f"{brief(operation.path)}: {status}{facts}{_reason(operation.error)}"
            self.say(line, "" if status == "succeeded" else "red")
        elif operation.error and operation.error.path == operation.path:
            self._tell_failure("failed", operation.error)
        else:
            for error in self.look_up(operation):
                self._tell_failure("failed", error)

    def _tell_failure(self, what: str, error: DurableError) -> None:
        frames = [line for line in error.stack_trace.splitlines() if line.startswith("  File ")]
        kind, now = (error.error_type, "".join(frames[-1:])), time.monotonic()
        with self._lock:
            is_first = kind not in self._failures
            repeats = self._failures.setdefault(kind, _Repeats(now))
            if not is_first:
                repeats.untold += 1
        if is_first:
            self.say(f"{brief(error.path)}: {what}{_reason(error)}", "yellow")
            if frames and len(self._failures) <= _MOST_TRACES:
                self.say(printable(error.stack_trace, keep="\n"), "dim")
        elif now - repeats.told_at >= _LINE_EVERY:
            self._tell_repeats()

    def _tell_repeats(self) -> None:
        for (error_type, _), repeats in list(self._failures.items()):
            with self._lock:
                count, repeats.untold, repeats.told_at = repeats.untold, 0, time.monotonic()
            if count:
                times = "once" if count == 1 else f"{count:,} times"
                self.say(f"The same {brief(error_type)} was raised {times} more.", "yellow")

    def invocation_ended(self, invocation: InvocationInfo) -> None:
        if not self._around:  # the next part goes on with the same bar
            with self._lock:
                self._batches.clear()

    def say(self, line: str, style: str = "") -> None:
        if self._console:
            from rich.text import Text

            self._console.print(Text(line, style), soft_wrap=True)
        elif sys.stderr:
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()

    def _bars(self) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        table = Table.grid(padding=(0, 2))
        with self._lock:
            batches = list(self._batches.values())[:_MOST_BARS]
        for batch in batches:
            progress = batch.progress
            bar = ProgressBar(progress.total_count, progress.finished_count, width=30)
            table.add_row(Text(brief(progress.path, 30)), bar, Text(batch.facts()))
        if self._wait and (left := self._wait[1] - time.monotonic()) > 0:
            waiting = Text("waiting"), Text(f"{duration_text(left)} left")
            table.add_row(Text(brief(self._wait[0], 30)), *waiting)
        return table


def _reason(error: DurableError | None) -> str:
    return f" ({brief(f'{error.error_type}: {error.message}')})" if error else ""


def _is_top(path: str) -> bool:
    """A line for each map inside a map's items would flood a log."""
    return "]/" not in path
