"""The context of async code. Each method starts the operation of the same name in `Context`.

A method only describes its operation, as an `OperationCall`, and hands that to the nursery.
"""

import sys
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, Unpack, cast, overload

from durable_core import Context, Duration, Serde, StepInfo, UsageError
from durable_core.extend.operations import (
    TEXT,
    BaseAsyncContext,
    Cursor,
    Raises,
    Scope,
    copy_state,
    create_callback,
    find_call_site,
    has_moment_passed,
    race,
    scope_of,
)
from durable_core.extend.operations import options as kw
from durable_parallel._asyncio.calls import OperationCall, title_of
from durable_parallel._asyncio.compensation import AsyncCompensation
from durable_parallel._asyncio.futures import AsyncCallback, AsyncFuture, Started
from durable_parallel._asyncio.given import GivenValues, given_values
from durable_parallel._asyncio.inbox import AsyncInbox

if TYPE_CHECKING:
    from durable_parallel._asyncio.nursery import Nursery

T = TypeVar("T")
F = TypeVar("F", bound=Awaitable[Any])

_async_twins: dict[type, type] = {}
"""For each subclass of `Context`, the class that an async function gets in its place."""


class AsyncContext(BaseAsyncContext):
    """The context that an async handler, child or branch gets. Its operations are awaitable.

    It has the operations of `Context`, with the same options. An operation starts, and takes its
    place in the history, when it is called. Its failure is raised when it is awaited.
    """

    def __init_subclass__(cls, twin_of: type | None = None) -> None:
        """Register the subclass as what an async function gets in place of a `twin_of`."""
        if twin_of is not None:
            _async_twins[twin_of] = cls

    @overload
    def step(
        self, fn: Callable[[], Awaitable[T]], **options: Unpack[kw.StepOptions[T]]
    ) -> Started[T]: ...
    @overload
    def step(
        self, fn: Callable[[StepInfo], Awaitable[T]], **options: Unpack[kw.StepOptions[T]]
    ) -> Started[T]: ...
    @overload
    def step(self, fn: Callable[[], T], **options: Unpack[kw.StepOptions[T]]) -> Started[T]: ...
    @overload
    def step(
        self, fn: Callable[[StepInfo], T], **options: Unpack[kw.StepOptions[T]]
    ) -> Started[T]: ...
    def step(self, fn: Callable[..., Any], **options: Any) -> Started[Any]:
        """Run a function as a step, and store its result. See `Context.step`.

        Args:
            fn: Called with no argument, or with a `StepInfo`. An async function runs on this
                event loop, and a plain one on a thread.
            **options: `name`, `retry`, `at_most_once`, `serde`, `timeout`, `pure` and `raises`.

        Raises:
            StepError: If the step has failed and its retries are used up.
        """
        call = OperationCall(
            _PlainCall(Context.step, fn, **options),
            self._title("step", options.get("name")),
            is_pure=bool(options.get("pure")),
            given=self._given_values(fn),
        )
        return self._start(call)

    def wait(self, duration: Duration, *, name: str | None = None) -> Started[None]:
        """Wait for some time. Other tasks go on, and the invocation suspends once all wait.

        Args:
            duration: How long to wait, in seconds or as a `timedelta`.
            name: The name of the operation in the history.
        """
        call = OperationCall(
            _PlainCall(Context.wait, duration, name=name),
            self._title("wait", name),
            is_ended_by_service=True,
            starts_in_service=True,
        )
        return self._start(call)

    def wait_until(self, when: datetime, *, name: str | None = None) -> Started[None]:
        """Wait until a moment in time. See `Context.wait_until`.

        Args:
            when: The moment, which must have a time zone. One in the past does not wait.
            name: The name of the operation in the history.
        """
        called_at = self._nursery.dispatcher.arrivals.as_of

        def wait(scope: Scope) -> None:
            if has_moment_passed(scope, when):
                # Had the run been resumed at once, it would have ended then. A race goes by that.
                scope.routine.note_answer(max(called_at, round(1000 * when.timestamp())))
            Context(scope).wait_until(when, name=name)

        title = self._title("wait_until", name)
        return self._start(OperationCall(wait, title, is_ended_by_service=True))

    def spawn(
        self,
        function: str,
        payload: Any = None,
        *,
        run_name: str | None = None,
        name: str | None = None,
    ) -> Started[str]:
        """Start another, independent run once, and return its name. See `Context.spawn`.

        Args:
            function: The durable function to run. On AWS it needs its alias or version.
            payload: The run's input, which is sent as plain JSON.
            run_name: The run's name. By default one is derived from this operation.
            name: The name of the operation in the history.

        Raises:
            StepError: If the run could not be started.
        """
        run = _PlainCall(Context.spawn, function, copy_state(payload), run_name=run_name, name=name)
        given = self._given_values(payload)
        return self._start(OperationCall(run, self._title("spawn", name), given=given))

    def continue_as_new(self, payload: Any, *, function: str | None = None) -> Started[NoReturn]:
        """End this execution, and go on in a new one. See `Context.continue_as_new`.

        The calling task unwinds, and then the handler. Other tasks are cancelled. Their running
        steps are stored, and undoing that has begun is finished, but no other block is undone.

        Args:
            payload: The next execution's input, which is sent as plain JSON.
            function: The function and alias to go on in. By default it is the alias by which this
                execution was started.
        """
        from durable_parallel._asyncio.continuing import raise_signal

        nursery = self._nursery
        run = partial(raise_signal, nursery.scope, copy_state(payload), function)
        title = self._title("continue_as_new", None)
        operation = nursery.start(
            OperationCall(run, title, has_own_record=False, is_cancellable=False)
        )
        # The successor could not undo a block, so a cancellation must not be left to it.
        operation.is_cancellable = nursery.is_cancellable and bool(operation.provenance.blocks)
        return cast("Started[NoReturn]", operation)

    def set_state(self, value: object) -> Started[None]:
        """Publish how far the run has got, as `run.state`. See `Context.set_state`.

        Args:
            value: The new state, which must fit in 64 KiB of plain JSON.
        """
        run = _PlainCall(Context.set_state, copy_state(value))
        return self._start(OperationCall(run, self._title("set_state", None)))

    @overload
    def create_callback(
        self, *, serde: None = ..., **options: Unpack[kw.CallbackOptions]
    ) -> Started[AsyncCallback[str]]: ...
    @overload
    def create_callback(
        self, *, serde: Serde[T], **options: Unpack[kw.CallbackOptions]
    ) -> Started[AsyncCallback[T]]: ...
    def create_callback(self, **options: Any) -> Started[Any]:
        """Create a callback, whose `result()` is awaitable too. See `Context.create_callback`.

        Args:
            **options: `name`, `timeout`, `heartbeat_timeout` and `serde`.
        """
        # The operation runs on another stack, from which the caller cannot be seen.
        call_site = find_call_site(self.__durable__)

        def create(scope: Scope) -> AsyncCallback[Any]:
            callback = create_callback(scope, call_site, **options)
            return AsyncCallback(callback, self._nursery.dispatcher)

        title = self._title("create_callback", options.get("name"))
        return self._start(OperationCall(create, title))

    @overload
    def wait_for_callback(
        self, submit: kw.Submit, *, serde: None = ..., **options: Unpack[kw.SubmitOptions]
    ) -> Started[str | None]: ...
    @overload
    def wait_for_callback(
        self, submit: kw.Submit, *, serde: Serde[T], **options: Unpack[kw.SubmitOptions]
    ) -> Started[T | None]: ...
    def wait_for_callback(self, submit: kw.Submit, **options: Any) -> Started[Any]:
        """Create a callback, send out its id, and await the answer.

        See `Context.wait_for_callback`.

        Args:
            submit: Called in a step with the callback's id, to pass it to whoever is to answer.
            **options: `name`, `timeout`, `heartbeat_timeout`, `retry` and `serde`.

        Raises:
            CallbackError: If the callback fails or times out.
        """
        call = OperationCall(
            _PlainCall(Context.wait_for_callback, submit, **options),
            self._title("wait_for_callback", options.get("name")),
            is_ended_by_service=True,
            winds_up_inside=True,
        )
        return self._start(call)

    @overload
    def inbox(self, name: str, *, serde: None = ...) -> Started[AsyncInbox[str]]: ...
    @overload
    def inbox(self, name: str, *, serde: Serde[T]) -> Started[AsyncInbox[T]]: ...
    def inbox(self, name: str, *, serde: Serde[Any] | None = None) -> Started[Any]:
        """Open an inbox, whose `receive()` is awaitable too. See `Context.inbox`.

        Args:
            name: The name to which senders address their messages.
            serde: How messages are read. By default they are text.
        """
        cursor = Cursor.of(self.__durable__, name)
        nursery = self._nursery

        def open_inbox(scope: Scope) -> AsyncInbox[Any]:
            cursor.open(scope.routine)
            return AsyncInbox(cursor, serde or TEXT, nursery)

        title = self._title("inbox", name)
        return self._start(
            OperationCall(open_inbox, title, has_own_record=False, is_cancellable=False)
        )

    @overload
    def invoke(
        self,
        function: str,
        payload: Any = ...,
        *,
        result_serde: None = ...,
        **options: Unpack[kw.InvokeOptions],
    ) -> Started[Any]: ...
    @overload
    def invoke(
        self,
        function: str,
        payload: Any = ...,
        *,
        result_serde: Serde[T],
        **options: Unpack[kw.InvokeOptions],
    ) -> Started[T | None]: ...
    def invoke(self, function: str, payload: Any = None, **options: Any) -> Started[Any]:
        """Invoke another function, and wait for its result. See `Context.invoke`.

        Args:
            function: The function's name. A durable one needs its alias or version.
            payload: The function's input, which by default is sent as plain JSON.
            **options: `name`, `tenant_id`, `payload_serde` and `result_serde`.

        Raises:
            InvokeError: If the function fails, times out, is stopped or does not exist.
        """
        call = OperationCall(
            _PlainCall(Context.invoke, function, payload, **options),
            self._title("invoke", options.get("name")),
            is_ended_by_service=True,
            starts_in_service=True,
            given=self._given_values(payload),
        )
        return self._start(call)

    @overload
    def start_invoke(
        self,
        function: str,
        payload: Any = ...,
        *,
        result_serde: None = ...,
        **options: Unpack[kw.InvokeOptions],
    ) -> Started[AsyncFuture[Any]]: ...
    @overload
    def start_invoke(
        self,
        function: str,
        payload: Any = ...,
        *,
        result_serde: Serde[T],
        **options: Unpack[kw.InvokeOptions],
    ) -> Started[AsyncFuture[T]]: ...
    def start_invoke(self, function: str, payload: Any = None, **options: Any) -> Started[Any]:
        """Start an invoke, whose `result()` is awaitable too. See `Context.start_invoke`.

        Args:
            function: The function's name. A durable one needs its alias or version.
            payload: The function's input, which by default is sent as plain JSON.
            **options: `name`, `tenant_id`, `payload_serde` and `result_serde`.
        """

        def start(scope: Scope) -> AsyncFuture[Any]:
            future = Context(scope).start_invoke(function, payload, **options)
            return AsyncFuture(future, self._nursery.dispatcher)

        title = self._title("start_invoke", options.get("name"))
        return self._start(OperationCall(start, title, starts_in_service=True))

    def recurse(
        self,
        payload: Any,
        *,
        name: str | None = None,
        function: str | None = None,
        tenant_id: str | None = None,
        with_level: bool = False,
    ) -> Started[Any]:
        """Invoke this function again, and wait for its result. See `Context.recurse`.

        Args:
            payload: The input of the new execution.
            name: The name of the operation in the history.
            function: The function to invoke. By default it is this one.
            tenant_id: The tenant for which the function is invoked.
            with_level: Whether to add a key to the payload that gives the callee its
                `recursive_level`.

        Raises:
            InvokeError: If the new execution fails.
        """
        run = _PlainCall(
            Context.recurse,
            payload,
            name=name,
            function=function,
            tenant_id=tenant_id,
            with_level=with_level,
        )
        call = OperationCall(
            run,
            self._title("recurse", name),
            is_ended_by_service=True,
            starts_in_service=True,
            winds_up_inside=not function,  # A cancellation does not go on to another function.
        )
        return self._start(call)

    @overload
    def wait_any(
        self, futures: Iterable[F], *, timeout: Duration | None = None, name: str | None = None
    ) -> Started[F | None]: ...

    # An asyncio.Future is invariant, so operations of different types have no common `F`.
    @overload
    def wait_any(  # type: ignore[overload-cannot-match]
        self,
        futures: Iterable[Awaitable[Any]],
        *,
        timeout: Duration | None = None,
        name: str | None = None,
    ) -> Started[Awaitable[Any] | None]: ...

    def wait_any(
        self,
        futures: Iterable[Awaitable[Any]],
        *,
        timeout: Duration | None = None,
        name: str | None = None,
    ) -> Started[Any]:
        """Return the first of `futures` to end, or None at the timeout. See `Context.wait_any`.

        Args:
            futures: Callbacks, invokes, inboxes, or any operations that have been started, such as
                steps.
            timeout: How long to wait, in seconds or as a `timedelta`. By default there is no limit.
            name: The name of the operation in the history.
        """
        from durable_parallel._asyncio.races import enter_in_race

        contenders = list(futures)
        ids = [enter_in_race(contender, self._nursery.dispatcher) for contender in contenders]

        def find_winner(scope: Scope) -> Awaitable[Any] | None:
            index = race(scope, ids, timeout, name)
            if index is None:
                return None
            return contenders[index]

        title = self._title("wait_any", name)
        call = OperationCall(find_winner, title, is_ended_by_service=True, is_race=True)
        return self._start(call)

    @overload
    def run_in_child_context(
        self,
        fn: Callable[["AsyncContext"], Awaitable[T]],
        *,
        name: str | None = ...,
        virtual: bool = ...,
        summary: Callable[[T], str] | None = ...,
        serde: Serde[T] | None = ...,
        raises: Raises = ...,
    ) -> Started[T]: ...
    @overload
    def run_in_child_context(
        self,
        fn: Callable[[Context], T],
        *,
        name: str | None = ...,
        virtual: bool = ...,
        summary: Callable[[T], str] | None = ...,
        serde: Serde[T] | None = ...,
        raises: Raises = ...,
    ) -> Started[T]: ...
    def run_in_child_context(self, fn: Callable[..., Any], **options: Any) -> Started[Any]:
        """Run a function with a context of its own. See `Context.run_in_child_context`.

        Args:
            fn: Called as `fn(ctx)`. An async function gets an `AsyncContext`, and a plain one a
                `Context`.
            **options: `name`, `virtual`, `summary`, `serde` and `raises`.

        Raises:
            ChildContextError: If `fn` raises.
        """
        call = OperationCall(
            _PlainCall(Context.run_in_child_context, fn, **options),
            self._title("run_in_child_context", options.get("name")),
            has_own_record=not options.get("virtual"),
            is_child_context=True,
            winds_up_inside=True,
            may_hold_undo=True,
            name=options.get("name"),
        )
        return self._start(call)

    @overload
    def wait_for_condition(
        self, check: Callable[[T], T | Awaitable[T]], **options: Unpack[kw.PollOptions[T]]
    ) -> Started[T]: ...
    @overload
    def wait_for_condition(
        self, check: Callable[[T, int], T | Awaitable[T]], **options: Unpack[kw.PollOptions[T]]
    ) -> Started[T]: ...
    def wait_for_condition(self, check: Callable[..., Any], **options: Any) -> Started[Any]:
        """Call `check` again and again, with waits between. See `Context.wait_for_condition`.

        Args:
            check: Gets the last state, and optionally the number of the attempt. It returns the
                next state, and may be async.
            **options: `initial` and `poll`, which are required, and `name` and `serde`.

        Raises:
            ConditionError: If `check` raises, or polling runs out of attempts.
        """
        call = OperationCall(
            _PlainCall(Context.wait_for_condition, check, **options),
            self._title("wait_for_condition", options.get("name")),
        )
        return self._start(call)

    @overload
    def with_retry(
        self, body: Callable[["AsyncContext"], Awaitable[T]], **options: Unpack[kw.RetryOptions[T]]
    ) -> Started[T]: ...
    @overload
    def with_retry(
        self,
        body: Callable[["AsyncContext", int], Awaitable[T]],
        **options: Unpack[kw.RetryOptions[T]],
    ) -> Started[T]: ...
    @overload
    def with_retry(
        self,
        body: Callable[[Context], T] | Callable[[Context, int], T],
        **options: Unpack[kw.RetryOptions[T]],
    ) -> Started[T]: ...
    def with_retry(self, body: Callable[..., Any], **options: Any) -> Started[Any]:
        """Run a block of operations, and run it afresh if it raises. See `Context.with_retry`.

        Args:
            body: Called as `body(ctx)` or `body(ctx, attempt)`, with a context of its own.
            **options: `name`, `retry` and `serde`.
        """
        call = OperationCall(
            _PlainCall(Context.with_retry, body, **options),
            self._title("with_retry", options.get("name")),
            is_child_context=True,
            winds_up_inside=True,
            may_hold_undo=True,
        )
        return self._start(call)

    def compensating(self) -> AsyncCompensation["AsyncContext"]:
        """Return an `async with` block whose undo steps run, newest first, if it raises."""
        return AsyncCompensation(self._nursery)

    @property
    def is_replaying(self) -> bool:
        """Whether an earlier invocation has already run this line. Never branch on it."""
        try:
            task_scope = self._nursery.current_task().numbering.scope
        except UsageError:  # The caller may be inside a step, and a step never replays.
            return False
        dispatcher = self._nursery.dispatcher
        if not dispatcher.is_replaying:
            return False
        return dispatcher.has_history_ahead or task_scope.is_replaying

    @property
    def _nursery(self) -> "Nursery":
        nursery: Nursery = self.__durable__.nursery
        return nursery

    def _start(self, call: OperationCall) -> Started[Any]:
        started: Started[Any] = self.__durable__.nursery.start(call)
        return started

    def _title(self, method: str, name: str | None) -> str:
        return title_of(method, name, self.__durable__)

    def _given_values(self, argument: object) -> GivenValues | None:
        """Return the values in `argument`, or None if no retry could need it.

        Call this straight from the public method, since it looks at that method's caller.
        """
        # Only the local service retries, and one task alone cannot get values from another.
        is_local = self.__durable__.routine.invocation.runner.is_local
        if not is_local or not self._nursery.dispatcher.has_had_several_tasks:
            return None
        caller = sys._getframe(2).f_code  # noqa: SLF001
        return given_values(argument, caller)


class _PlainCall:
    """Calls a method of `Context`, in the scope that it is given.

    A closure would do, but would keep five objects alive for each operation, in place of one.
    """

    __slots__ = ("_arguments", "_method", "_options")

    def __init__(
        self, method: Callable[..., object], /, *arguments: object, **options: object
    ) -> None:
        self._method = method
        self._arguments = arguments
        self._options = options

    def __call__(self, scope: Scope) -> object:
        return self._method(Context(scope), *self._arguments, **self._options)


def make_async(ctx: object, nursery: "Nursery") -> None:
    """Turn the context that a function was given into an async one, as it returns a coroutine.

    That cannot be known sooner: `lambda ctx, item: work(ctx, item)` looks like plain code.
    """
    if isinstance(ctx, Context):
        ctx.__class__ = _async_twins.get(type(ctx), AsyncContext)
        scope_of(ctx).nursery = nursery
