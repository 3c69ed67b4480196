"""imap: a stream of results, made of one map for each window of its items."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from durable_core import Context, Duration, RetryStrategy, Serde, StepInfo, UsageError
from durable_core.extend.operations import (
    BaseContext,
    ContextSlot,
    Kind,
    Scope,
    StepPlan,
    Strand,
    require_callable,
    scope_of,
)
from durable_parallel._api.items import DEFAULT_RETRY, MAP, MapPlan, refuse_sets
from durable_parallel._asyncio.context import AsyncContext, nursery_of
from durable_parallel._schedule.batch import Batch, Job
from durable_parallel._values.results import BatchItem
from durable_parallel._values.settings import (
    DEFAULT_WORKERS,
    Processes,
    Threads,
    check_count,
    check_settings,
)

T = TypeVar("T")
X = TypeVar("X")

STREAM = Kind("", "", "imap")
STEPS_IN_A_WINDOW = 128  # part of the stored format: a running execution depends on it


class _Options(TypedDict, Generic[T], total=False):
    name: str | None
    workers: Threads | Processes
    window: int | None
    retry: RetryStrategy
    timeout: Duration | None
    batch_size: int
    item_serde: Serde[T] | None


@overload
def imap(
    ctx: Context,
    fn: Callable[[X], Awaitable[T]],
    items: Iterable[X],
    **options: Unpack[_Options[T]],
) -> Iterator[T]: ...
@overload
def imap(
    ctx: Context, fn: Callable[[X], T], items: Iterable[X], **options: Unpack[_Options[T]]
) -> Iterator[T]: ...
@overload
def imap(
    ctx: Context,
    fn: Callable[[X, StepInfo], Awaitable[T]],
    items: Iterable[X],
    **options: Unpack[_Options[T]],
) -> Iterator[T]: ...
@overload
def imap(
    ctx: Context, fn: Callable[[X, StepInfo], T], items: Iterable[X], **options: Unpack[_Options[T]]
) -> Iterator[T]: ...
@overload
def imap(
    ctx: AsyncContext,
    fn: Callable[[X], Awaitable[T]] | Callable[[X, StepInfo], Awaitable[T]],
    items: Iterable[X],
    **options: Unpack[_Options[T]],
) -> AsyncIterator[T]: ...
@overload
def imap(
    ctx: AsyncContext, fn: Callable[[X], T], items: Iterable[X], **options: Unpack[_Options[T]]
) -> AsyncIterator[T]: ...
@overload
def imap(
    ctx: AsyncContext,
    fn: Callable[[X, StepInfo], T],
    items: Iterable[X],
    **options: Unpack[_Options[T]],
) -> AsyncIterator[T]: ...
def imap(
    ctx: BaseContext,
    fn: Callable[..., Any],
    items: Iterable[Any],
    *,
    name: str | None = None,
    workers: Threads | Processes = DEFAULT_WORKERS,
    window: int | None = None,
    retry: RetryStrategy = DEFAULT_RETRY,
    timeout: Duration | None = None,
    batch_size: int = 1,
    item_serde: Serde[Any] | None = None,
) -> Any:
    """Yield `fn(item[, info])` for each item, in order, each run as a step.

    Items are drawn and run a `window` at a time, by default 128 times `batch_size`, so they may
    be endless. A failed item raises its `StepError` in its turn. The rest is as for `map_steps`.
    """
    scope = scope_of(ctx)
    require_callable(fn, "imap")
    refuse_sets(items)
    check_settings(workers, None)
    check_count("batch_size", batch_size or 0)
    check_count("window", window)
    steps = StepPlan(fn, retry, item_serde, timeout)
    plan = MapPlan(
        fn=fn, steps=steps, batch_size=batch_size, item_serde=item_serde, defers_decoding=True
    )
    window = window or STEPS_IN_A_WINDOW * batch_size
    if isinstance(ctx, AsyncContext):
        scope = nursery_of(ctx).current_line().scope
    stream = _Stream(scope, name, iter(items), window, partial(plan.job, workers))
    return _AsyncStream(ctx, stream) if isinstance(ctx, AsyncContext) else stream


class _Stream:
    """Not a generator, which would end for good at the first item that fails."""

    def __init__(
        self,
        scope: Scope,
        name: str | None,
        items: Iterator[Any],
        window: int,
        make_job: Callable[[list[Any], int, int], Job],
    ) -> None:
        self._scope = scope
        self._identity = scope.next_identity(STREAM, name)
        self._items = items
        self._window = window
        self._make_job = make_job
        self._windows = self._drawn = 0
        self._window_id = ""
        self._pending: list[Any] = []
        self._results: deque[BatchItem[Any]] = deque()
        self._items_error: Exception | None = None

    def __iter__(self) -> "_Stream":
        return self

    def __next__(self) -> Any:
        self._scope.check_usable()  # replay would skip a step or a child that took an item
        return self.next_on(self._scope.strand)

    def next_on(self, strand: Strand) -> Any:
        if not self._results:
            # In async code a window that has suspended is run again, with the same items.
            self._pending = self._pending or self._draw()
            if self._pending:
                self._run_window(strand, self._pending)
        if not self._results:
            error, self._items_error = self._items_error, None
            raise StopIteration if error is None else error
        item = self._results.popleft()
        if item.error is None:
            return item.result
        if survey := strand.invocation.survey:
            survey.raised_at[self._window_id] = survey.position
        raise item.error

    def _draw(self) -> list[Any]:
        """If the items' iterator raises, that comes after the results of what it has given."""
        values: list[Any] = []
        try:
            for value in islice(self._items, self._window):
                values.append(value)
        except Exception as error:
            self._items, self._items_error = iter(()), error
        return values

    def _run_window(self, strand: Strand, values: list[Any]) -> None:
        own = self._identity
        identity = own.child(MAP, self._windows + 1, own.name, own.path)
        job = self._make_job(values, len(values), self._drawn)
        self._results.extend(Batch(ContextSlot.claim(strand, identity), job).run().items)
        self._window_id = identity.id
        self._windows += 1
        self._drawn += len(values)
        self._pending = []


class _AsyncStream:
    def __init__(self, ctx: AsyncContext, stream: _Stream) -> None:
        self._nursery = nursery_of(ctx)
        self._line = self._nursery.current_line()
        self._stream = stream

    def __aiter__(self) -> "_AsyncStream":
        return self

    def __anext__(self) -> Awaitable[Any]:
        if self._nursery.current_line() is not self._line:
            raise UsageError("Only the task that called imap may take its results.")
        return self._nursery.start(self._next, "The next result of an imap", None)

    def _next(self, scope: Scope) -> Any:
        try:
            return self._stream.next_on(scope.strand)
        except StopIteration:
            raise StopAsyncIteration from None
