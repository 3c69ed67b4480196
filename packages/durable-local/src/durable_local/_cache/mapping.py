"""The cache's maps: a comprehension on every core, whose results are stored."""

import os
from collections.abc import Callable, Generator, Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack, overload

from durable_core import Duration, RetryStrategy
from durable_core.extend.operations import collection_paused, require_callable
from durable_local._errors import RunnerError

if TYPE_CHECKING:
    from durable_local._cache.explanation import Explanation
    from durable_local._cache.options import Errors, Paths

T = TypeVar("T")
X = TypeVar("X")


class Options(TypedDict, total=False):
    """The keywords of `cached_map`."""

    inputs: "Paths | Callable[..., Paths] | None"
    ignore: "Paths"
    max_age: Duration | None
    workers: Any
    retry: RetryStrategy | int
    timeout: Duration | None
    refresh: bool
    errors: "Errors"
    max_failures: int | None
    rate: float | None
    batched: int | None
    progress: bool
    allow_stale: bool
    store: str | os.PathLike[str]


def require_parallel(what: str) -> None:
    """Raise `RunnerError`, saying that `what` needs it, unless durable-parallel is installed."""
    if find_spec("durable_parallel") is None:
        raise RunnerError(
            f"{what} needs durable-parallel. Install it from where you got durable-local, and "
            "never by its name alone."
        )


def cached_map(fn: Callable[[X], T], items: Iterable[X], **options: Unpack[Options]) -> list[T]:
    """Compute `[fn(item) for item in items]` on every core, and store each result as it ends.

    A stored result is reused only if everything that it was seen to depend on is unchanged: the
    item, the code, its data, and the files and environment variables that it used. If items fail,
    the others still end, and then the first failure is raised.

    Args:
        fn: The function to call for each item. It may be `async def`.
        items: Any finite iterable.
        inputs: Further files that count: paths, folders or glob patterns, or a function from an
            item to a list of those. Where workers cannot be watched, it also declares that the
            items read nothing else unseen.
        ignore: What must not count: names of globals, parameters or environment variables, and
            paths or glob patterns.
        max_age: Recompute any result that is older. Results that used the network are reused
            only if this is given.
        workers: durable_parallel's `Processes`, which is the default, `Threads` or `Dask`. Or a
            number of processes, or a Dask client. By default an async `fn` runs in this process.
        retry: A `Retry`, or how many attempts an item gets.
        timeout: How long one attempt at one item may take.
        refresh: Reuse nothing: compute every item, and store its result.
        errors: With "return", a failed item's exception takes its place among the results.
        max_failures: Once more items than this have failed, start no more, and raise the first.
        rate: How many attempts may start in a second. Reused items do not count.
        batched: Give `fn` lists of at most this many items. It must return a result for each.
        progress: Whether to print what was reused, and show how far the call has come.
        allow_stale: Also reuse what earlier code of that name gave for the same item and data.
        store: The path of the store. The results lie in a folder beside it.

    Returns:
        The results, in the order of the items.

    Raises:
        TypeError: `fn` is not callable, or an option is unknown or of the wrong type. No item has
            run.
        ValueError: An option has a bad value. No item has run.
        RunnerError: durable-parallel is not installed.
    """
    require_parallel("cached_map")
    with collection_paused():
        from durable_local._cache.functions.definition import resolve
        from durable_local._cache.head_start import give_head_start

    require_callable(fn, "cached_map")
    fn, checked = resolve(fn, dict(options))
    table = give_head_start(fn, items, checked)
    with collection_paused():
        from durable_local._cache.collecting import map_items

    return map_items(fn, items, checked, table)


@overload
def cached_imap(
    fn: Callable[[X], T], items: Iterable[X], *, ordered: Literal[True] = True, **options: Any
) -> Generator[T, None, None]: ...
@overload
def cached_imap(
    fn: Callable[[X], T], items: Iterable[X], *, ordered: Literal[False], **options: Any
) -> Generator[tuple[int, T], None, None]: ...
@overload
def cached_imap(
    fn: Callable[[Any], Any], items: Iterable[Any], *, ordered: bool = True, **options: Any
) -> Generator[Any, None, None]: ...
def cached_imap(
    fn: Callable[[Any], Any], items: Iterable[Any], *, ordered: bool = True, **options: Any
) -> Generator[Any, None, None]:
    """Yield what `cached_map` would return, reading the items only a little ahead.

    So the items may be endless. They are read on another thread, from the first `next` on. A
    failed item's error is raised where its result would have been yielded. Closing the iterator
    starts nothing more, and waits for the running items to be stored.

    Args:
        fn: The function to call for each item. It may be `async def`.
        items: Any iterable.
        ordered: With False, yield `(index, result)` as each item ends.
        **options: Any keywords of `cached_map`. They are checked at once, before the first `next`.

    Returns:
        A generator of the results, in the order of the items unless `ordered` is False.

    Raises:
        TypeError: `fn` is not callable, or an option is unknown or of the wrong type.
        ValueError: An option has a bad value.
        RunnerError: durable-parallel is not installed.
    """
    require_parallel("cached_imap")
    from durable_local._cache.collecting import stream_items
    from durable_local._cache.functions.definition import resolve
    from durable_local._cache.options import read_flag

    require_callable(fn, "cached_imap")
    fn, checked = resolve(fn, options)
    return stream_items(fn, iter(items), checked, read_flag(ordered, "ordered"))


def explain(fn: Callable[[Any], Any], items: Iterable[Any], **options: Any) -> "Explanation":
    """Say what `cached_map` would reuse, and why it would compute the rest. Nothing is run.

    Args:
        fn: The function that you would pass to `cached_map`.
        items: The items that you would pass to it.
        **options: Any keywords of `cached_map`.

    Returns:
        An object with the counts `reused` and `missing`, and with `reasons`, which maps each cause
        to how many of the missing results it accounts for. It prints as a small table.

    Raises:
        TypeError: `fn` is not callable, or an option is unknown or of the wrong type.
        ValueError: An option has a bad value.
        RunnerError: durable-parallel is not installed.
    """
    require_parallel("explain")
    from durable_local._cache.explanation import explain_items
    from durable_local._cache.functions.definition import resolve

    require_callable(fn, "explain")
    fn, checked = resolve(fn, options)
    return explain_items(fn, items, checked)


def register_joblib() -> None:
    """Register the joblib backend "durable", which caches each task as `cached_map` does an item.

    Choose it with `joblib.parallel_config(backend="durable")`. Besides joblib's own options, it
    takes `store`, `inputs`, `ignore`, `max_age`, `allow_stale` and `progress`, as `cached_map`
    does. By default it uses every core.

    Raises:
        RunnerError: joblib or durable-parallel is not installed.
    """
    require_parallel("The joblib backend")
    if find_spec("joblib") is None:
        raise RunnerError("The joblib backend needs joblib. Run: pip install joblib")
    import joblib

    from durable_local._cache.backend.protocol import RegisteredBackend

    joblib.register_parallel_backend("durable", RegisteredBackend)
