"""map, map_steps and parallel: three ways to describe a batch."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from durable_core import Context, RetryStrategy, Serde
from durable_core.extend import (
    DEFAULT_RETRY,
    DEFAULT_SERDE,
    STEP,
    VIRTUAL,
    Kind,
    Place,
    Scope,
    bind,
    require_callable,
    scope_of,
)
from durable_parallel._batch import Batch, Job, Layout
from durable_parallel._branches import Branch, FlatBranch, MapBody, call_branch
from durable_parallel._completion import DEFAULT_COMPLETION, Completion
from durable_parallel._results import BatchResult
from durable_parallel._running import check_settings
from durable_parallel._settings import DEFAULT_WORKERS, Processes, Threads, check_count
from durable_parallel._steps import BatchBranch, Items, StepBody, StepBranch

T = TypeVar("T")
X = TypeVar("X")

MAP = Kind("CONTEXT", "Map", "map")
MAP_ITEM = Kind("CONTEXT", "MapIteration", "item")
PARALLEL = Kind("CONTEXT", "Parallel", "parallel")
PARALLEL_BRANCH = Kind("CONTEXT", "ParallelBranch", "branch")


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
    values = _ordered(items)
    names = [
        _text(bind(item_name, value, extra=index)()) if item_name else f"map-item-{index}"
        for index, value in enumerate(values)
    ]

    def describe(inner: Scope, index: int) -> tuple[Place, Any]:
        kind = VIRTUAL if flat else MAP_ITEM
        place = inner.place(kind, index, names[index], f"{inner.path}[{index}]")
        return place, (values[index], index)

    item_serde = item_serde or DEFAULT_SERDE
    settings = workers, max_concurrency, completion, item_serde, serde
    job = Job(len(values), _layout(flat), describe, MapBody(fn, item_serde), *settings)
    return _run(scope, MAP, name, job)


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
    names = [_text(key) for key in branches] if isinstance(branches, Mapping) else None
    functions = _ordered(branches.values() if isinstance(branches, Mapping) else branches)
    for fn in functions:
        require_callable(fn, "Each branch of parallel")

    def describe(inner: Scope, index: int) -> tuple[Place, Any]:
        label = names[index] if names else f"parallel-branch-{index}"
        path = f"{inner.path}/{label}" if names and label else f"{inner.path}[{index}]"
        place = inner.place(VIRTUAL if flat else PARALLEL_BRANCH, index, label, path)
        return place, (functions[index], index)

    item_serde = item_serde or DEFAULT_SERDE
    settings = workers, max_concurrency, completion, item_serde, serde
    body = MapBody(call_branch, item_serde)
    return _run(
        scope, PARALLEL, name, Job(len(functions), _layout(flat), describe, body, *settings)
    )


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
def map_steps(
    ctx: Context,
    fn: Callable[[Any], Any],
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
) -> BatchResult[Any]:
    """Run `fn(item)` as a step for each item: `Pool.map`, made durable.

    With a `batch_size`, that many items share a step, but still succeed and fail one by one.
    """
    scope = scope_of(ctx)
    require_callable(fn, "map_steps")
    check_count("batch_size", batch_size or 0)
    values = _ordered(items)
    is_batched = batch_size > 1

    def describe(inner: Scope, first: int) -> tuple[Place, Any]:
        batch = values[first : first + batch_size]
        span = f"{first}-{first + len(batch) - 1}" if is_batched else str(first)
        label = f"map-items-{span}" if is_batched else f"map-item-{span}"
        place = inner.place(STEP, first // batch_size, label, f"{inner.path}[{span}]")
        return place, Items(first, batch)

    item_serde = item_serde or DEFAULT_SERDE
    layout = Layout(f"steps of {batch_size}", BatchBranch if is_batched else StepBranch, batch_size)
    settings = workers, max_concurrency, completion, item_serde, serde
    body = StepBody(fn, item_serde, retry, is_batched)
    return _run(scope, MAP, name, Job(len(values), layout, describe, body, *settings))


def _run(scope: Scope, kind: Kind, name: str | None, job: Job) -> BatchResult[Any]:
    check_settings(job.workers, job.max_concurrency)
    if not isinstance(job.completion, Completion):
        raise TypeError(f"completion must be a Completion, not {job.completion!r}.")
    return Batch(scope.reserve(kind, name), job).run()


def _layout(flat: bool) -> Layout:
    return Layout("flat", FlatBranch) if flat else Layout("nested", Branch)


def _ordered(items: Iterable[X]) -> Sequence[X]:
    if isinstance(items, set | frozenset):
        raise TypeError(
            "A set's order differs between invocations, so replay would mix up its items' results. "
            "Pass sorted(items)."
        )
    return list(items)


def _text(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A branch's name must be text, not {name!r}.")
    return name
