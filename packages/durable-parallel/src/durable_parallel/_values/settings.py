"""Where branches run. These are settings, not pools: changing them changes only speed."""

from dataclasses import KW_ONLY, dataclass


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


def check_count(what: str, count: object, least: int = 1) -> None:
    if count is not None and (type(count) is not int or count < least):
        raise ValueError(f"{what} must be a whole number of at least {least}, not {count!r}.")


def check_settings(workers: object, max_concurrency: object) -> None:
    if not isinstance(workers, Threads | Processes):
        raise TypeError(f"workers must be Threads(...) or Processes(...), not {workers!r}.")
    check_count("max_concurrency", max_concurrency)


DEFAULT_WORKERS = Threads()
