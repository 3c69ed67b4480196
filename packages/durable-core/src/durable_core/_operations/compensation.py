"""Compensation undoes the finished part of a block that fails."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, overload

from durable_core._calling import require_callable
from durable_core._errors import FatalError, StepError
from durable_core._operations.step import StepInfo, step
from durable_core._retry import DEFAULT_RETRY, RetryStrategy
from durable_core._scope import Scope


class _Discard:
    """Nobody reads an undo step's result, so it must not be able to fail the step."""

    def dumps(self, value: object) -> str:
        return "null"

    def loads(self, text: str) -> None:
        return None


class Compensation:
    """The undo steps of a `with ctx.compensating()` block."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._undos: list[tuple[Callable[..., object], str | None, RetryStrategy]] = []

    @overload
    def add(
        self, fn: Callable[[], object], *, name: str | None = ..., retry: RetryStrategy = ...
    ) -> None: ...
    @overload
    def add(
        self,
        fn: Callable[[StepInfo], object],
        *,
        name: str | None = ...,
        retry: RetryStrategy = ...,
    ) -> None: ...
    def add(
        self,
        fn: Callable[..., Any],
        *,
        name: str | None = None,
        retry: RetryStrategy = DEFAULT_RETRY,
    ) -> None:
        """Run `fn` as a step if the block fails, before the undo steps that were added earlier."""
        require_callable(fn, "undo.add")
        # An undo added inside a step or a child would be missing on replay, which skips them.
        self._scope.check_usable()
        self._undos.append((fn, name, retry))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not isinstance(error, Exception) or isinstance(error, FatalError):
            return
        for fn, name, retry in reversed(self._undos):
            try:
                step(self._scope, fn, name, retry, False, _Discard())
            except StepError as failed:
                error.add_note(f"While undoing, {failed}")
