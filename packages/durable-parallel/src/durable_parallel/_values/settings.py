"""A batch's settings: where its branches run, and when it ends. These are no pools."""

import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from importlib.util import find_spec
from typing import Any, Self

from durable_core import Progress, UsageError
from durable_parallel._values.results import CompletionReason


@dataclass(frozen=True)
class Threads:
    """Run up to `count` branches at once on threads: by default 32, or 8 inside a branch."""

    count: int | None = None

    def __post_init__(self) -> None:
        check_count("The count of Threads", self.count)


@dataclass(frozen=True)
class Processes:
    """Run up to `count` branches at once in worker processes: by default, one for each core.

    With no `count`, spare workers are added while the others wait for storage.
    A worker is replaced after `max_items` items, which helps with code that leaks.
    """

    count: int | None = None
    _: KW_ONLY
    max_items: int | None = None

    def __post_init__(self) -> None:
        check_count("The count of Processes", self.count)
        check_count("max_items", self.max_items)


@dataclass(frozen=True)
class Lambdas:
    """Cut a map's items into parts, and run each as an execution of this same function.

    At most `count` parts are open at once. A part has `part_size` items, by default so many that
    there is one part for each of `count`, and it runs them on `inside`. The map's function must be
    marked with `@remote`.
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
    """Run steps on a Dask cluster, given as a `distributed.Client` or its scheduler's address."""

    client: Any

    def __post_init__(self) -> None:
        if find_spec("distributed") is None:
            raise UsageError(
                "Dask needs the extra durable-parallel[dask]. Run: pip install 'dask[distributed]'"
            )
        kind = getattr(sys.modules.get("distributed"), "Client", str)
        if not (self.client and isinstance(self.client, str | kind)):
            raise TypeError(f"Dask takes a distributed.Client or an address, not {self.client!r}.")
        if getattr(self.client, "asynchronous", False):
            raise TypeError("Dask takes no asynchronous Client. Pass its scheduler's address.")

    def __reduce__(self) -> Any:
        """A branch in a worker process connects for itself."""
        scheduler = getattr(self.client, "scheduler", None)
        return Dask, (scheduler.address if scheduler else self.client,)


Settings = Threads | Processes | Dask


def check_count(what: str, count: object, least: int = 1) -> None:
    if count is not None and (type(count) is not int or count < least):
        raise ValueError(f"{what} must be a whole number of at least {least}, not {count!r}.")


def check_settings(workers: object, max_concurrency: object, has_steps: bool = False) -> None:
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
    """What is not set sets no limit, so `Completion()` runs every item."""

    min_successful: int | None = None
    tolerated_failures: int | None = None
    tolerated_failure_percent: float | None = None
    """Of all the items, started or not."""
    decide: Callable[[Progress], bool] | None = None
    """Asked whenever an item ends. True ends the batch."""
    _: KW_ONLY
    cancel_running: bool = False
    """Whether an early end stops the branches that are running, instead of waiting for them."""

    def __post_init__(self) -> None:
        check_count("min_successful", self.min_successful)
        check_count("tolerated_failures", self.tolerated_failures, least=0)
        percent = self.tolerated_failure_percent
        if percent is not None and not 0 <= percent <= 100:
            raise ValueError(f"tolerated_failure_percent must be 0 to 100, not {percent}.")

    @classmethod
    def all_successful(cls, *, cancel_running: bool = False) -> Self:
        """Stop at the first failure. This is the default."""
        return cls(tolerated_failures=0, cancel_running=cancel_running)

    @classmethod
    def all_completed(cls) -> Self:
        return cls()

    @classmethod
    def first_successful(cls, *, cancel_running: bool = False) -> Self:
        """Stop at the first success."""
        return cls(min_successful=1, cancel_running=cancel_running)


def reason_to_end(policy: Completion, progress: Progress) -> CompletionReason | None:
    failures, total = progress.failure_count, progress.total_count
    count, percent = policy.tolerated_failures, policy.tolerated_failure_percent
    if (count is not None and failures > count) or (
        percent is not None and failures * 100 > percent * total
    ):
        return CompletionReason.FAILURE_TOLERANCE_EXCEEDED
    if policy.decide and policy.decide(progress):
        return CompletionReason.CUSTOM_COMPLETION
    if progress.finished_count == total:
        return CompletionReason.ALL_COMPLETED
    if policy.min_successful and progress.success_count >= policy.min_successful:
        return CompletionReason.MIN_SUCCESSFUL_REACHED
    return None


DEFAULT_COMPLETION = Completion.all_successful()
