"""The settings of a batch: where its branches run, and when it ends.

They are plain values. Creating one starts no thread or process.
"""

import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from importlib.util import find_spec
from typing import Any, Self

from durable_core import Progress, UsageError
from durable_parallel._values.results import CompletionReason


@dataclass(frozen=True)
class Threads:
    """Run items on threads of this process. This is the default, and suits work that waits on I/O.

    Args:
        count: How many items run at once. The default is 32, or 8 inside another batch's
            branch. Async branches of an async handler run on its event loop, by default 1,000
            at once.

    Raises:
        ValueError: If `count` is not a whole number of at least 1.
    """

    count: int | None = None

    def __post_init__(self) -> None:
        check_count("The count of Threads", self.count)


@dataclass(frozen=True)
class Processes:
    """Run items in worker processes on this machine. This suits work that keeps a core busy.

    Args:
        count: How many items run at once. By default there is one worker for each core, and
            spare workers are added while the others wait for storage.
        max_items: Replace each worker after this many items, which helps with code that leaks
            memory. By default there is no limit.

    Raises:
        ValueError: If `count` or `max_items` is not a whole number of at least 1.
    """

    count: int | None = None
    _: KW_ONLY
    max_items: int | None = None

    def __post_init__(self) -> None:
        check_count("The count of Processes", self.count)
        check_count("max_items", self.max_items)


@dataclass(frozen=True)
class Lambdas:
    """Split a map's items into parts, and run each part as another execution of this function.

    Only `map` and `map_steps` accept it, and their function must be marked with `@remote`.

    Args:
        count: How many parts may be unfinished at once.
        part_size: How many items a part has. By default the items are divided among `count`
            parts.
        inside: The workers on which each part runs its items. The default is `Processes()`.

    Raises:
        ValueError: If `count` or `part_size` is not a whole number of at least 1.
        TypeError: If `inside` is neither `Threads` nor `Processes`.
    """

    count: int = 100
    _: KW_ONLY
    part_size: int | None = None
    inside: Threads | Processes = field(default_factory=Processes)

    def __post_init__(self) -> None:
        check_count("The count of Lambdas", self.count or 0)
        check_count("part_size", self.part_size)
        if not isinstance(self.inside, Threads | Processes):
            raise TypeError(f"inside must be Threads(...) or Processes(...), not {self.inside!r}.")


@dataclass(frozen=True)
class Dask:
    """Run the items of `map_steps`, `imap` or `cached_map` on a Dask cluster.

    Args:
        client: A `distributed.Client`, or the address of the cluster's scheduler.

    Raises:
        UsageError: If the `distributed` package is not installed.
        TypeError: If `client` is neither an address nor a synchronous `Client`.
    """

    client: Any

    def __post_init__(self) -> None:
        if find_spec("distributed") is None:
            raise UsageError(
                "Dask needs the extra durable-parallel[dask]. Run: pip install 'dask[distributed]'"
            )
        client_class = getattr(sys.modules.get("distributed"), "Client", str)
        if not (self.client and isinstance(self.client, str | client_class)):
            raise TypeError(f"Dask takes a distributed.Client or an address, not {self.client!r}.")
        if getattr(self.client, "asynchronous", False):
            raise TypeError("Dask takes no asynchronous Client. Pass its scheduler's address.")

    def __reduce__(self) -> Any:
        """Pickle only the address, so that a branch in a worker process makes its own client."""
        scheduler = getattr(self.client, "scheduler", None)
        return Dask, (scheduler.address if scheduler else self.client,)


Settings = Threads | Processes | Dask


def check_count(what: str, count: object, least: int = 1) -> None:
    """Raise `ValueError` unless `count` is None, or a whole number of at least `least`."""
    if count is not None and (type(count) is not int or count < least):
        raise ValueError(f"{what} must be a whole number of at least {least}, not {count!r}.")


def check_settings(workers: object, max_concurrency: object, has_steps: bool = False) -> None:
    """Raise if a batch cannot run on `workers`, or if its `max_concurrency` is not valid."""
    if isinstance(workers, Dask) and not has_steps:
        raise TypeError(
            "Only map_steps, imap and cached_map run on Dask, whose tasks cannot checkpoint. "
            "Use Threads() or Processes() here."
        )
    if isinstance(workers, Lambdas):
        raise TypeError("Only map and map_steps run on Lambdas. Use Threads() or Processes() here.")
    if not isinstance(workers, Settings):
        raise TypeError(f"workers must be Threads(...) or Processes(...), not {workers!r}.")
    check_count("max_concurrency", max_concurrency)


DEFAULT_WORKERS = Threads()


@dataclass(frozen=True)
class Completion:
    """The policy that decides when a `map`, `map_steps` or `parallel` ends.

    The batch ends as soon as any rule that you set is met, and then starts no more items.
    `Completion()` has no rule, so it runs every item, however many fail.

    Args:
        min_successful: End once this many items have succeeded.
        tolerated_failures: End once more than this many items have failed.
        tolerated_failure_percent: End once more than this percentage of all the items, started
            or not, have failed.
        decide: Called with a `Progress` whenever an item ends. Return true to end the batch.
        cancel_running: Whether an early end stops the items that are running. By default the
            batch waits for them.

    Raises:
        ValueError: If `min_successful` is below 1, `tolerated_failures` is below 0, or
            `tolerated_failure_percent` is not between 0 and 100.
    """

    min_successful: int | None = None
    tolerated_failures: int | None = None
    tolerated_failure_percent: float | None = None
    decide: Callable[[Progress], bool] | None = None
    _: KW_ONLY
    cancel_running: bool = False

    def __post_init__(self) -> None:
        check_count("min_successful", self.min_successful)
        check_count("tolerated_failures", self.tolerated_failures, least=0)
        percent = self.tolerated_failure_percent
        if percent is not None and not 0 <= percent <= 100:
            raise ValueError(f"tolerated_failure_percent must be 0 to 100, not {percent}.")

    @classmethod
    def all_successful(cls, *, cancel_running: bool = False) -> Self:
        """Return the policy that ends a batch at its first failure. This is the default policy.

        Args:
            cancel_running: Whether to stop the running items then, instead of waiting for them.
        """
        return cls(tolerated_failures=0, cancel_running=cancel_running)

    @classmethod
    def all_completed(cls) -> Self:
        """Return the policy that runs every item, however many fail."""
        return cls()

    @classmethod
    def first_successful(cls, *, cancel_running: bool = False) -> Self:
        """Return the policy that ends a batch at its first success, however many items fail.

        Args:
            cancel_running: Whether to stop the running items then, instead of waiting for them.
        """
        return cls(min_successful=1, cancel_running=cancel_running)


def reason_to_end(policy: Completion, progress: Progress) -> CompletionReason | None:
    """Return why a batch that has come this far ends, or None if it goes on."""
    failures = progress.failure_count
    total = progress.total_count
    if policy.tolerated_failures is not None and failures > policy.tolerated_failures:
        return CompletionReason.FAILURE_TOLERANCE_EXCEEDED
    percent = policy.tolerated_failure_percent
    if percent is not None and failures * 100 > percent * total:
        return CompletionReason.FAILURE_TOLERANCE_EXCEEDED
    if policy.decide and policy.decide(progress):
        return CompletionReason.CUSTOM_COMPLETION
    if progress.finished_count == total:
        return CompletionReason.ALL_COMPLETED
    if policy.min_successful and progress.success_count >= policy.min_successful:
        return CompletionReason.MIN_SUCCESSFUL_REACHED
    return None


DEFAULT_COMPLETION = Completion.all_successful()
