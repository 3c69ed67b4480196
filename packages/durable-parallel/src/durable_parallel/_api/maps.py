"""The public functions `map`, `map_steps` and `parallel`.

Each checks its arguments, describes its work as a `Job`, and runs that as a batch.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar, Unpack, overload

from durable_core import Context, Duration, RetryStrategy, Serde, StepInfo
from durable_core.extend.operations import (
    BaseAsyncContext,
    BaseContext,
    Digester,
    Kind,
    Kinds,
    Scope,
    StepPlan,
    require_callable,
    scope_of,
)
from durable_parallel._asyncio.calls import perform
from durable_parallel._batch.pairing import pair_items, pair_unnamed_branches
from durable_parallel._batch.run import run_batch
from durable_parallel._batch.spec import (
    DEFAULT_RETRY,
    BatchSize,
    Job,
    MapPlan,
    as_name,
    check_batch_size,
    context_layout,
    evenly,
    list_items,
)
from durable_parallel._branches.base import Branch
from durable_parallel._branches.context import ContextBranch, MapBody, call_branch
from durable_parallel._rates import limiter_for
from durable_parallel._values.results import BatchResult, load_now
from durable_parallel._values.settings import (
    DEFAULT_COMPLETION,
    DEFAULT_WORKERS,
    Completion,
    Lambdas,
    Processes,
    Settings,
    Threads,
)

if TYPE_CHECKING:  # A plain handler's first map would wait for these imports.
    from durable_parallel._asyncio.context import AsyncContext
    from durable_parallel._asyncio.futures import Started

T = TypeVar("T")
X = TypeVar("X")


class _Options(TypedDict, Generic[T], total=False):
    """The keyword options that all three functions share, stated once for their overloads."""

    name: str | None
    max_concurrency: int | None
    completion: Completion
    item_serde: Serde[T] | None
    serde: Serde[BatchResult[T]] | None


_AsyncBranch = Callable[["AsyncContext"], Awaitable[T]]


class _ParallelOptions(_Options[T], total=False):
    workers: Threads | Processes
    flat: bool


class _MapOptions(_Options[T], total=False):
    workers: Threads | Processes | Lambdas
    flat: bool
    item_name: Callable[..., str] | None
    item_key: Callable[[Any], object] | None


class _StepOptions(_Options[T], total=False):
    workers: Settings | Lambdas
    retry: RetryStrategy
    batch_size: BatchSize
    timeout: Duration | None
    rate: float | None
    item_name: Callable[..., str] | None
    item_key: Callable[[Any], object] | None


@overload
def map(
    ctx: Context,
    fn: Callable[[Context, X], T],
    items: Iterable[X],
    **options: Unpack[_MapOptions[T]],
) -> BatchResult[T]: ...
@overload
def map(
    ctx: Context,
    fn: Callable[[Context, X, int], T],
    items: Iterable[X],
    **options: Unpack[_MapOptions[T]],
) -> BatchResult[T]: ...
@overload
def map(
    ctx: "AsyncContext",
    fn: Callable[["AsyncContext", X], Awaitable[T]]
    | Callable[["AsyncContext", X, int], Awaitable[T]],
    items: Iterable[X],
    **options: Unpack[_MapOptions[T]],
) -> "Started[BatchResult[T]]": ...
@overload
def map(
    ctx: "AsyncContext",
    fn: Callable[[Context, X], T] | Callable[[Context, X, int], T],
    items: Iterable[X],
    **options: Unpack[_MapOptions[T]],
) -> "Started[BatchResult[T]]": ...
def map(
    ctx: BaseContext,
    fn: Callable[..., Any],
    items: Iterable[Any],
    *,
    name: str | None = None,
    workers: Threads | Processes | Lambdas = DEFAULT_WORKERS,
    max_concurrency: int | None = None,
    completion: Completion = DEFAULT_COMPLETION,
    flat: bool = False,
    item_name: Callable[..., str] | None = None,
    item_key: Callable[[Any], object] | None = None,
    item_serde: Serde[Any] | None = None,
    serde: Serde[Any] | None = None,
) -> Any:
    """Run a function for each item concurrently, giving each call a context of its own.

    Use it when an item needs several operations, such as a step and then a wait. If an item is
    a single piece of work, `map_steps` is simpler and faster.

    Args:
        ctx: The context in which the map runs.
        fn: Called as `fn(ctx, item)` or `fn(ctx, item, index)`. Like a handler, it is replayed,
            so its effects belong in steps.
        items: The items. They must be the same, and in the same order, on every replay.
        name: The name of the map in the history.
        workers: Where the items run: `Threads`, `Processes` or `Lambdas`.
        max_concurrency: How many items may be unfinished at once, including suspended ones.
            By default there is no limit.
        completion: When the map ends. By default it stops at the first failure.
        flat: Whether to record no context for each item. That saves operations, but `fn` is
            then replayed in every invocation until the map ends.
        item_name: Called as `item_name(item)` or `item_name(item, index)`, to name an item in
            the history.
        item_key: Replay checks that the items have not changed. If they may differ harmlessly,
            `item_key(item)` returns what to compare instead.
        item_serde: How each item's result is stored.
        serde: How the whole `BatchResult` is stored.

    Returns:
        A `BatchResult` with one entry for each item, in order. In async code, await it. An
        item's failure is not raised here, but by `BatchResult.results`.

    Raises:
        TypeError: If `items` is a set, or an option has the wrong type.
        ValueError: If `max_concurrency` is not a whole number of at least 1.
        LimitError: If there are more items than the execution can record.
        SerializationError: If `fn`, an item or a result cannot be sent to a worker or stored.
        NonDeterminismError: If replay is given other items than the history recorded.
        UsageError: If `fn` or an option cannot be used on `Lambdas`.
    """
    scope_of(ctx)
    require_callable(fn, "map")
    plan = MapPlan(
        fn=fn,
        flat=flat,
        item_name=item_name,
        digester=Digester(item_key),
        max_concurrency=max_concurrency,
        completion=completion,
        item_serde=item_serde,
        serde=serde,
    )
    return _run_map(ctx, plan, items, name, workers)


@overload
def parallel(
    ctx: Context,
    branches: Iterable[Callable[[Context], T]] | Mapping[str, Callable[[Context], T]],
    **options: Unpack[_ParallelOptions[T]],
) -> BatchResult[T]: ...
@overload
def parallel(
    ctx: "AsyncContext",
    branches: Iterable[_AsyncBranch[T]] | Mapping[str, _AsyncBranch[T]],
    **options: Unpack[_ParallelOptions[T]],
) -> "Started[BatchResult[T]]": ...
@overload
def parallel(
    ctx: "AsyncContext",
    branches: Iterable[Callable[[Context], T]] | Mapping[str, Callable[[Context], T]],
    **options: Unpack[_ParallelOptions[T]],
) -> "Started[BatchResult[T]]": ...
def parallel(
    ctx: BaseContext,
    branches: Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]],
    *,
    name: str | None = None,
    workers: Threads | Processes = DEFAULT_WORKERS,
    max_concurrency: int | None = None,
    completion: Completion = DEFAULT_COMPLETION,
    flat: bool = False,
    item_serde: Serde[Any] | None = None,
    serde: Serde[Any] | None = None,
) -> Any:
    """Run several functions concurrently, giving each a context of its own.

    Args:
        ctx: The context in which the branches run.
        branches: The functions, each called as `fn(ctx)`. Pass a dictionary to give them names.
        name: The name of the whole operation in the history.
        workers: Where the branches run: `Threads` or `Processes`.
        max_concurrency: How many branches may be unfinished at once, including suspended ones.
            By default there is no limit.
        completion: When the operation ends. By default it stops at the first failure.
        flat: Whether to record no context for each branch. See `map`.
        item_serde: How each branch's result is stored.
        serde: How the whole `BatchResult` is stored.

    Returns:
        A `BatchResult` with one entry for each branch, in order. In async code, await it. A
        branch's failure is not raised here, but by `BatchResult.results`.

    Raises:
        TypeError: If `branches` is a set, a name is not text, or an option has the wrong type.
        ValueError: If `max_concurrency` is not a whole number of at least 1.
        LimitError: If there are more branches than the execution can record.
        SerializationError: If a branch or a result cannot be sent to a worker or stored.
        NonDeterminismError: If replay is given other branches than the history recorded.
    """
    scope_of(ctx)
    names = None
    if isinstance(branches, Mapping):
        names = [as_name(key) for key in branches]
        branches = branches.values()
    layout = context_layout(flat)
    functions, count = list_items(branches, layout.most_items)
    for fn in functions:
        require_callable(fn, "Each branch of parallel")

    def make_branch(inner: Scope, index: int, is_new: bool) -> Branch:
        if names:
            label = names[index]
            name = label
        else:
            label = ""
            name = f"parallel-branch-{index}"
        kind = Kinds.VIRTUAL if flat else Kinds.PARALLEL_BRANCH
        identity = inner.identity.item(kind, index, name, index, label)
        return ContextBranch(inner, identity, index, functions[index], is_new)

    if names is None:
        pair = partial(pair_unnamed_branches, functions=functions)
    else:
        pair = partial(pair_items, items=Digester().describe(names), first_index=0)

    job = Job(
        items=(),
        pair=pair,
        count=count,
        layout=layout,
        make_branches=evenly(make_branch, count),
        make_body=lambda _: MapBody(call_branch, item_serde),
        is_async=all(iscoroutinefunction(fn) for fn in functions),
        workers=workers,
        max_concurrency=max_concurrency,
        completion=completion,
        item_serde=item_serde,
        serde=serde,
    )
    return _run_batch(ctx, Kinds.PARALLEL, name, job)


@overload
def map_steps(
    ctx: Context,
    fn: Callable[[X], Awaitable[T]],
    items: Iterable[X],
    **options: Unpack[_StepOptions[T]],
) -> BatchResult[T]: ...
@overload
def map_steps(
    ctx: Context, fn: Callable[[X], T], items: Iterable[X], **options: Unpack[_StepOptions[T]]
) -> BatchResult[T]: ...
@overload
def map_steps(
    ctx: Context,
    fn: Callable[[X, StepInfo], Awaitable[T]],
    items: Iterable[X],
    **options: Unpack[_StepOptions[T]],
) -> BatchResult[T]: ...
@overload
def map_steps(
    ctx: Context,
    fn: Callable[[X, StepInfo], T],
    items: Iterable[X],
    **options: Unpack[_StepOptions[T]],
) -> BatchResult[T]: ...
@overload
def map_steps(
    ctx: "AsyncContext",
    fn: Callable[[X], Awaitable[T]] | Callable[[X, StepInfo], Awaitable[T]],
    items: Iterable[X],
    **options: Unpack[_StepOptions[T]],
) -> "Started[BatchResult[T]]": ...
@overload
def map_steps(
    ctx: "AsyncContext",
    fn: Callable[[X], T],
    items: Iterable[X],
    **options: Unpack[_StepOptions[T]],
) -> "Started[BatchResult[T]]": ...
@overload
def map_steps(
    ctx: "AsyncContext",
    fn: Callable[[X, StepInfo], T],
    items: Iterable[X],
    **options: Unpack[_StepOptions[T]],
) -> "Started[BatchResult[T]]": ...
def map_steps(
    ctx: BaseContext,
    fn: Callable[..., Any],
    items: Iterable[Any],
    *,
    name: str | None = None,
    workers: Settings | Lambdas = DEFAULT_WORKERS,
    max_concurrency: int | None = None,
    retry: RetryStrategy = DEFAULT_RETRY,
    batch_size: BatchSize = 1,
    completion: Completion = DEFAULT_COMPLETION,
    item_serde: Serde[Any] | None = None,
    serde: Serde[Any] | None = None,
    timeout: Duration | None = None,
    rate: float | None = None,
    item_name: Callable[..., str] | None = None,
    item_key: Callable[[Any], object] | None = None,
) -> Any:
    """Run a function for each item concurrently, each call as a step.

    This is the durable counterpart of `multiprocessing.Pool.map`. An item whose result has been
    stored does not run again.

    Args:
        ctx: The context in which the map runs.
        fn: Called as `fn(item)`, or as `fn(item, info)` with a `StepInfo`. It may be async.
        items: The items. They must be the same, and in the same order, on every replay.
        name: The name of the map in the history.
        workers: Where the items run: `Threads`, `Processes`, `Lambdas` or `Dask`.
        max_concurrency: How many steps may be unfinished at once, including those that wait for
            a retry. By default there is no limit.
        retry: Decides whether an attempt that raised or timed out is followed by another. By
            default an item gets six attempts.
        batch_size: How many items share one step. They still succeed and fail one by one. With
            `"auto"`, a step gets as many items as take about 50 ms.
        completion: When the map ends. By default it stops at the first failure.
        item_serde: How each item's result is stored.
        serde: How the whole `BatchResult` is stored.
        timeout: How long one attempt at one item may take, in seconds or as a `timedelta`. A
            worker process that runs past it is killed.
        rate: How many attempts may start in a second, over all workers. Retries count too.
        item_name: Called as `item_name(item)` or `item_name(item, index)`, to name an item in
            the history.
        item_key: Replay checks that the items have not changed. If they may differ harmlessly,
            `item_key(item)` returns what to compare instead.

    Returns:
        A `BatchResult` with one entry for each item, in order. In async code, await it. An
        item's failure is not raised here, but by `BatchResult.results`.

    Raises:
        TypeError: If `items` is a set, or an option has the wrong type.
        ValueError: If `max_concurrency`, `batch_size`, `timeout` or `rate` is out of range.
        LimitError: If there are more steps than the execution can record.
        SerializationError: If `fn`, an item or a result cannot be sent to a worker or stored.
        NonDeterminismError: If replay is given other items than the history recorded.
        UsageError: If `fn` or an option cannot be used on `Lambdas`.
    """
    scope_of(ctx)
    require_callable(fn, "map_steps")
    check_batch_size(batch_size)
    plan = MapPlan(
        fn=fn,
        steps=StepPlan(fn, retry, item_serde, timeout),
        batch_size=batch_size,
        limiter=limiter_for(rate),
        item_name=item_name,
        digester=Digester(item_key),
        max_concurrency=max_concurrency,
        completion=completion,
        item_serde=item_serde,
        serde=serde,
    )
    return _run_map(ctx, plan, items, name, workers)


def _run_map(
    ctx: BaseContext,
    plan: MapPlan,
    items: Iterable[Any],
    name: str | None,
    workers: Settings | Lambdas,
) -> Any:
    if isinstance(workers, Lambdas):
        from durable_parallel._api.spreading import Spread

        job = Spread(plan, workers, items).job(scope_of(ctx).routine.invocation)
    else:
        job = plan.job(workers, *list_items(items, plan.layout.most_items))
    return _run_batch(ctx, Kinds.MAP, name, job)


def _run_batch(ctx: BaseContext, kind: Kind, name: str | None, job: Job) -> Any:
    """Run a job as an operation of `ctx`. In async code, start it and return its future."""

    def act(scope: Scope) -> Any:
        result = run_batch(scope.routine, scope.next_identity(kind, name), job).result
        if isinstance(ctx, BaseAsyncContext) and isinstance(result, BatchResult):
            # Fetching a result when it is first read would block the event loop.
            scope.routine.block(partial(load_now, result.items))
        return result

    return perform(ctx, act, kind.label, name)
