"""imap: a stream of results, made of one map for each window of its items.

Replay must notice if the stream now has fewer items, or more. Each window checks its own items, so
a last window that is not full shows where the stream ended. After a full one, we add an empty one:

    5 items, window=2     [a b] [c d] [e]
    4 items, window=2     [a b] [c d] []
    no items              []
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar, Unpack, overload

from durable_core import Cancelled, Context, Duration, RetryStrategy, Serde, StepInfo, UsageError
from durable_core.extend.operations import (
    BaseAsyncContext,
    BaseContext,
    Digester,
    Kinds,
    Routine,
    Scope,
    StepPlan,
    real_monotonic,
    require_callable,
    scope_of,
)
from durable_parallel._asyncio.calls import OperationCall
from durable_parallel._batch.run import Batch, run_batch
from durable_parallel._batch.spec import (
    DEFAULT_RETRY,
    BatchSize,
    MapPlan,
    check_batch_size,
    refuse_sets,
)
from durable_parallel._rates import limiter_for
from durable_parallel._values.settings import (
    DEFAULT_WORKERS,
    Processes,
    Settings,
    check_count,
    check_settings,
)

if TYPE_CHECKING:  # These import asyncio, which plain code has no use for.
    from durable_parallel._asyncio.context import AsyncContext
    from durable_parallel._asyncio.dispatcher import Dispatcher

T = TypeVar("T")
X = TypeVar("X")

STEPS_IN_A_WINDOW = 128  # This is part of the stored format: running executions depend on it.

# With batch_size="auto", a window grows until it takes this long, or has this many items.
_AUTO_SECONDS = 1.0
_MOST_AUTO_ITEMS = 2**16

# Setting worker processes up for a window costs as much as dozens of quick steps do. So there a
# window also grows until it takes this long, or is this many times the default size.
_QUICK_SECONDS = 0.25
_MAX_QUICK_GROWTH = 8


class _Options(TypedDict, Generic[T], total=False):
    """The keyword options of `imap`, stated once for its overloads."""

    name: str | None
    workers: Settings
    window: int | None
    retry: RetryStrategy
    timeout: Duration | None
    rate: float | None
    batch_size: BatchSize
    item_serde: Serde[T] | None
    item_key: Callable[[Any], object] | None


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
    ctx: "AsyncContext",
    fn: Callable[[X], Awaitable[T]] | Callable[[X, StepInfo], Awaitable[T]],
    items: Iterable[X],
    **options: Unpack[_Options[T]],
) -> AsyncIterator[T]: ...
@overload
def imap(
    ctx: "AsyncContext", fn: Callable[[X], T], items: Iterable[X], **options: Unpack[_Options[T]]
) -> AsyncIterator[T]: ...
@overload
def imap(
    ctx: "AsyncContext",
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
    workers: Settings = DEFAULT_WORKERS,
    window: int | None = None,
    retry: RetryStrategy = DEFAULT_RETRY,
    timeout: Duration | None = None,
    rate: float | None = None,
    batch_size: BatchSize = 1,
    item_serde: Serde[Any] | None = None,
    item_key: Callable[[Any], object] | None = None,
) -> Any:
    """Return an iterator over the results of a function, run as a step for each item.

    The items are read and run one window at a time, so there may be no end to them. The results
    come in the order of the items.

    Args:
        ctx: The context in which the steps run.
        fn: Called as `fn(item)`, or as `fn(item, info)` with a `StepInfo`. It may be async.
        items: The items. They must be the same, and in the same order, on every replay.
        name: The name of the stream in the history.
        workers: Where the items run: `Threads`, `Processes` or `Dask`.
        window: How many items are read and run together. By default the first window has 128
            times `batch_size` items, and later ones grow with the workers' number and speed.
        retry: Decides whether an attempt that raised or timed out is followed by another. By
            default an item gets six attempts.
        timeout: How long one attempt at one item may take, in seconds or as a `timedelta`.
        rate: How many attempts may start in a second, over all workers. Retries count too.
        batch_size: How many items share one step, or `"auto"`. See `map_steps`.
        item_serde: How each item's result is stored.
        item_key: Replay checks that the items have not changed. If they may differ harmlessly,
            `item_key(item)` returns what to compare instead.

    Returns:
        An iterator of the results. In async code, use it with `async for`.

    Raises:
        TypeError: If `items` is a set, or an option has the wrong type.
        ValueError: If `window`, `batch_size`, `timeout` or `rate` is out of range.
        StepError: From the iterator, in place of the result of an item that failed. You may
            catch it and go on to the next result.
        LimitError: From the iterator, if the execution cannot record another window.
        NonDeterminismError: From the iterator, if replay is given other items.
    """
    scope = scope_of(ctx)
    require_callable(fn, "imap")
    refuse_sets(items)
    check_settings(workers, None, has_steps=True)
    check_batch_size(batch_size)
    check_count("window", window)
    steps = StepPlan(fn, retry, item_serde, timeout)
    plan = MapPlan(
        fn=fn,
        steps=steps,
        batch_size=batch_size,
        limiter=limiter_for(rate),
        item_serde=item_serde,
        digester=Digester(item_key),
        defers_decoding=True,
    )
    if isinstance(ctx, BaseAsyncContext):
        scope = scope.nursery.current_task().numbering.scope
    stream = _Stream(scope, name, iter(items), window, plan, workers)
    if isinstance(ctx, BaseAsyncContext):
        return _AsyncStream(ctx, stream)
    return stream


class _Stream:
    """The iterator that `imap` returns.

    A generator would not do, since it would end for good at the first item that fails.
    """

    def __init__(
        self,
        scope: Scope,
        name: str | None,
        items: Iterator[Any],
        window: int | None,
        plan: MapPlan,
        workers: Settings,
    ) -> None:
        self.dispatcher: Dispatcher | None = None
        """The dispatcher of the async task that takes the results, or None in plain code."""
        self._scope = scope
        self._identity = scope.next_identity(Kinds.STREAM, name)
        self._items = items
        self._plan = plan
        self._workers = workers
        self._is_fixed = window is not None
        self._default_size = STEPS_IN_A_WINDOW
        if plan.batch_size != "auto":
            self._default_size *= plan.batch_size
        # One more than fits is enough to refuse a window.
        self._window_size = min(window or self._default_size, plan.layout.most_items + 1)
        self._window_count = 0
        self._items_read = 0
        self._window_began = 0.0
        """When we began to read the latest window's items, on the monotonic clock."""
        self._batch: Batch
        self._window_id = ""
        self._values: list[Any] | None = None
        """The results of the latest window, if all of them could be decoded at once."""
        self._taken = 0
        """How many results of the latest window have been returned."""
        self._count = 0
        """How many items the latest window has."""
        self._items_error: Exception | None = None
        self._was_cancelled = False
        self._is_last_window_short = False
        """Whether the latest window had room for more items, and so records the stream's end."""

    def __iter__(self) -> "_Stream":
        return self

    def __next__(self) -> Any:
        self._scope.check_usable()  # Replay would skip a step or a child that took an item.
        return self.next_on(self._scope.routine)

    def next_on(self, routine: Routine) -> Any:
        """Return the next result. If the latest window is used up, run another on `routine`."""
        if self._taken == self._count:
            if self._was_cancelled:
                raise Cancelled  # Going on would skip the items of the window that was cut short.
            self._window_began = real_monotonic()
            values = self._read_items()
            if not values:
                self._end(routine)
                if self._plan.kept.value:
                    routine.block(self._plan.kept.release)
                error = self._items_error
                self._items_error = None
                if error is None:
                    raise StopIteration
                if self._is_last_window_short:
                    # The error cut the latest window short, so a retry has to open that again.
                    routine.provenance.add(self._window_id, self._count + 1)
                    self._batch.slot.blame(error, self._count)
                raise error
            self._run_window(routine, values)
        index = self._taken
        self._taken += 1
        routine.provenance.add(self._window_id, index + 1)
        if self._values:
            return self._values[index]
        return self._batch.value_of(index)

    def _end(self, routine: Routine) -> None:
        """Record that there are no more items, or check that against the history."""
        next_window = self._identity.window(self._window_count + 1)
        if routine.journal.get(next_window.id) is None:
            # An iterator that raised has not ended, and may give more when the run is retried.
            if self._is_last_window_short or self._items_error is not None:
                return
            if self._has_history_ahead():  # Formats 1 and 2 went on with no empty window.
                return
        self._run_window(routine, [])

    def _has_history_ahead(self) -> bool:
        """Return whether an earlier invocation is known to have gone past this point."""
        scope = self._scope
        if self._identity.closed:
            return True
        if self.dispatcher is not None:
            return self.dispatcher.is_replaying and self.dispatcher.has_history_ahead
        return scope.is_replaying

    def _read_items(self) -> list[Any]:
        """Read the items of the next window.

        If their iterator raises, the error is kept until the earlier items' results are taken.
        """
        values: list[Any] = []
        try:
            values.extend(islice(self._items, self._window_size))
        except Exception as error:
            self._items = iter(())
            self._items_error = error
        return values

    def _run_window(self, routine: Routine, values: list[Any]) -> None:
        job = self._plan.job(self._workers, values, len(values), self._items_read)
        identity = self._identity.window(self._window_count + 1)
        job = replace(job, next_window=self._next_size, is_cut_short=self._items_error is not None)
        try:
            self._batch = run_batch(routine, identity, job)
        except Cancelled:
            self._was_cancelled = True
            raise
        self._window_id = self._batch.slot.identity.id
        self._values = self._batch.plain_values()
        self._taken = 0
        self._count = job.count
        self._is_last_window_short = job.count < self._window_size
        self._window_count += 1
        self._items_read += job.count
        if not self._is_fixed:
            self._window_size = self._batch.next_window or self._default_size

    def _next_size(self, workers: int) -> int:
        """Return the size of the next window, or 0 for the default size.

        Windows grow gradually, so that little work is wasted if the caller stops early.
        """
        size = min(4 * self._window_size, self._default_size * workers // 2)
        if self._plan.batch_size == "auto":
            in_time = self._plan.sizer.items_in(_AUTO_SECONDS * workers)
            size = max(size, min(in_time, 16 * self._window_size, _MOST_AUTO_ITEMS))
        elif isinstance(self._workers, Processes):
            # Reading, sending and storing count too, so a window of large values stays small.
            seconds = max(real_monotonic() - self._window_began, 1e-6)
            in_time = int(self._window_size * _QUICK_SECONDS / seconds)
            size = max(size, min(in_time, _MAX_QUICK_GROWTH * self._default_size))
        size = min(size, self._plan.layout.most_items // 8)
        if self._is_fixed or size <= self._default_size:
            return 0
        return size


class _AsyncStream:
    """The async iterator that `imap` returns. Taking a result is one async operation."""

    def __init__(self, ctx: BaseAsyncContext, stream: _Stream) -> None:
        self._nursery = scope_of(ctx).nursery
        self._numbering = self._nursery.current_task().numbering
        self._stream = stream
        stream.dispatcher = self._nursery.dispatcher
        self._pending: Any = None
        """The operation that gets the next result. It is kept if the wait for it is cancelled."""

    def __aiter__(self) -> "_AsyncStream":
        return self

    def __anext__(self) -> Awaitable[Any]:
        if self._nursery.current_task().numbering is not self._numbering:
            raise UsageError("Only the task that called imap may take its results.")
        if self._pending is None:
            title = "The next result of an imap"
            call = OperationCall(self._next, title, has_own_record=False, winds_up_inside=True)
            self._pending = self._nursery.start(call)
            self._pending.is_awaited = True
        return self._take(self._pending)

    # Do not rename this method. A task that wraps its coroutine is known by the name, so the name
    # enters the ids that histories store.
    async def _take(self, operation: Any) -> Any:
        import asyncio

        if not operation.done():
            await asyncio.wait([operation])
        self._pending = None
        return operation.result()

    def _next(self, scope: Scope) -> Any:
        try:
            return self._stream.next_on(scope.routine)
        except StopIteration:
            raise StopAsyncIteration from None
