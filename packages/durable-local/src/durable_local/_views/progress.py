"""The progress display of `durable run`: live bars on a terminal, plain lines elsewhere."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from durable_core import DurableError, InvocationInfo, Observer, OperationInfo, Progress
from durable_core.extend.hosts import Kinds
from durable_local._views.text import batch_end, brief, duration_text, printable

# rich is slow to import, and a log has no use for it. So it is imported only for a terminal.
if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

# In a log, lines about the same thing are at least this many seconds apart.
_SECONDS_BETWEEN_LINES = 2.0
_SECONDS_BETWEEN_WAIT_LINES = 10.0

_MAX_BARS = 8
_MAX_TRACEBACKS = 5


@dataclass
class _BatchMeter:
    """The progress of a running batch, and what is needed to work out its speed."""

    progress: Progress
    began_at: float
    replayed_count: int
    """The items that had finished when we first saw it. They say nothing of its speed."""

    def describe(self, is_over: bool = False) -> str:
        """Return a text such as `120/400, 2 failed, 35.0/s, 8.0 s left`."""
        progress = self.progress
        phrases = [f"{progress.finished_count}/{progress.total_count}"]
        if progress.failure_count:
            phrases.append(f"{progress.failure_count} failed")

        computed_count = progress.finished_count - self.replayed_count
        if computed_count:
            seconds = max(time.monotonic() - self.began_at, 1e-3)
            rate = computed_count / seconds
            phrases.append(f"{rate:,.1f}/s")
            remaining_count = progress.total_count - progress.finished_count
            if remaining_count and not is_over:
                seconds_left = max(1, remaining_count / rate)
                phrases.append(f"{duration_text(seconds_left)} left")
        return ", ".join(phrases)


@dataclass
class _Repeats:
    """Failures of one kind at one place in the code. Only the first is shown in full."""

    reported_at: float
    unreported_count: int = 0


class ProgressDisplay(Observer):
    """An observer that shows a run's batches, waits and failures on stderr."""

    _may_miss_inner_successes = True
    """Of the steps that succeed inside contexts, it need hear of only one in each checkpoint."""

    def __init__(self) -> None:
        self.look_up: Callable[[OperationInfo], list[DurableError]] = lambda chunk: []
        """Finds the failed items of a chunk, whose own record has succeeded."""
        self.look_around: Callable[[str], Progress | None] = lambda arn: None
        """For an execution that is a part, finds how far the rest of its map has come."""
        self._other_parts: Progress | None = None
        """The progress of the rest of the map, while one of its parts is running."""
        self._console = _terminal_console()
        self._batches: dict[str, _BatchMeter] = {}
        self._printed_at: dict[str, float] = {}
        """When the last line about each batch was printed, by the batch's id."""
        self._failures: dict[tuple[str, str], _Repeats] = {}
        """The failures so far, by their type and the innermost frame of their traceback."""
        self._wait: tuple[str, float] | None = None
        """The path of the latest wait, and the monotonic time at which it ends."""
        self._next_wait_line_at = 0.0
        self._lock = threading.Lock()

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Show the bars during the block, and report any repeated failures at its end."""
        with ExitStack() as stack:
            if self._console:
                from rich.live import Live

                live = Live(console=self._console, get_renderable=self._bars, transient=True)
                stack.enter_context(live)
            stack.callback(self._report_repeats)
            yield

    def waiting(self, path: str, seconds: float) -> None:
        """Show that the run is waiting for a wait or a retry delay to end."""
        now = time.monotonic()
        self._wait = (path, now + seconds)
        if not self._console and now >= self._next_wait_line_at:
            self._next_wait_line_at = now + max(seconds, _SECONDS_BETWEEN_WAIT_LINES)
            self.say(f"{brief(path)}: waiting, {duration_text(seconds)} left")

    def invocation_started(self, invocation: InvocationInfo) -> None:
        self._other_parts = self.look_around(invocation.execution_arn)

    def progressed(self, progress: Progress) -> None:
        # A part knows only of its own items, but the bar is that of the whole map.
        other_parts = self._other_parts
        if other_parts and progress.path == other_parts.path:
            progress = replace(
                other_parts,
                success_count=other_parts.success_count + progress.success_count,
                failure_count=other_parts.failure_count + progress.failure_count,
            )

        now = time.monotonic()
        with self._lock:
            batch = self._batches.get(progress.id)
            if batch is None:
                batch = _BatchMeter(progress, now, progress.finished_count)
                self._batches[progress.id] = batch
            batch.progress = progress

        if self._console:
            return
        printed_at = self._printed_at.get(progress.id)
        is_due = printed_at is None or now - printed_at >= _SECONDS_BETWEEN_LINES
        # A line for each map inside a map's items would flood a log.
        if is_due and not _is_inside_item(progress.path):
            self._printed_at[progress.id] = now
            self.say(f"{brief(progress.path)}: {batch.describe()}")

    def operation_retried(self, operation: OperationInfo) -> None:
        if operation.error:
            self._report_failure(f"attempt {operation.attempts} failed", operation.error)

    def operation_ended(self, operation: OperationInfo) -> None:
        is_top_level = operation.parent_id is None
        if self._other_parts and is_top_level:  # Only a part of the map has ended.
            return
        with self._lock:
            batch = self._batches.pop(operation.id, None)

        if is_top_level and operation.subtype == Kinds.CANCELLATION.subtype:
            self.say("The run was asked to cancel, and is winding up.", "yellow")
        elif is_top_level:
            self._report_repeats()
            self._report_end(operation, batch)
        elif operation.error and operation.error.path == operation.path:
            self._report_failure("failed", operation.error)
        else:
            for error in self.look_up(operation):
                self._report_failure("failed", error)

    def _report_end(self, operation: OperationInfo, batch: _BatchMeter | None) -> None:
        """Print how an operation at the top level has ended."""
        status = operation.status.lower()
        details = ""
        if batch:
            progress = batch.progress
            status = batch_end(
                status, progress.total_count, progress.success_count, progress.failure_count
            )
            details = f", {batch.describe(is_over=True)}"
        style = "" if status == "succeeded" else "red"
        self.say(f"{brief(operation.path)}: {status}{details}{_reason(operation.error)}", style)

    def _report_failure(self, what: str, error: DurableError) -> None:
        """Print a failure if it is the first of its kind, and otherwise count it."""
        frames = [line for line in error.stack_trace.splitlines() if line.startswith("  File ")]
        innermost_frame = frames[-1] if frames else ""
        kind = (error.error_type, innermost_frame)
        now = time.monotonic()
        with self._lock:
            is_first = kind not in self._failures
            repeats = self._failures.setdefault(kind, _Repeats(now))
            if not is_first:
                repeats.unreported_count += 1

        if is_first:
            self.say(f"{brief(error.path)}: {what}{_reason(error)}", "yellow")
            if frames and len(self._failures) <= _MAX_TRACEBACKS:
                self.say(printable(error.stack_trace, keep="\n"), "dim")
        elif now - repeats.reported_at >= _SECONDS_BETWEEN_LINES:
            self._report_repeats()

    def _report_repeats(self) -> None:
        """Print how often each kind of failure has recurred since it was last reported."""
        for (error_type, _), repeats in list(self._failures.items()):
            with self._lock:
                count = repeats.unreported_count
                repeats.unreported_count = 0
                repeats.reported_at = time.monotonic()
            if count:
                times = "once" if count == 1 else f"{count:,} times"
                self.say(f"The same {brief(error_type)} was raised {times} more.", "yellow")

    def invocation_ended(self, invocation: InvocationInfo) -> None:
        # After a part, the next part goes on with the same bar.
        if not self._other_parts:
            with self._lock:
                self._batches.clear()

    def say(self, line: str, style: str = "") -> None:
        """Print a line above the bars. `style` is one of rich's, and applies only on a terminal."""
        if self._console:
            from rich.text import Text

            self._console.print(Text(line, style), soft_wrap=True)
        elif sys.stderr:
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()

    def _bars(self) -> "Table":
        """Return the live part of the display, which rich draws again several times a second."""
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        table = Table.grid(padding=(0, 2))
        with self._lock:
            batches = list(self._batches.values())[:_MAX_BARS]
        for batch in batches:
            progress = batch.progress
            bar = ProgressBar(progress.total_count, progress.finished_count, width=30)
            table.add_row(Text(brief(progress.path, 30)), bar, Text(batch.describe()))
        if self._wait:
            path, ends_at = self._wait
            seconds_left = ends_at - time.monotonic()
            if seconds_left > 0:
                time_left = Text(f"{duration_text(seconds_left)} left")
                table.add_row(Text(brief(path, 30)), Text("waiting"), time_left)
        return table


def _terminal_console() -> "Console | None":
    """Return a console for stderr, or None if that is not a terminal."""
    if not sys.stderr or not sys.stderr.isatty():
        return None

    from rich.console import Console

    console = Console(stderr=True, force_jupyter=False)
    if not console.is_terminal:
        return None
    return console


def _reason(error: DurableError | None) -> str:
    """Return an error in brackets, to follow a status. It is empty if there is no error."""
    if not error:
        return ""
    description = brief(f"{error.error_type}: {error.message}")
    return f" ({description})"


def _is_inside_item(path: str) -> bool:
    return "]/" in path
