"""Compensation undoes the finished part of a block that fails."""

from collections.abc import Callable

from durable_core._basics.errors import ChildContextError, FatalError, StepError
from durable_core._basics.failure import add_note
from durable_core._basics.retry import RetryStrategy
from durable_core._basics.signals import is_cancellation, is_debugger_quit
from durable_core._engine.scope import Scope
from durable_core._history.survey import UndoBlock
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
        self._undos: list[Callable[[Scope], object]] = []
        self._survey = survey = scope.strand.invocation.survey
        if survey:
            own = scope.identity
            self._block = UndoBlock(own.id if own.kind.type else own.parent_id, survey.position)
            survey.blocks.append(self._block)

    def add_step(self, fn: Callable[..., object], name: str | None, retry: RetryStrategy) -> None:
        self._add(lambda scope: step(scope, StepPlan(fn, retry, _Discard()), name))

    def add_child(self, body: Callable[[Scope], object], name: str | None) -> None:
        self._add(
            lambda scope: run_child(ContextSlot.reserve(scope, CHILD, name), body, _Discard())
        )

    def unwind(self, scope: Scope, error: BaseException | None) -> None:
        """Run the undos, newest first, if `error` is a failure of the block's own."""
        if isinstance(error, FatalError) or (error is not None and not _is_own_failure(error)):
            return
        if self._survey:
            self._block.closed = self._survey.position
        if error is None:
            return
        for undo in reversed(self._undos):
            try:
                undo(scope)
            except (StepError, ChildContextError) as failed:
                note = f"While undoing, {failed}"
                if note not in vars(error).get("__notes__", ()):  # async code may unwind again
                    add_note(error, note)
            finally:
                if self._survey:
                    self._block.undone = self._survey.position

    def _add(self, undo: Callable[[Scope], object]) -> None:
        self._undos.append(undo)
        if self._survey:
            self._block.has_undos = True


def _is_own_failure(error: BaseException) -> bool:
    return is_cancellation(error) or (isinstance(error, Exception) and not is_debugger_quit(error))
