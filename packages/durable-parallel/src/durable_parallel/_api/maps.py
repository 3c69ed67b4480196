"""map, map_steps and parallel: three ways to describe a batch."""

import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from operator import length_hint
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from durable_core import Context, Duration, Retry, RetryStrategy, Serde, StepInfo
from durable_core.extend.operations import (
    ContextSlot,
    Kind,
    Scope,
    StepPlan,
    require_callable,
    scope_of,
    show_as_index,
)
from durable_parallel._api.items import (
    MAP,
    StepBranches,
    as_name,
    name_item,
    refuse_sets,
    step_body,
    steps_layout,
)
from durable_parallel._branches.base import Branch
from durable_parallel._branches.flat import FLAT, FlatBranch
from durable_parallel._branches.nested import MapBody, NestedBranch, call_branch
from durable_parallel._schedule.batch import Batch, Job, Layout
from durable_parallel._values.completion import DEFAULT_COMPLETION, Completion
from durable_parallel._values.results import BatchResult
from durable_parallel._values.settings import DEFAULT_WORKERS, Processes, Threads, check_count

T = TypeVar("T")
X = TypeVar("X")

MAP_ITEM = Kind("CONTEXT", "MapIteration", "item")
PARALLEL = Kind("CONTEXT", "Parallel", "parallel")
PARALLEL_BRANCH = Kind("CONTEXT", "ParallelBranch", "branch")

DEFAULT_RETRY = Retry()

show_as_index("map-item-", "parallel-branch-")


class _Options(TypedDict, Generic[T], total=False):
    name: str | None
    workers: Threads | Processes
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
    workers: Threads | Processes = DEFAULT_WORKERS,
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
    layout = _context_layout(flat)
    values, count = _ordered(items, layout)

    def make_branch(inner: Scope, index: int, is_new: bool) -> Branch[Any]:
        label = name_item(item_name, values[index], index)
        path = f"{inner.identity.path}[{index}]"
        identity = inner.identity.child(FLAT if flat else MAP_ITEM, index, label, path)
        return (FlatBranch if flat else NestedBranch)(inner, identity, index, values[index], is_new)

    job = Job(
        items=values,
        count=count,
        layout=layout,
        make_branch=make_branch,
        make_body=lambda _: MapBody(fn, item_serde),
        workers=workers,
        max_concurrency=max_concurrency,
        completion=completion,
        item_serde=item_serde,
        serde=serde,
    )
    return Batch(ContextSlot.reserve(scope, MAP, name), job).run()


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
    layout = _context_layout(flat)
    given = branches.values() if isinstance(branches, Mapping) else branches
    functions, count = _ordered(given, layout)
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
    workers: Threads | Processes = DEFAULT_WORKERS,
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
    plan = StepPlan(fn, retry, item_serde, timeout)
    layout = steps_layout(batch_size)
    values, count = _ordered(items, layout)

    job = Job(
        items=values,
        count=count,
        layout=layout,
        make_branch=StepBranches(values, batch_size, item_name),
        make_body=partial(step_body, plan, batch_size, 0),
        workers=workers,
        max_concurrency=max_concurrency,
        completion=completion,
        item_serde=item_serde,
        serde=serde,
    )
    return Batch(ContextSlot.reserve(scope, MAP, name), job).run()


def _context_layout(flat: bool) -> Layout:
    return Layout("flat" if flat else "nested", ContextSlot.error)


def _ordered(items: Iterable[X], layout: Layout) -> tuple[list[X], int]:
    """The items and their count. Of too many, no more are drawn than it takes to refuse them."""
    refuse_sets(items)
    try:
        count = length_hint(items)
    except OverflowError:
        count = sys.maxsize
    if count > layout.most_items:
        return [], count
    values = list(islice(items, layout.most_items + 1))
    return values, len(values)
