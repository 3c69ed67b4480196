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
from durable_parallel._values.settings import DEFAULT_WORKERS, Settings, check_count, check_settings

if TYPE_CHECKING:  # These import asyncio, which plain code has no use for.
    from durable_parallel._asyncio.context import AsyncContext
    from durable_parallel._asyncio.dispatcher import Dispatcher

T = TypeVar("T")
X = TypeVar("X")

STEPS_IN_A_WINDOW = 128  # part of the stored format: a running execution depends on it
_AUTO_SECONDS = 1.0
_MOST_AUTO_ITEMS = 2**16


class _Options(TypedDict, Generic[T], total=False):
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
    """Yield `fn(item[, info])` for each item, in order, each run as a step.

    Items are drawn and run a `window` at a time, so they may be endless. By default the first has
    128 times `batch_size`, and later ones grow with the workers. A failed item raises its
    `StepError` in its turn. The rest is as for `map_steps`.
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
    return _AsyncStream(ctx, stream) if isinstance(ctx, BaseAsyncContext) else stream


class _Stream:
    """Not a generator, which would end for good at the first item that fails."""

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
        self._plan, self._workers = plan, workers
        self._is_fixed = window is not None
        self._usual = STEPS_IN_A_WINDOW * (1 if plan.batch_size == "auto" else plan.batch_size)
        # One more than fits is enough to refuse a window.
        self._window = min(window or self._usual, plan.layout.most_items + 1)
        self._windows = self._drawn = 0
        self._batch: Batch
        self._window_id = ""
        self._values: list[Any] | None = None
        self._taken = self._count = 0
        self._items_error: Exception | None = None
        self._was_cancelled = False
        self._is_last_window_short = False
        """Whether the latest window had room for more items, and so records the stream's end."""

    def __iter__(self) -> "_Stream":
        return self

    def __next__(self) -> Any:
        self._scope.check_usable()  # replay would skip a step or a child that took an item
        return self.next_on(self._scope.routine)

    def next_on(self, routine: Routine) -> Any:
        if self._taken == self._count:
            if self._was_cancelled:
                raise Cancelled  # Going on would skip the items of the window that was cut short.
            if not (values := self._draw()):
                self._end(routine)
                if self._plan.kept.value:
                    routine.block(self._plan.kept.release)
                error, self._items_error = self._items_error, None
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
        return self._values[index] if self._values else self._batch.value_of(index)

    def _end(self, routine: Routine) -> None:
        """Record that there are no more items, or check that against the history."""
        next_window = self._identity.window(self._windows + 1)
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

    def _draw(self) -> list[Any]:
        """If the items' iterator raises, that comes after the results of what it has given."""
        values: list[Any] = []
        try:
            values.extend(islice(self._items, self._window))
        except Exception as error:
            self._items, self._items_error = iter(()), error
        return values

    def _run_window(self, routine: Routine, values: list[Any]) -> None:
        job = self._plan.job(self._workers, values, len(values), self._drawn)
        identity = self._identity.window(self._windows + 1)
        job = replace(job, next_window=self._next_size, is_cut_short=self._items_error is not None)
        try:
            self._batch = run_batch(routine, identity, job)
        except Cancelled:
            self._was_cancelled = True
            raise
        self._window_id, self._values = self._batch.slot.identity.id, self._batch.plain_values()
        self._taken, self._count = 0, job.count
        self._is_last_window_short = job.count < self._window
        self._windows += 1
        self._drawn += job.count
        if not self._is_fixed:
            self._window = self._batch.next_window or self._usual

    def _next_size(self, workers: int) -> int:
        """Nothing, for the usual size. It grows by steps, so that a `break` wastes little."""
        size = min(4 * self._window, self._usual * workers // 2)
        if self._plan.batch_size == "auto":
            in_time = self._plan.sizer.items_in(_AUTO_SECONDS * workers)
            size = max(size, min(in_time, 16 * self._window, _MOST_AUTO_ITEMS))
        size = min(size, self._plan.layout.most_items // 8)
        return 0 if self._is_fixed or size <= self._usual else size


class _AsyncStream:
    def __init__(self, ctx: BaseAsyncContext, stream: _Stream) -> None:
        self._nursery = scope_of(ctx).nursery
        self._numbering = self._nursery.current_task().numbering
        self._stream = stream
        stream.dispatcher = self._nursery.dispatcher
        self._pending: Any = None
        """A wait for the next result may be cancelled. The stream then goes on from there."""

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
