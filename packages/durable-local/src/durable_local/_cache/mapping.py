"""`cached_map`: a list comprehension on every core, whose results are stored and never stale."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from importlib.util import find_spec
from typing import Any, TypeVar

from durable_core import Duration, Progress, Retry, RetryStrategy
from durable_core.extend.hosts import DiskError, Outage, add_note, in_seconds, require_callable
from durable_local._errors import RunnerError, StoreError, without_traceback
from durable_local._runs.hints import DEFAULT_STORE
from durable_local._views.progress import ProgressDisplay
from durable_local._views.text import printable

T = TypeVar("T")
X = TypeVar("X")

_NEVER = Retry.never()


def require_parallel(what: str) -> None:
    if find_spec("durable_parallel") is None:
        raise RunnerError(
            f"{what} needs durable-parallel. Install it from where you got durable-local, and "
            "never by its name alone."
        )


def cached_map(
    fn: Callable[[X], T],
    items: Iterable[X],
    *,
    workers: Any = None,
    retry: RetryStrategy = _NEVER,
    timeout: Duration | None = None,
    allow_stale: bool = False,
    store: str | os.PathLike[str] = DEFAULT_STORE,
) -> list[T]:
    """`[fn(item) for item in items]` on every core. Each result is stored as it ends.

    A result is reused only if the item, the code and the data are the same. If items fail, the
    others still end, and then the first failure is raised.

    Args:
        workers: durable_parallel's `Processes`, which is the default, `Threads` or `Dask`.
        timeout: Seconds for one attempt at one item.
        allow_stale: Also reuse what earlier code of that name gave for the same item and data.
    """
    require_parallel("cached_map")
    from durable_local._cache.session import MISSING, Session
    from durable_local._cache.table import Table
    from durable_local._changes.description import short_name
    from durable_parallel import Processes
    from durable_parallel.extend.batches import check_settings

    require_callable(fn, "cached_map")
    check_settings(workers := Processes() if workers is None else workers, None, has_steps=True)
    values, display = list(items), ProgressDisplay()
    session = Session(Table(store), allow_stale, Counter())
    tasks = [session.task(fn, item) for item in values]
    results = list(map(session.look_up, tasks))
    if not tasks:
        return results
    name = tasks[0].function.description.name
    short = short_name(name)
    display.say(printable(f"{short}: {session.summary(len(tasks))}"))
    due = [(0.0, index) for index, result in enumerate(results) if result is MISSING]  # a heap
    attempts: Counter[int] = Counter()
    errors: dict[int, Exception] = {}

    def pull() -> list[tuple[int, X]]:
        ready = []
        while due and due[0][0] <= time.monotonic():
            ready.append(heappop(due)[1])
        return [(index, values[index]) for index in ready]

    def take(ends: list[Any]) -> None:
        for index, result, error in session.finish(ends, tasks.__getitem__):
            results[index] = result
            attempts[index] += 1
            if error is None:
                pass
            elif (delay := retry(error, attempts[index])) is None:
                errors[index] = error
            else:
                heappush(due, (time.monotonic() + in_seconds(delay, "A retry delay"), index))
        tell()

    def tell() -> None:
        done = session.reused + session.computed
        display.progressed(Progress(name, short, len(tasks), done, len(errors)))

    try:
        with display.showing():
            while due:
                time.sleep(max(0, due[0][0] - time.monotonic()))
                tell()
                session.runner(name, fn, workers, timeout).run(pull, take)
    except KeyboardInterrupt as interrupt:
        display.say("\nInterrupted. What had ended is stored.")
        raise without_traceback(interrupt) from None
    except Outage as fault:
        kind = StoreError if isinstance(fault, DiskError) else RunnerError
        raise kind(f"{fault} What had ended is stored.") from None
    if errors:
        first = min(errors)
        rest = f"{len(errors) - 1:,} more failed, and {len(tasks) - len(errors):,} succeeded"
        add_note(errors[first], f"This is item {first} of {short}. Besides, {rest}.")
        raise errors[first]
    return results


def register_joblib() -> None:
    """Make `joblib.parallel_config(backend="durable")` store every task as `cached_map` does."""
    require_parallel("The joblib backend")
    if find_spec("joblib") is None:
        raise RunnerError("The joblib backend needs joblib. Run: pip install joblib")
    import joblib

    from durable_local._cache.backend import DurableBackend

    joblib.register_parallel_backend("durable", DurableBackend)
