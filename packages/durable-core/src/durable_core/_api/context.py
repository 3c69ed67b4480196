"""The `Context` that a handler gets, whose methods start the durable operations."""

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
    """Starts durable operations. A handler, a child context and a branch each get their own.

    An operation stores its outcome. When the handler is replayed after a wait or a crash, the
    operation returns that outcome again, and does not repeat its work. So the code must start the
    same operations, in the same order, in every invocation.

    A duration is a `timedelta` or a number of seconds. Any operation raises `UsageError` if it is
    called inside a step, on another thread, or on a context other than the one that the running
    code was given. In a run that has been cancelled, it may raise `Cancelled`.
    """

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
        """Run a function, store its result, and return it. Replay returns it without running.

        Args:
            fn: The function, which may be async. If it requires an argument, it gets a `StepInfo`.
            name: The step's label in the history and in error messages.
            retry: Decides whether, and after what delay, a failed attempt is followed by another.
            at_most_once: If true, an attempt that a crash has interrupted is not run again. It
                counts as having raised `StepInterruptedError`, and `retry` decides what follows.
            serde: How the result is stored. The default is the handler's serde.
            timeout: How long one attempt may run before it fails with `StepTimeoutError`.
            pure: Declares that the step has no effect outside, and so may safely run twice. It then
                returns without waiting for its result to be stored.
            raises: The exception classes to raise as themselves, in place of `StepError`.

        Returns:
            The function's result, as the serde reads it back.

        Raises:
            StepError: The last attempt has failed, with an exception that `raises` does not list.
            ValueError: The step is both `pure` and `at_most_once`, or `timeout` is not above 0.
        """
        plan = StepPlan(fn, retry, serde, timeout, read_raises(raises) if raises else ())
        return step.step(self._scope, plan, name, at_most_once, pure)

    def wait(self, duration: Duration, *, name: str | None = None) -> None:
        """Suspend the execution for a while. No invocation runs in the meantime.

        Args:
            duration: How long to wait. It is rounded up to whole seconds, and to at least one.
            name: The wait's label in the history and in error messages.

        Raises:
            ValueError: The duration is negative, or longer than 366 days.
        """
        wait.wait(self._scope, duration, name)

    def wait_until(self, when: datetime, *, name: str | None = None) -> None:
        """Suspend the execution until a moment. A moment in the past does not wait.

        Args:
            when: The moment, with a time zone. The wait is rounded up to whole seconds, so it never
                ends early. If it is more than 366 days ahead, the run fails with `LimitError`.
            name: The wait's label in the history and in error messages.

        Raises:
            TypeError: `when` is not a `datetime`.
            ValueError: `when` has no time zone.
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
            name: This operation's label in the history and in error messages.

        Returns:
            The name of the run.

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

        Each call is one operation, and replay does not store the value again.

        Args:
            value: The state, which is written as plain JSON of at most 64 KiB. If it cannot be, the
                run fails with `SerializationError`.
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
        """Open a callback, which a person or another system can answer by its id.

        This does not wait. The callback's `result()` does, and raises if it fails or times out.

        Args:
            name: The callback's label in the history and in error messages.
            timeout: How long the answer may take. By default there is no limit.
            heartbeat_timeout: How long the callback may go without a heartbeat.
            serde: Reads the answer. By default the answer is returned as text.

        Returns:
            The open callback.

        Raises:
            ValueError: A timeout is negative, or longer than the service allows.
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

        Args:
            submit: A function that sends the callback's id to whoever should answer.
            name: The operation's label in the history and in error messages.
            timeout: How long the answer may take. By default there is no limit.
            heartbeat_timeout: How long the callback may go without a heartbeat.
            retry: Decides whether `submit` is tried again after it has raised.
            serde: Reads the answer. By default the answer is returned as text.

        Returns:
            The answer, or None if it is empty.

        Raises:
            CallbackFailedError: The callback was answered with a failure.
            CallbackTimeoutError: No answer came within `timeout`.
            CallbackHeartbeatError: No heartbeat came within `heartbeat_timeout`.
            CallbackError: `serde` cannot read the answer.
            StepError: The last attempt at `submit` has failed.
        """
        options = callback.callback_options(timeout, heartbeat_timeout)
        return callback.wait_for_callback(self._scope, submit, name, options, retry, serde or TEXT)

    @overload
    def inbox(self, name: str, *, serde: None = ...) -> Inbox[str]: ...
    @overload
    def inbox(self, name: str, *, serde: Serde[T]) -> Inbox[T]: ...
    def inbox(self, name: str, *, serde: Serde[Any] | None = None) -> Inbox[Any]:
        """Open an inbox, which takes any number of messages from `run.send`.

        The inbox closes when this context ends. A second call with its name gives the same inbox.

        Args:
            name: The name that senders address their messages to.
            serde: Reads each message. By default a message is returned as text.

        Returns:
            The open inbox.

        Raises:
            TypeError: `name` is empty, or is not text.
            UsageError: This context is virtual, or is a branch of a flat map.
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

        Args:
            function: The function's name or ARN. A durable function needs its version or alias, as
                in "billing:live".
            payload: The function's input.
            name: The operation's label in the history and in error messages.
            tenant_id: The tenant to invoke it for, if the function isolates tenants.
            payload_serde: Writes the payload. The default is plain JSON.
            result_serde: Reads the result. The default is plain JSON.

        Returns:
            The function's result, or None if it has none.

        Raises:
            InvokeError: The function failed, timed out, was stopped or does not exist, or its
                result cannot be read.
            ValueError: Lambda would refuse the name or the tenant id, or the function is in another
                account or Region.
        """
        future = invoke.start_invoke(
            self._scope,
            function,
            payload,
            name,
            tenant_id,
            payload_serde or PLAIN,
            result_serde or PLAIN,
        )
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
        """Invoke another Lambda function, and go on without waiting for it.

        Args:
            function: The function's name or ARN. A durable function needs its version or alias.
            payload: The function's input.
            name: The operation's label in the history and in error messages.
            tenant_id: The tenant to invoke it for, if the function isolates tenants.
            payload_serde: Writes the payload. The default is plain JSON.
            result_serde: Reads the result. The default is plain JSON.

        Returns:
            A future, whose `result()` waits for the function and raises `InvokeError` if it fails.

        Raises:
            ValueError: Lambda would refuse the name or the tenant id, or the function is in another
                account or Region.
        """
        return invoke.start_invoke(
            self._scope,
            function,
            payload,
            name,
            tenant_id,
            payload_serde or PLAIN,
            result_serde or PLAIN,
            may_be_raced=True,
        )

    def wait_any(
        self, futures: Iterable[F], *, timeout: Duration | None = None, name: str | None = None
    ) -> F | None:
        """Suspend until one of several callbacks or invokes ends, or an inbox has a message.

        The winner is stored, so replay picks the same one. The other futures stay usable.

        Args:
            futures: What `create_callback`, `start_invoke` and `inbox` have returned.
            timeout: How long to wait. By default there is no limit.
            name: The operation's label in the history and in error messages.

        Returns:
            The future whose answer arrived first, even if that is a failure. In a tie, it is the
            earlier one in `futures`. If the timeout passes first, the result is None.

        Raises:
            TypeError: One of `futures` is not a `Future`.
            ValueError: `futures` is empty.
            UsageError: A future was started in another branch.
        """
        self._scope.check_usable()
        contenders = list(futures)
        for future in contenders:
            if not isinstance(future, Future):
                raise TypeError(
                    "wait_any takes what create_callback, start_invoke and inbox return, "
                    f"not a {type(future).__name__}."
                )
            future.__durable__.check_owner(self._scope.routine)
        index = race_futures(self._scope, contenders, timeout, name)
        if index is None:
            return None
        return contenders[index]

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

        Args:
            payload: The new execution's input, which is sent as plain JSON.
            name: The operation's label in the history and in error messages.
            function: The function to invoke. The default is the version that is running.
            tenant_id: The tenant to invoke it for. The default is this execution's tenant.
            with_level: Whether to add a key to the payload, from which the new execution reads its
                `recursive_level`.

        Returns:
            The result of the new execution.

        Raises:
            InvokeError: The new execution failed, timed out or was stopped.
            ValueError: The payload equals this execution's input, or `with_level` is set and the
                payload is not a JSON object.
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
        """Group operations, and store their result as one. Replay then skips the whole group.

        A result over 256 KiB is not stored. Replay rebuilds it by calling `fn` again, whose
        operations then return their stored results.

        Args:
            fn: A function that gets a context of its own, and must use only that one.
            name: The child context's label in the history and in error messages.
            virtual: If true, the child context has no record of its own. That saves one operation,
                but `fn` is called in every invocation.
            summary: Returns the text that the history shows for a result that is too large.
            serde: How the result is stored. The default is the handler's serde.
            raises: The exception classes to raise as themselves, in place of `ChildContextError`.

        Returns:
            The function's result, as the serde reads it back.

        Raises:
            ChildContextError: `fn` raised an exception that `raises` does not list.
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
        """Call a function again and again until something is ready, and suspend between the calls.

        Args:
            check: Gets the last state, and returns the next. If it requires a second argument, it
                also gets the number of the attempt, counted from 1.
            initial: The state that the first check gets.
            poll: A `Poll`, or a function `(state, attempt)` that returns the delay before the next
                check, or None to stop.
            name: The operation's label in the history and in error messages.
            serde: How the state is stored. The default is the handler's serde.

        Returns:
            The final state.

        Raises:
            ConditionError: `check` or `poll` raised, or the `Poll` ran out of attempts.
        """
        from durable_core._operations.condition import wait_for_condition

        return wait_for_condition(self._scope, check, initial, poll, name, serde)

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
        """Run a group of operations, and run the whole group afresh if it raises.

        Args:
            body: A function that gets a context of its own. If it requires a second argument, it
                also gets the number of the attempt, counted from 1.
            name: The operation's label in the history and in error messages.
            retry: Decides whether, and after what delay, a failed attempt is followed by another.
                A `CompensationError` is never retried.
            serde: How the result is stored. The default is the handler's serde.

        Returns:
            The result of the attempt that succeeded.

        Raises:
            ChildContextError: The last attempt has failed.
        """
        require_callable(body, "with_retry")

        def attempt(scope: Scope, number: int) -> Any:
            return bind(body, Context(scope), extra=number)()

        return run_with_retry(self._scope, attempt, name, retry, serde)

    def compensating(self) -> "Compensation":
        """Return a `with` block whose undo steps run, newest first, if the block raises.

        Call `add` on it after each step that may have to be undone. Once the undo steps have run,
        the block's error propagates. If one of them has failed, `CompensationError` replaces it.
        """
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
        """Add an undo step. If the block fails, it runs before those that were added earlier.

        Args:
            fn: The function to run as a step. If it requires an argument, it gets a `StepInfo`.
                Its result is ignored.
            name: The undo step's label in the history and in error messages.
            retry: Decides whether, and after what delay, a failed attempt is followed by another.

        Raises:
            UsageError: The call was made inside a step, or inside another context than the block's.
        """
        require_callable(fn, "undo.add")
        self._check_caller()
        self._undos.add_step(fn, name, retry)

    def add_child(self, fn: Callable[[Context], object], *, name: str | None = None) -> None:
        """Add an undo that runs in a child context, so that it may invoke or wait.

        Args:
            fn: A function that gets a context of its own. The undo counts as failed if it raises,
                or if it returns a batch with failed items.
            name: The undo's label in the history and in error messages.

        Raises:
            UsageError: The call was made inside a step, or inside another context than the block's.
        """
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
