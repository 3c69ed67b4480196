"""The undo steps of a compensating block, and the error that it raises if one of them fails."""

from collections.abc import Callable
from functools import partial

from durable_core._basics.delays import RetryStrategy
from durable_core._basics.errors import (
    ChildContextError,
    CompensationError,
    DurableError,
    FatalError,
    NonDeterminismError,
    StepError,
    is_cancellation,
    is_debugger_quit,
    with_origins,
)
from durable_core._basics.failure import describe, is_failed_undo
from durable_core._engine.scope import Scope
from durable_core._history.ids import Kinds
from durable_core._history.records import Provenance
from durable_core._operations.child import ContextSlot, run_child
from durable_core._operations.step import StepPlan, step
from durable_core._operations.undo_marks import UndoMark


class _UndoResult:
    """The serde of an undo step, which stores whether an earlier undo step of the block has failed.

    It ignores the function's value. Nobody reads that, so it must not be able to fail the step.
    """

    def __init__(self, follows_failure: bool) -> None:
        self._follows_failure = follows_failure

    def dumps(self, value: object) -> str:
        if self._follows_failure:
            return "true"
        return "null"

    def loads(self, text: str) -> object:
        if text == "true":
            return True
        return None


class UndoStack:
    """The undo steps of one compensating block.

    If one fails, the block raises `CompensationError`. But in formats 1 and 2 it raised its own
    error, and a run that has gone on from there must replay in the same way. So we leave two marks
    that those formats never stored:

    - An undo step that fails has a mark in its error.
    - An undo step that succeeds after another has failed stores `true`.

    If a block has a failure but neither mark, an earlier release ran all of its undo steps.
    """

    def __init__(self, scope: Scope) -> None:
        self._undos: list[Callable[[Scope, _UndoResult], object]] = []
        scope.blocks += 1
        self.key = f"{scope.next_id[:16]}-{scope.blocks}"

    def add_step(self, fn: Callable[..., object], name: str | None, retry: RetryStrategy) -> None:
        """Add an undo that runs `fn` as a step."""
        self._undos.append(lambda scope, serde: step(scope, StepPlan(fn, retry, serde), name))

    def add_child(self, body: Callable[[Scope], object], name: str | None) -> None:
        """Add an undo that runs `body` in a child context."""

        def undo(scope: Scope, serde: _UndoResult) -> object:
            slot = ContextSlot.reserve(scope, Kinds.CHILD, name)
            return run_child(slot, partial(_run_undo_child, body), serde)

        self._undos.append(undo)

    def enter(self, provenance: Provenance) -> None:
        """Note that the operations which start from now on lie in this block."""
        provenance.blocks += (self.key,)

    def leave(self, provenance: Provenance) -> None:
        """Note that the operations which start from now on lie outside this block."""
        provenance.blocks = tuple(key for key in provenance.blocks if key != self.key)

    def unwind(self, scope: Scope, error: BaseException | None) -> None:
        """Run the undos, newest first, if `error` is a failure of the block's own.

        If any of them fails, raise `CompensationError`, or make that the cause of a cancellation.
        """
        if error is None:
            self._check_not_undone(scope)
        if error is None or isinstance(error, FatalError) or not _is_own_failure(error):
            return
        if not self._undos:
            return
        undo_mark = UndoMark(scope, self.key)
        failures, has_mark = self._run_undos(scope, undo_mark)
        if not failures:
            return

        failed = _compensation_error(failures, error)
        if not undo_mark.was_closed_earlier:
            _log_error(scope, failed)
        if not has_mark:
            return  # An earlier release went on with the block's own error, so replay does too.
        if is_cancellation(error):
            failed.__cause__ = error.__cause__  # An inner block may have put its own error there.
            error.__cause__ = failed
        else:
            raise failed from error

    def _run_undos(self, scope: Scope, undo_mark: UndoMark) -> tuple[list[DurableError], bool]:
        """Run the undo steps. Return their errors, and whether any has a mark of today's format."""
        routine = scope.routine
        outer_block = routine.provenance.undoes
        outer_undo_id = routine.undo_id
        was_cancellable = routine.is_cancellable
        routine.provenance.undoes = self.key
        routine.is_cancellable = False
        failures: list[DurableError] = []
        has_mark = False
        try:
            for undo in reversed(self._undos):
                undo_id = scope.next_id
                routine.undo_id = undo_id
                if routine.journal.get(undo_id) is None:
                    scope.check_usable()
                    undo_mark.open()
                try:
                    if undo(scope, _UndoResult(follows_failure=bool(failures))):
                        has_mark = True
                except (StepError, ChildContextError) as failure:
                    failures.append(failure)
                    record = routine.journal.get(undo_id)
                    if record is None or is_failed_undo(record.error):
                        has_mark = True
            undo_mark.close()
        finally:
            routine.provenance.undoes = outer_block
            routine.undo_id = outer_undo_id
            routine.is_cancellable = was_cancellable
        return failures, has_mark

    def _check_not_undone(self, scope: Scope) -> None:
        """Abort if this block was undone, but now runs to its end because its code was fixed."""
        routine = scope.routine
        if not (self._undos and routine.invocation.runner.is_local):
            return
        record = routine.journal.get(scope.next_id)
        if record and record.facts.get("Undoes") == self.key:
            error = NonDeterminismError(
                f"{record.facts['Path']} has undone a block that today's code runs to its end. "
                "That block must start anew."
            )
            raise routine.abort(with_origins(error, [(scope.next_id, 0)]))


def _run_undo_child(body: Callable[[Scope], object], scope: Scope) -> None:
    """Run the function of an undo child. Nobody reads its value, so a failed batch in it raises."""
    _raise_for_failures(scope.routine.call(scope, partial(body, scope)))


def _raise_for_failures(value: object) -> None:
    """Raise if `value` is a batch with failed items, or a plain collection that holds one."""
    members: list[object] = [value]
    if isinstance(value, dict):
        members += value.values()
    elif isinstance(value, list | tuple):
        members += value
    for member in members:
        # Core cannot import `BatchResult`, so it knows one by this method.
        check = getattr(type(member), "raise_for_failures", None)
        if check is not None:
            check(member)


def _is_own_failure(error: BaseException) -> bool:
    return is_cancellation(error) or (isinstance(error, Exception) and not is_debugger_quit(error))


def _compensation_error(failures: list[DurableError], original: BaseException) -> CompensationError:
    reasons = "; ".join(str(failure) for failure in failures)
    error = CompensationError(
        f"A block was not fully undone: {reasons}. The block had raised {describe(original)}."
    )
    error.failures = tuple(failures)
    return error


def _log_error(scope: Scope, error: CompensationError) -> None:
    from durable_core._engine.logger import ReplayLogger  # logging is slow to import

    logger = ReplayLogger(scope.routine.invocation, scope.identity, lambda: scope.is_replaying)
    logger.error("%s", error)
