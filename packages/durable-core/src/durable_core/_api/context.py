"""The context: the typed, public face of the operations."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from types import TracebackType
from typing import Any, NoReturn, Self, TypeVar, Unpack, overload

from durable_core._api.base_context import BaseContext
from durable_core._api.options import (
    CallbackOptions,
    InvokeOptions,
    PollOptions,
    RetryOptions,
    StepOptions,
    Submit,
    SubmitOptions,
)
from durable_core._basics.calling import bind, require_callable
from durable_core._basics.delays import DEFAULT_RETRY, Duration, PollStrategy, RetryStrategy
from durable_core._engine.scope import Scope
from durable_core._history.ids import Kinds
from durable_core._operations import callback, child, invoke, state, step, wait
from durable_core._operations.callback import Callback
from durable_core._operations.future import Future, race_futures
from durable_core._operations.inbox import Cursor, Inbox
from durable_core._operations.raising import Raises, read_raises
from durable_core._operations.step import StepInfo, StepPlan
from durable_core._operations.undo import UndoStack
from durable_core._operations.with_retry import run_with_retry
from durable_core._serde import TEXT, Serde
from durable_core._serde.plain import PLAIN

T = TypeVar("T")
F = TypeVar("F", bound=Future[Any])


class Context(BaseContext):
    """Starts durable operations. A handler, a child context and a branch each get their own."""

    @overload
    def step(self, fn: Callable[[], Awaitable[T]], **options: Unpack[StepOptions[T]]) -> T: ...
    @overload
    def step(
        self, fn: Callable[[StepInfo], Awaitable[T]], **options: Unpack[StepOptions[T]]
    ) -> T: ...
    @overload
    def step(self, fn: Callable[[], T], **options: Unpack[StepOptions[T]]) -> T: ...
    @overload
    def step(self, fn: Callable[[StepInfo], T], **options: Unpack[StepOptions[T]]) -> T: ...
    def step(
        self,
        fn: Callable[..., Any],
        *,
        name: str | None = None,
        retry: RetryStrategy = DEFAULT_RETRY,
        at_most_once: bool = False,
        serde: Serde[Any] | None = None,
        timeout: Duration | None = None,
        pure: bool = False,
        raises: Raises = (),
    ) -> Any:
        """Run `fn` and return its result once that is stored. Replay returns it without running.

        `retry` judges each attempt that raises, or that runs past `timeout` seconds.
        An attempt that a crash interrupts runs again, unless it is `at_most_once`.
        A `pure` step has no effect outside, so it does not wait for its result to be stored.
        A failure of a class in `raises` is raised as that class, and any other as `StepError`.
        """
        plan = StepPlan(fn, retry, serde, timeout, read_raises(raises) if raises else ())
        return step.step(self._scope, plan, name, at_most_once, pure)

    def wait(self, duration: Duration, *, name: str | None = None) -> None:
        """Suspend for a `timedelta` or a number of seconds. No invocation runs meanwhile."""
        wait.wait(self._scope, duration, name)

    def wait_until(self, when: datetime, *, name: str | None = None) -> None:
        """Suspend until `when`, which must have a time zone. A moment in the past does not wait.

        The wait is rounded up to whole seconds, so it never ends early. If `when` is more than 366
        days ahead, the run fails with `LimitError`.
        """
        wait.wait_until(self._scope, when, name)

    def spawn(
        self,
        function: str,
        payload: Any = None,
        *,
        run_name: str | None = None,
        name: str | None = None,
    ) -> str:
        """Start another run once, and return its name without waiting for it.

        That run is independent: it outlives this one, and its failure is its own.

        Args:
            function: A durable function. On AWS it needs its alias or version, as in "mail:live".
            payload: The run's input, which is sent as plain JSON.
            run_name: The run's name. By default one is derived from this operation. If a run has
                this name and the same input, no other is started.
            name: The name of this operation.

        Raises:
            StepError: The run was refused, because the function does not exist, a permission is
                missing, or a run with that name has another input.
        """
        from durable_core._operations.spawn import spawn

        return spawn(self._scope, function, payload, run_name, name)

    def continue_as_new(self, payload: Any, *, function: str | None = None) -> NoReturn:
        """End this execution, and go on in a new one with an empty history and a new timeout.

        Call it on the handler's own context. It runs no undo step. The state, unreceived messages,
        recent message ids and a pending cancellation carry over. If they do not fit an input and
        the handler has no `blobs`, the run fails with `LimitError`, and no successor starts.

        Args:
            payload: The next execution's input, which is sent as plain JSON.
            function: The function and alias to go on in. The default is the alias by which this
                execution was started, so that the next one runs the newest code. If Lambda does
                not tell that, the run fails with `UsageError`.
        """
        from durable_core._operations.continuing import continue_as_new

        raise continue_as_new(self._scope, payload, function)

    def set_state(self, value: object) -> None:
        """Publish how far the run has got. Once this returns, `run.state` is `value`.

        `value` is written as plain JSON, of at most 64 KiB. If it cannot be, the run fails with
        `SerializationError`. Each call is one operation, and replay does not store it again.
        """
        state.set_state(self._scope, value)

    @overload
    def create_callback(
        self, *, serde: None = ..., **options: Unpack[CallbackOptions]
    ) -> Callback[str]: ...
    @overload
    def create_callback(
        self, *, serde: Serde[T], **options: Unpack[CallbackOptions]
    ) -> Callback[T]: ...
    def create_callback(
        self,
        *,
        name: str | None = None,
        timeout: Duration | None = None,
        heartbeat_timeout: Duration | None = None,
        serde: Serde[Any] | None = None,
    ) -> Callback[Any]:
        """Open a callback. Its failure or timeout is raised by `result()`, never here.

        It times out after `timeout`, or when no heartbeat has come for `heartbeat_timeout`.
        The answer is text, unless `serde` reads it.
        """
        return callback.create_callback(
            self._scope,
            callback.find_call_site(self._scope),
            name=name,
            timeout=timeout,
            heartbeat_timeout=heartbeat_timeout,
            serde=serde,
        )

    @overload
    def wait_for_callback(
        self, submit: Submit, *, serde: None = ..., **options: Unpack[SubmitOptions]
    ) -> str | None: ...
    @overload
    def wait_for_callback(
        self, submit: Submit, *, serde: Serde[T], **options: Unpack[SubmitOptions]
    ) -> T | None: ...
    def wait_for_callback(
        self,
        submit: Submit,
        *,
        name: str | None = None,
        timeout: Duration | None = None,
        heartbeat_timeout: Duration | None = None,
        retry: RetryStrategy = DEFAULT_RETRY,
        serde: Serde[Any] | None = None,
    ) -> Any:
        """Open a callback, pass its id to `submit` in a step, and suspend until it is answered.

        `retry` is for `submit`. The other options are those of `create_callback`.
        """
        options = callback.callback_options(timeout, heartbeat_timeout)
        return callback.wait_for_callback(self._scope, submit, name, options, retry, serde or TEXT)

    @overload
    def inbox(self, name: str, *, serde: None = ...) -> Inbox[str]: ...
    @overload
    def inbox(self, name: str, *, serde: Serde[T]) -> Inbox[T]: ...
    def inbox(self, name: str, *, serde: Serde[Any] | None = None) -> Inbox[Any]:
        """Take any number of messages, which anyone sends with `run.send`, until this context ends.

        They are text, unless `serde` reads them. A second call gives the same inbox.
        """
        self._scope.check_usable()
        cursor = Cursor.of(self._scope, name)
        cursor.open(self._scope.routine)
        return Inbox(cursor, serde or TEXT)

    @overload
    def invoke(
        self,
        function: str,
        payload: Any = ...,
        *,
        result_serde: None = ...,
        **options: Unpack[InvokeOptions],
    ) -> Any: ...
    @overload
    def invoke(
        self,
        function: str,
        payload: Any = ...,
        *,
        result_serde: Serde[T],
        **options: Unpack[InvokeOptions],
    ) -> T | None: ...
    def invoke(
        self,
        function: str,
        payload: Any = None,
        *,
        name: str | None = None,
        tenant_id: str | None = None,
        payload_serde: Serde[Any] | None = None,
        result_serde: Serde[Any] | None = None,
    ) -> Any:
        """Invoke another Lambda function, and suspend until it returns.

        Name a durable one with its version or alias. The payload and the result are plain JSON,
        unless their serdes say otherwise. If it fails, this raises `InvokeError`.
        """
        serdes = payload_serde or PLAIN, result_serde or PLAIN
        future = invoke.start_invoke(self._scope, function, payload, name, tenant_id, *serdes)
        return future.result()

    @overload
    def start_invoke(
        self,
        function: str,
        payload: Any = ...,
        *,
        result_serde: None = ...,
        **options: Unpack[InvokeOptions],
    ) -> Future[Any]: ...
    @overload
    def start_invoke(
        self,
        function: str,
        payload: Any = ...,
        *,
        result_serde: Serde[T],
        **options: Unpack[InvokeOptions],
    ) -> Future[T]: ...
    def start_invoke(
        self,
        function: str,
        payload: Any = None,
        *,
        name: str | None = None,
        tenant_id: str | None = None,
        payload_serde: Serde[Any] | None = None,
        result_serde: Serde[Any] | None = None,
    ) -> Future[Any]:
        """Start an `invoke` and go on. Its failure is raised by `result()`, never here."""
        serdes = payload_serde or PLAIN, result_serde or PLAIN
        return invoke.start_invoke(
            self._scope, function, payload, name, tenant_id, *serdes, may_be_raced=True
        )

    def wait_any(
        self, futures: Iterable[F], *, timeout: Duration | None = None, name: str | None = None
    ) -> F | None:
        """Suspend until a callback or an invoke ends, or an inbox has a message. Return that one.

        It returns None if `timeout` passes first. The winner is stored, even one that has failed,
        and the others stay usable.
        """
        self._scope.check_usable()
        given = list(futures)
        for future in given:
            if not isinstance(future, Future):
                raise TypeError(
                    "wait_any takes what create_callback, start_invoke and inbox return, "
                    f"not a {type(future).__name__}."
                )
            future.__durable__.check_owner(self._scope.routine)
        index = race_futures(self._scope, given, timeout, name)
        return None if index is None else given[index]

    def recurse(
        self,
        payload: Any,
        *,
        name: str | None = None,
        function: str | None = None,
        tenant_id: str | None = None,
        with_level: bool = False,
    ) -> Any:
        """Invoke this function with another payload, as an execution with quotas of its own.

        `with_level` adds a key to the payload, from which the callee gets `recursive_level`.
        """
        return invoke.recurse(self._scope, payload, name, function, tenant_id, with_level)

    def run_in_child_context(
        self,
        fn: Callable[["Context"], T],
        *,
        name: str | None = None,
        virtual: bool = False,
        summary: Callable[[T], str] | None = None,
        serde: Serde[T] | None = None,
        raises: Raises = (),
    ) -> T:
        """Run `fn` with a context of its own. A `virtual` one is not recorded itself.

        A result over 256 KiB is not stored, only its `summary`: replay runs `fn` to rebuild it.
        `raises` is as for a step.
        """
        require_callable(fn, "run_in_child_context")
        listed = read_raises(raises)
        kind = Kinds.VIRTUAL if virtual else Kinds.CHILD
        slot = child.ContextSlot.reserve(self._scope, kind, name)
        return child.run_child(
            slot, lambda scope: fn(Context(scope)), serde, summary, raises=listed, known_by=fn
        )

    @overload
    def wait_for_condition(
        self, check: Callable[[T], T | Awaitable[T]], **options: Unpack[PollOptions[T]]
    ) -> T: ...
    @overload
    def wait_for_condition(
        self, check: Callable[[T, int], T | Awaitable[T]], **options: Unpack[PollOptions[T]]
    ) -> T: ...
    def wait_for_condition(
        self,
        check: Callable[..., Any],
        *,
        initial: Any,
        poll: PollStrategy[Any],
        name: str | None = None,
        serde: Serde[Any] | None = None,
    ) -> Any:
        """Run `check` on the last state, suspending between checks, until `poll` is content.

        The first check gets `initial`, and each returns the next state. `poll` is a `Poll`, or a
        function `(state, attempt)` that returns a delay, or None to stop.
        """
        return wait.wait_for_condition(self._scope, check, initial, poll, name, serde)

    @overload
    def with_retry(
        self, body: Callable[["Context"], T], **options: Unpack[RetryOptions[T]]
    ) -> T: ...
    @overload
    def with_retry(
        self, body: Callable[["Context", int], T], **options: Unpack[RetryOptions[T]]
    ) -> T: ...
    def with_retry(
        self,
        body: Callable[..., Any],
        *,
        name: str | None = None,
        retry: RetryStrategy = DEFAULT_RETRY,
        serde: Serde[Any] | None = None,
    ) -> Any:
        """Run a block of operations, and run the whole block afresh if it raises.

        `body(ctx[, attempt])` gets a context of its own, and `retry` judges what it raises.
        """
        require_callable(body, "with_retry")

        def attempt(scope: Scope, number: int) -> Any:
            return bind(body, Context(scope), extra=number)()

        return run_with_retry(self._scope, attempt, name, retry, serde)

    def compensating(self) -> "Compensation":
        """A `with` block whose undo steps run, newest first, if it raises."""
        return _PlainCompensation(self._scope)


class Compensation(ABC):
    """The undo steps of a `ctx.compensating()` block."""

    # This is the contract for plain blocks and async ones. It collects undo steps in `_undos`.
    # A subclass says who may add one, and runs them in `_scope` when its block fails.

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._undos = UndoStack(scope)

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
        self._check_caller()
        self._undos.add_step(fn, name, retry)

    def add_child(self, fn: Callable[[Context], object], *, name: str | None = None) -> None:
        """Like `add`, but `fn` gets a context of its own, so that it may invoke or wait."""
        require_callable(fn, "undo.add_child")
        self._check_caller()
        self._undos.add_child(lambda scope: fn(Context(scope)), name)

    @abstractmethod
    def _check_caller(self) -> None:
        """Raise `UsageError` unless the running code may add an undo step to this block."""

    @abstractmethod
    def __enter__(self) -> Self: ...

    @abstractmethod
    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None: ...


class _PlainCompensation(Compensation):
    """The undo steps of a `with` block in plain code."""

    def _check_caller(self) -> None:
        # An undo added inside a step or a child would be missing on replay, which skips them.
        self._scope.check_usable()

    def __enter__(self) -> Self:
        self._undos.enter(self._scope.routine.provenance)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._undos.leave(self._scope.routine.provenance)
        self._undos.unwind(self._scope, error)
