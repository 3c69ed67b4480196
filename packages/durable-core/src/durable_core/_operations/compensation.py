"""Compensation undoes the finished part of a block that fails."""

from collections.abc import Callable
from functools import partial

from durable_core._basics.errors import ChildContextError, FatalError, StepError
from durable_core._basics.failure import add_note
from durable_core._basics.retry import RetryStrategy
from durable_core._basics.signals import is_cancellation, is_debugger_quit
from durable_core._engine.scope import Scope
from durable_core._operations.attempt import StepPlan
from durable_core._operations.child import CHILD, ContextSlot, run_child
from durable_core._operations.step import step


class _Discard:
    """Nobody reads an undo step's result, so it must not be able to fail the step."""

    def dumps(self, value: object) -> str:
        return "null"

    def loads(self, text: str) -> None:
        return None


class UndoStack:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._undos: list[Callable[[], object]] = []

    def add_step(self, fn: Callable[..., object], name: str | None, retry: RetryStrategy) -> None:
        self._add(partial(step, self._scope, StepPlan(fn, retry, _Discard()), name))

    def add_child(self, body: Callable[[Scope], object], name: str | None) -> None:
        self._add(
            lambda: run_child(ContextSlot.reserve(self._scope, CHILD, name), body, _Discard())
        )

    def unwind(self, error: BaseException | None) -> None:
        """Run the undos, newest first, if `error` is a failure of the block's own."""
        if error is None or isinstance(error, FatalError) or is_debugger_quit(error):
            return
        if not (isinstance(error, Exception) or is_cancellation(error)):
            return
        for undo in reversed(self._undos):
            try:
                undo()
            except (StepError, ChildContextError) as failed:
                add_note(error, f"While undoing, {failed}")

    def _add(self, undo: Callable[[], object]) -> None:
        # An undo added inside a step or a child would be missing on replay, which skips them.
        self._scope.check_usable()
        self._undos.append(undo)
