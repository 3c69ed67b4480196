"""map, map_steps and parallel: three ways to describe a batch."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from durable_core import Context, Duration, RetryStrategy, Serde, StepInfo
from durable_core.extend.operations import (
    ContextSlot,
    Kind,
    Scope,
    StepPlan,
    require_callable,
    scope_of,
)
from durable_parallel._api.items import (
    DEFAULT_RETRY,
    MAP,
    MapPlan,
    as_name,
    context_layout,
    list_items,
)
from durable_parallel._api.spreading import Spread
from durable_parallel._branches.base import Branch
from durable_parallel._branches.flat import FLAT, FlatBranch
from durable_parallel._branches.nested import MapBody, NestedBranch, call_branch
from durable_parallel._schedule.batch import Batch, Job
from durable_parallel._values.completion import DEFAULT_COMPLETION, Completion
from durable_parallel._values.results import BatchResult
from durable_parallel._values.settings import (
    DEFAULT_WORKERS,
    Lambdas,
    Processes,
    Threads,
    check_count,
)

T = TypeVar("T")
X = TypeVar("X")

PARALLEL = Kind("CONTEXT", "Parallel", "parallel")
PARALLEL_BRANCH = Kind("CONTEXT", "ParallelBranch", "branch")


class _Options(TypedDict, Generic[T], total=False):
    name: str | None
    workers: Threads | Processes | Lambdas
    max_concurrency: int | None
    completion: Completion
    item_serde: Serde[T] | None
    serde: Serde[BatchResult[T]] | None


class _MapOptions(_Options[T], total=False):
    flat: bool
    item_name: Callable[..., str] | None


class _StepOptions(_Options[T], total=False):
    retry: RetryStrategy
    batch_size: int
    timeout: Duration | None
    item_name: Callable[..., str] | None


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
def map(
    ctx: Context,
    fn: Callable[..., Any],
    items: Iterable[Any],
    *,
    name: str | None = None,
    workers: Threads | Processes | Lambdas = DEFAULT_WORKERS,
    max_concurrency: int | None = None,
    completion: Completion = DEFAULT_COMPLETION,
    flat: bool = False,
    item_name: Callable[..., str] | None = None,
    item_serde: Serde[Any] | None = None,
    serde: Serde[Any] | None = None,
) -> BatchResult[Any]:
    """Run `fn(ctx, item[, index])` for each item, each with a context of its own."""
    scope = scope_of(ctx)
    require_callable(fn, "map")
    plan = MapPlan(
        fn=fn,
        flat=flat,
        item_name=item_name,
        max_concurrency=max_concurrency,
        completion=completion,
        item_serde=item_serde,
        serde=serde,
    )
    return _run_map(scope, plan, items, name, workers)


def parallel(
    ctx: Context,
    branches: Iterable[Callable[[Context], T]] | Mapping[str, Callable[[Context], T]],
    *,
    name: str | None = None,
    workers: Threads | Processes = DEFAULT_WORKERS,
    max_concurrency: int | None = None,
    completion: Completion = DEFAULT_COMPLETION,
    flat: bool = False,
    item_serde: Serde[T] | None = None,
    serde: Serde[BatchResult[T]] | None = None,
) -> BatchResult[T]:
    """Run each `fn(ctx)` of a list, or of a dictionary that names them."""
    scope = scope_of(ctx)
    names = [as_name(key) for key in branches] if isinstance(branches, Mapping) else None
    layout = context_layout(flat)
    given = branches.values() if isinstance(branches, Mapping) else branches
    functions, count = list_items(given, layout.most_items)
    for fn in functions:
        require_callable(fn, "Each branch of parallel")

    def make_branch(inner: Scope, index: int, is_new: bool) -> Branch[Any]:
        batch, fn = inner.identity, functions[index]
        label = names[index] if names else f"parallel-branch-{index}"
        path = f"{batch.path}/{label}" if names and label else f"{batch.path}[{index}]"
        identity = batch.child(FLAT if flat else PARALLEL_BRANCH, index, label, path)
        return (FlatBranch if flat else NestedBranch)(inner, identity, index, fn, is_new)

    job = Job(
        items=(),
        count=count,
        layout=layout,
        make_branch=make_branch,
        make_body=lambda _: MapBody(call_branch, item_serde),
        workers=workers,
        max_concurrency=max_concurrency,
        completion=completion,
        item_serde=item_serde,
        serde=serde,
    )
    return Batch(ContextSlot.reserve(scope, PARALLEL, name), job).run()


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
def map_steps(
    ctx: Context,
    fn: Callable[..., Any],
    items: Iterable[Any],
    *,
    name: str | None = None,
    workers: Threads | Processes | Lambdas = DEFAULT_WORKERS,
    max_concurrency: int | None = None,
    retry: RetryStrategy = DEFAULT_RETRY,
    batch_size: int = 1,
    completion: Completion = DEFAULT_COMPLETION,
    item_serde: Serde[Any] | None = None,
    serde: Serde[Any] | None = None,
    timeout: Duration | None = None,
    item_name: Callable[..., str] | None = None,
) -> BatchResult[Any]:
    """Run `fn(item[, info])` as a step for each item: `Pool.map`, made durable.

    With a `batch_size`, that many items share a step, but still succeed and fail one by one.
    `timeout` is for one attempt at one item, and `retry` judges an attempt that passes it.
    `item_name(item[, index])` names an item in the history.
    """
    scope = scope_of(ctx)
    require_callable(fn, "map_steps")
    check_count("batch_size", batch_size or 0)
    plan = MapPlan(
        fn=fn,
        steps=StepPlan(fn, retry, item_serde, timeout),
        batch_size=batch_size,
        item_name=item_name,
        max_concurrency=max_concurrency,
        completion=completion,
        item_serde=item_serde,
        serde=serde,
    )
    return _run_map(scope, plan, items, name, workers)


def _run_map(
    scope: Scope,
    plan: MapPlan,
    items: Iterable[Any],
    name: str | None,
    workers: Threads | Processes | Lambdas,
) -> BatchResult[Any]:
    if isinstance(workers, Lambdas):
        return Spread(plan, workers, items).run(scope, name)
    job = plan.job(workers, *list_items(items, plan.layout.most_items))
    return Batch(ContextSlot.reserve(scope, MAP, name), job).run()
