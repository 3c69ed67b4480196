"""The context: the typed, public face of the operations."""

from collections.abc import Awaitable, Callable
from functools import cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Required, Self, TypedDict, TypeVar, Unpack, overload

from durable_core._basics.calling import bind, require_callable
from durable_core._basics.durations import Duration
from durable_core._basics.retry import DEFAULT_RETRY, Poll, PollStrategy, RetryStrategy
from durable_core._engine.invocation import CONTEXT_FIELDS
from durable_core._engine.scope import Scope
from durable_core._history.ids import VIRTUAL
from durable_core._operations import callback, child, condition, invoke, step, wait, with_retry
from durable_core._operations.attempt import StepInfo, StepPlan
from durable_core._operations.callback import Callback
from durable_core._operations.compensation import UndoStack
from durable_core._serde import TEXT, Serde
from durable_core._serde.plain import PLAIN

if TYPE_CHECKING:
    from durable_core._engine.logger import ReplayLogger

T = TypeVar("T")


# Each operation's keywords, stated once for all of its overloads.
class _Named(TypedDict, total=False):
    name: str | None


class _Retried(_Named, Generic[T], total=False):
    retry: RetryStrategy
    serde: Serde[T] | None


class _Step(_Retried[T], total=False):
    at_most_once: bool
    timeout: Duration | None
    pure: bool


class _Timed(_Named, total=False):
    timeout: Duration | None
    heartbeat_timeout: Duration | None


class _Submitted(_Timed, total=False):
    retry: RetryStrategy


class _Invoke(_Named, total=False):
    tenant_id: str | None
    payload_serde: Serde[Any] | None


class _Polled(_Named, Generic[T], total=False):
    initial: Required[T]
    poll: Required[Poll[T] | PollStrategy[T]]  # Poll is named, so that mypy infers its lambda
    serde: Serde[T] | None


_Submit = Callable[[str], object] | Callable[[], object]


class Context:
    """Starts durable operations. A handler, a child context and a branch each get their own."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @overload
    def step(self, fn: Callable[[], Awaitable[T]], **options: Unpack[_Step[T]]) -> T: ...
    @overload
    def step(self, fn: Callable[[StepInfo], Awaitable[T]], **options: Unpack[_Step[T]]) -> T: ...
    @overload
    def step(self, fn: Callable[[], T], **options: Unpack[_Step[T]]) -> T: ...
    @overload
    def step(self, fn: Callable[[StepInfo], T], **options: Unpack[_Step[T]]) -> T: ...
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
    ) -> Any:
        """Run `fn` and return its result once that is stored. Replay returns it without running.

        `retry` judges each attempt that raises, or that runs past `timeout` seconds.
        An attempt that a crash interrupts runs again, unless it is `at_most_once`.
        A `pure` step has no effect outside, so it does not wait for its result to be stored.
        """
        plan = StepPlan(fn, retry, serde, timeout)
        return step.step(self._scope, plan, name, at_most_once, pure)

    def wait(self, duration: Duration, *, name: str | None = None) -> None:
        """Suspend for a `timedelta` or a number of seconds. No invocation runs meanwhile."""
        wait.wait(self._scope, duration, name)

    @overload
    def create_callback(self, *, serde: None = ..., **options: Unpack[_Timed]) -> Callback[str]: ...
    @overload
    def create_callback(self, *, serde: Serde[T], **options: Unpack[_Timed]) -> Callback[T]: ...
    def create_callback(
        self,
        *,
        name: str | None = None,
        timeout: Duration | None = None,
        heartbeat_timeout: Duration | None = None,
        serde: Serde[Any] | None = None,
    ) -> Callback[Any]:
        """Open a callback. Its failure or timeout is raised by `result()`, never here."""
        options = callback.callback_options(timeout, heartbeat_timeout)
        return callback.create_callback(self._scope, name, options, serde or TEXT)

    @overload
    def wait_for_callback(
        self, submit: _Submit, *, serde: None = ..., **options: Unpack[_Submitted]
    ) -> str | None: ...
    @overload
    def wait_for_callback(
        self, submit: _Submit, *, serde: Serde[T], **options: Unpack[_Submitted]
    ) -> T | None: ...
    def wait_for_callback(
        self,
        submit: _Submit,
        *,
        name: str | None = None,
        timeout: Duration | None = None,
        heartbeat_timeout: Duration | None = None,
        retry: RetryStrategy = DEFAULT_RETRY,
        serde: Serde[Any] | None = None,
    ) -> Any:
        """Open a callback, pass its id to `submit` in a step, and suspend until it is answered."""
        options = callback.callback_options(timeout, heartbeat_timeout)
        return callback.wait_for_callback(self._scope, submit, name, options, retry, serde or TEXT)

    @overload
    def invoke(
        self,
        function: str,
        payload: Any = ...,
        *,
        result_serde: None = ...,
        **options: Unpack[_Invoke],
    ) -> Any: ...
    @overload
    def invoke(
        self,
        function: str,
        payload: Any = ...,
        *,
        result_serde: Serde[T],
        **options: Unpack[_Invoke],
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
        """Invoke another Lambda function, and suspend until it returns."""
        serdes = payload_serde or PLAIN, result_serde or PLAIN
        return invoke.invoke(self._scope, function, payload, name, tenant_id, *serdes)

    def recurse(
        self,
        payload: Any,
        *,
        name: str | None = None,
        function: str | None = None,
        tenant_id: str | None = None,
        with_level: bool = False,
    ) -> Any:
        """Invoke this function with another payload, as an execution with quotas of its own."""
        return invoke.recurse(self._scope, payload, name, function, tenant_id, with_level)

    def run_in_child_context(
        self,
        fn: Callable[["Context"], T],
        *,
        name: str | None = None,
        virtual: bool = False,
        summary: Callable[[T], str] | None = None,
        serde: Serde[T] | None = None,
    ) -> T:
        """Run `fn` with a context of its own. A `virtual` one is not recorded itself.

        A result over 256 KiB is not stored, only its `summary`: replay runs `fn` to rebuild it.
        """
        require_callable(fn, "run_in_child_context")
        slot = child.ContextSlot.reserve(self._scope, VIRTUAL if virtual else child.CHILD, name)
        return child.run_child(slot, lambda scope: fn(Context(scope)), serde, summary)

    @overload
    def wait_for_condition(
        self, check: Callable[[T], T | Awaitable[T]], **options: Unpack[_Polled[T]]
    ) -> T: ...
    @overload
    def wait_for_condition(
        self, check: Callable[[T, int], T | Awaitable[T]], **options: Unpack[_Polled[T]]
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
        """Run `check` on the last state, suspending between checks, until `poll` is content."""
        return condition.wait_for_condition(self._scope, check, initial, poll, name, serde)

    @overload
    def with_retry(self, body: Callable[["Context"], T], **options: Unpack[_Retried[T]]) -> T: ...
    @overload
    def with_retry(
        self, body: Callable[["Context", int], T], **options: Unpack[_Retried[T]]
    ) -> T: ...
    def with_retry(
        self,
        body: Callable[..., Any],
        *,
        name: str | None = None,
        retry: RetryStrategy = DEFAULT_RETRY,
        serde: Serde[Any] | None = None,
    ) -> Any:
        """Run a block of operations, and run the whole block afresh if it raises."""
        require_callable(body, "with_retry")

        def attempt(scope: Scope, number: int) -> Any:
            return bind(body, Context(scope), extra=number)()

        return with_retry.with_retry(self._scope, attempt, name, retry, serde)

    def compensating(self) -> "Compensation":
        """A `with` block whose undo steps run, newest first, if it raises."""
        return Compensation(self._scope)

    @cached_property
    def logger(self) -> "ReplayLogger":
        """A `logging` adapter that is silent during replay."""
        from durable_core._engine.logger import ReplayLogger  # logging is slow to import

        scope = self._scope
        return ReplayLogger(scope.strand.invocation, scope.identity, lambda: scope.is_replaying)

    @property
    def is_replaying(self) -> bool:
        """Whether an earlier invocation has already run this line. Never branch on it."""
        return self._scope.is_replaying

    @property
    def execution_arn(self) -> str:
        return self._scope.strand.invocation.execution_arn

    @property
    def lambda_context(self) -> Any:
        """Lambda's context object. A worker process gets a copy of its plain fields."""
        return self._scope.strand.invocation.lambda_context

    @property
    def recursive_level(self) -> int:
        """How many `recurse(with_level=True)` calls lie above this execution."""
        return self._scope.strand.invocation.recursive_level

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            """Decorators for plain handlers, such as Powertools', take us for Lambda's context."""
            if name in (
                *CONTEXT_FIELDS,
                "identity",
                "client_context",
                "get_remaining_time_in_millis",
            ):
                return getattr(self.lambda_context, name)
            return object.__getattribute__(self, name)


class Compensation:
    """The undo steps of a `with ctx.compensating()` block."""

    def __init__(self, scope: Scope) -> None:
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
        self._undos.add_step(fn, name, retry)

    def add_child(self, fn: Callable[[Context], object], *, name: str | None = None) -> None:
        """Like `add`, but `fn` gets a context of its own, so that it may invoke or wait."""
        require_callable(fn, "undo.add_child")
        self._undos.add_child(lambda scope: fn(Context(scope)), name)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._undos.unwind(error)


def scope_of(ctx: Context) -> Scope:
    if not isinstance(ctx, Context):
        raise TypeError(f"The first argument must be the Context, not a {type(ctx).__name__}.")
    return ctx._scope  # noqa: SLF001
